"""Sharded optimizer state stays on its rank, in files of that rank's own."""

import json
import math

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dist_tiedsave as dts
from tests.support.cli import cli, findings
from tests.support.marks import sweep
from tests.support.models import assert_same, digests, llama, optimizer_state
from tests.support.ranks import run
from tests.support.scripts import give_cpu_streams_events
from tests.support.traffic import bytes_sent
from tests.support.training import batch, job


def wide(seed):
    return llama(seed, vocab_size=200_003)


def saved_both_ways(folder, engine, precision="no", ranks=3):
    """With `writers=1`, one rank writes whole tensors."""

    def work(rank):
        live = job(engine, precision)
        live.train([0, 1])
        live.accelerator.save_state(folder / "stripes")
        dts.register(live.accelerator, writers=1)
        live.accelerator.save_state(folder / "whole")

    run(work, ranks)


@pytest.mark.parametrize(
    ("engine", "precision"), [sweep("zero1", "bf16"), ("zero3", "bf16"), sweep("fsdp1", "no"), ("fsdp2", "no")]
)
def test_the_ranks_files_hold_the_whole_tensors_and_consolidate_joins_them(tmp_path, engine, precision):
    saved_both_ways(tmp_path, engine, precision)
    stripes, whole = tmp_path / "stripes", tmp_path / "whole"
    assert len(digests(stripes, "state.rank*")) >= 3 and not digests(whole, "state.rank*")
    assert [json.loads((each / "tiedsave.json").read_text())["format_version"] for each in (stripes, whole)] == [2, 1]
    assert_same(optimizer_state(stripes), load_file(whole / "optimizer/state.safetensors"))
    assert digests(stripes, "model*") == digests(whole, "model*")
    cli("verify", stripes)
    cli("consolidate", stripes, tmp_path / "joined", "--with-optimizer")
    assert digests(tmp_path / "joined") == digests(whole)
    run(lambda rank: job(engine, precision, seed=1).accelerator.load_state(tmp_path / "joined") and None, 3)


@pytest.mark.parametrize("engine", ["zero3", sweep("fsdp2")])
def test_no_more_than_the_weights_pass_between_four_ranks(tmp_path, engine):
    def work(rank):
        live = job(engine, model=wide)
        live.train([0])
        own = bytes_sent(lambda: live.accelerator.save_state(tmp_path / "stripes"))
        dts.register(live.accelerator, writers=1)
        return own, bytes_sent(lambda: live.accelerator.save_state(tmp_path / "whole"))

    own, control = map(sum, zip(*run(work, 4), strict=True))
    assert own < (tmp_path / "stripes/model.safetensors").stat().st_size < control / 2


@pytest.mark.parametrize("damage", ["missing", "altered", "swapped", "record"])
def test_damage_to_a_ranks_file_is_named_before_anything_is_loaded(tmp_path, damage):
    saved_both_ways(tmp_path, "fsdp2", ranks=2)
    first, file = (tmp_path / f"stripes/optimizer/state.rank{rank}-0.safetensors" for rank in (0, 1))
    if damage == "missing":
        file.unlink()
    elif damage == "altered":
        data = file.read_bytes()
        file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    elif damage == "swapped":
        file.write_bytes(first.read_bytes())
    else:
        file = file.with_name("state.stripes.json")
        file.write_text(file.read_text().replace("exp_avg/", "exp_avq/", 1))
    assert file.name in json.dumps(findings(tmp_path / "stripes"))

    def work(rank):
        live = job("zero2", seed=1)
        before = live.weights()
        with pytest.raises(dts.TiedSaveError, match=file.name):
            live.accelerator.load_state(tmp_path / "stripes")
        assert_same(live.weights(), before)

    run(work)


@pytest.mark.parametrize(("are_alike", "writers"), [(True, {0, 1, 2, 3}), (False, {0, 1})])
def test_replicas_share_the_work_only_if_they_are_alike(tmp_path, are_alike, writers):
    def work(rank):
        dist.init_process_group("gloo")
        give_cpu_streams_events()
        model = fully_shard(llama(0), mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards")))
        optimizer = torch.optim.AdamW(model.parameters())
        model(**batch(0)).loss.backward()
        optimizer.step()
        moments = {f"exp_avg/{name}": optimizer.state[param]["exp_avg"] for name, param in model.named_parameters()}
        if rank == 3 and not are_alike:
            moments["exp_avg/model.norm.weight"].to_local().add_(1)
        dts.Checkpointer(tmp_path, {"model": model, "optimizer": optimizer}).save(1)
        return {name: value.full_tensor() for name, value in moments.items()}

    expected, stored = run(work, 4)[0], optimizer_state(tmp_path / "checkpoint-1")
    assert_same({name: stored[name] for name in expected}, expected)
    bundles = json.loads((tmp_path / "checkpoint-1/optimizer/state.stripes.json").read_text())["bundles"]
    assert {rank for bundle in bundles for rank in bundle["ranks"]} == writers
    listed = sum(math.prod(tensor["shape"]) for bundle in bundles for tensor in bundle["tensors"])
    assert listed == 2 * sum(value.numel() for value in expected.values())
