"""Resuming from, into and between the kinds of model parallelism. The oracle is the unbroken run."""

import json
import shutil
import zlib

import pytest
import safetensors.torch
import torch

import dist_tiedsave as dts
from tests.support.cli import cli
from tests.support.models import assert_same, stock_read
from tests.support.parallel import needs_maps, start
from tests.support.ranks import run, warnings

BEFORE, AFTER = range(2), range(2, 5)
TOLERANCE = 1e-5


def on(setup):
    """`setup@ranks`."""
    name, ranks = setup.split("@")
    return name, int(ranks)


def save_and_go_on(folder, setup, **options):
    name, ranks = on(setup)

    def work(rank):
        live = start(name)
        live.train(BEFORE)
        with dts.Checkpointer(folder / "run", live.state(), **options) as checkpointer:
            checkpointer.save(len(BEFORE))
            losses = live.train(AFTER)
        dts.save_model(live.model, folder / "unbroken")
        assert not warnings
        return losses

    return run(work, ranks)[0], stock_read(folder / "unbroken")


def resume(folder, setup, path=None):
    name, ranks = on(setup)

    def work(rank):
        live = start(name, seed=1)
        assert dts.Checkpointer(folder / "run", live.state()).resume(path).step == len(BEFORE)
        losses = live.train(AFTER)
        dts.save_model(live.model, folder / "resumed")
        return losses

    return run(work, ranks)[0], stock_read(folder / "resumed")


def distance(first, second):
    assert first[1].keys() == second[1].keys()
    losses = (abs(a - b) for a, b in zip(first[0], second[0], strict=True))
    # A key's bias has no gradient but rounding noise, which Adam blows up.
    values = (float((v - second[1][name]).abs().max()) for name, v in first[1].items() if "k_proj.bias" not in name)
    return max(*losses, *values)


def engines_state(folder):
    return torch.load(next(folder.glob("*/mp_rank_00_model_states.pt")), weights_only=False)


def case(saved, *resumed, sweep=False):
    marks = [needs_maps] * saved.startswith("auto") + [pytest.mark.sweep] * sweep
    return pytest.param(saved, resumed, marks=marks, id=f"{saved} to {' '.join(resumed)}")


@pytest.mark.parametrize(
    ("saved", "resumed"),
    [
        case("autotp:2:2@4", "autotp:4:3@4", "autotp:single@1"),
        case("autoep:2:2@4", "autoep:4:0@4", "autoep:fsdp2@2", sweep=True),
        case("moe:2:2@2", "moe:4:1@4"),
        case("pipeline:2:1@2", "pipeline:3:0@3", "pipeline:zero3@2"),
        case("autotp:2:3@4", "autotp:zero3@2", "autotp:fsdp2@3", "autotp:2:0@2", sweep=True),
        case("autotp:4:0@4", "autotp:2:1@4", sweep=True),
        case("autoep:2:3@4", "autoep:single@1", "autoep:zero3@3", "autoep:4:3@4", sweep=True),
        case("moe:2:0@4", "moe:1:2@1", "moe:2:2@4", sweep=True),
        case("pipeline:2:1@4", "pipeline:single@1", "pipeline:fsdp2@3", "pipeline:3:1@3", sweep=True),
        *(
            case(f"{kind}:{engine}", f"{kind}:2:{stage}@4", sweep=True)
            for kind in ("autotp", "autoep", "pipeline")
            for engine, stage in (("single@1", 1), ("zero3@2", 0), ("fsdp2@2", 1 if kind == "pipeline" else 3))
        ),
    ],
)
def test_a_run_goes_on_under_another_split(tmp_path, saved, resumed):
    unbroken = save_and_go_on(tmp_path, saved, background=True)
    for setup in resumed:
        assert distance(resume(tmp_path, setup), unbroken) < TOLERANCE, setup


@needs_maps
def test_the_same_split_resumes_exactly_and_two_swapped_experts_would_show(tmp_path):
    unbroken = save_and_go_on(tmp_path, "autoep:2:1@2")
    assert distance(resume(tmp_path, "autoep:2:1@2"), unbroken) == 0

    # Only their first moments are swapped, which is the least that could go wrong.
    file = tmp_path / "run/checkpoint-2/optimizer/state.safetensors"
    values = safetensors.torch.load_file(file)
    name = "exp_avg/model.layers.0.mlp.experts.down_proj"
    offset, size = file.read_bytes().index(values[name].numpy().tobytes()), values[name].nbytes
    swapped = values[name][[2, 1, 0, 3]].numpy().tobytes()
    data = file.read_bytes()
    file.write_bytes(data[:offset] + swapped + data[offset + size :])
    manifest = file.parent.parent / "tiedsave.json"
    record = json.loads(manifest.read_text())
    next(s for s in record["sets"].values() if name in s["crc32"])["crc32"][name] = zlib.crc32(swapped)
    del record["checksums"]
    manifest.write_text(json.dumps(record))
    assert distance(resume(tmp_path, "autoep:2:1@2"), unbroken) > 100 * TOLERANCE


@pytest.mark.parametrize(
    ("saved", "resumed"),
    [
        case("autotp:2:3@4", "autotp:single@1"),
        case("autoep:2:2@4", "autoep:single@1"),
        case("pipeline:2:1@2", "pipeline:single@1"),
        case("moe:2:1@4", "moe:1:0@1"),
        case("autotp:4:1@4", "autotp:2:2@2", sweep=True),
        case("autoep:2:3@4", "autoep:4:2@4", sweep=True),
    ],
)
def test_a_stock_checkpoint_is_consolidated_and_resumed_under_another_split(tmp_path, saved, resumed):
    name, ranks = on(saved)

    def work(rank):
        live = start(name)
        live.train(BEFORE)
        live.model.save_checkpoint(str(tmp_path / "stock"))
        dts.save_model(live.model, tmp_path / "live")
        losses = live.train(AFTER)
        dts.save_model(live.model, tmp_path / "unbroken")
        return losses

    unbroken = run(work, ranks)[0], stock_read(tmp_path / "unbroken")
    if name.startswith("auto"):
        shutil.copy(tmp_path / "live/config.json", tmp_path / "stock")
    cli("consolidate", tmp_path / "stock", tmp_path / "consolidated")
    assert_same(stock_read(tmp_path / "consolidated"), stock_read(tmp_path / "live"))
    if name.startswith("moe") and "ds_config" not in engines_state(tmp_path / "stock"):
        pytest.skip("this DeepSpeed does not name the optimizer state of a model with experts")
    for setup in resumed:
        assert distance(resume(tmp_path, setup, tmp_path / "stock"), unbroken) < TOLERANCE


@pytest.mark.parametrize("setup", [pytest.param("autotp:2:0", marks=needs_maps), "moe:2:0", "pipeline:2:0"])
def test_stock_files_of_zero_0_give_their_weights_and_a_missing_one_is_named(tmp_path, setup):
    def work(rank):
        live = start(setup)
        live.train(BEFORE)
        live.model.save_checkpoint(str(tmp_path / "stock"), "tag")
        dts.save_model(live.model, tmp_path / "live")

    run(work)
    if setup.startswith("auto"):
        shutil.copy(tmp_path / "live/config.json", tmp_path / "stock")
    cli("consolidate", tmp_path / "stock", tmp_path / "consolidated")
    # These files do not have a tied layer's key, so it comes under its number.
    expected = {name.replace("tied_modules.words", "0"): value for name, value in stock_read(tmp_path / "live").items()}
    assert_same(stock_read(tmp_path / "consolidated"), expected)
    assert (
        "has no names" in cli("consolidate", tmp_path / "stock", tmp_path / "no", "--with-optimizer", status=2)["error"]
    )
    if not setup.startswith("pipeline"):
        max((tmp_path / "stock/tag").glob("*expert_1*" if setup.startswith("moe") else "mp_rank_01*")).unlink()
        assert "opy" in cli("consolidate", tmp_path / "stock", tmp_path / "no", status=(1, 2))["error"]


def test_experts_as_older_deepspeed_saves_them_give_their_weights_and_no_guess_at_the_rest(tmp_path):
    def work(rank):
        live = start("moe:2:1", precision="bf16")
        live.train(BEFORE)
        live.model.save_checkpoint(str(tmp_path / "stock"), "tag")
        dts.save_model(live.model, tmp_path / "live")

    run(work)
    state = engines_state(tmp_path / "stock")
    entries = ("module", "lr_scheduler", "global_steps", "dp_world_size", "mp_world_size", "num_experts")
    torch.save({name: state[name] for name in entries}, tmp_path / "stock/tag/mp_rank_00_model_states.pt")
    cli("consolidate", tmp_path / "stock", tmp_path / "consolidated")
    assert_same(stock_read(tmp_path / "consolidated"), stock_read(tmp_path / "live"))
    for flags in (["--dtype", "fp32"], ["--with-optimizer"]):
        assert "has no names" in cli("consolidate", tmp_path / "stock", tmp_path / "no", *flags, status=2)["error"]
