"""The shards of other trainers. The oracle is the model, and the run, that wrote them."""

import json
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from transformers import AutoModelForCausalLM

import dist_tiedsave as dts
from tests.foreign import writers
from tests.foreign.writers import AFTER, SAVED, Script
from tests.support import engines, models
from tests.support.cli import cli, text
from tests.support.marks import sweep
from tests.support.models import assert_same, cached, llama, weights
from tests.support.ranks import run
from tests.support.training import batch, job, linear_decay

WITH_STATE = ["verl", "torchtitan", "dcp_tutorial", "dcp_with_own_keys"]
LAYOUTS = [*WITH_STATE, "pieces"]


def saved(ranks, sharding="fsdp2"):
    """A folder with one checkpoint for each layout, the model that they hold, and the losses of the next steps."""

    def write(folder):
        def work(rank):
            script = Script(sharding)
            script.train(SAVED)
            for layout in LAYOUTS if sharding in ("fsdp2", "hsdp") else ["verl"]:
                getattr(writers, layout)(script, folder / layout)
            return engines.gathered(script.model), script.train(AFTER)

        values, losses = run(work, ranks)[0]
        model = llama()
        model.load_state_dict(values)
        model.save_pretrained(folder / "model")
        (folder / "losses.json").write_text(json.dumps(losses))

    return cached(f"other trainers {ranks} {sharding}", write)


def assert_is_the_model(model, folder):
    expected = AutoModelForCausalLM.from_pretrained(folder / "model")
    assert_same(weights(model), weights(expected))
    torch.testing.assert_close(models.logits(model), models.logits(expected))


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_command_reads_it(tmp_path, layout, ranks):
    folder = saved(ranks)
    source = shutil.copytree(folder / layout, tmp_path / "source")
    cli("consolidate", source, tmp_path / "out", *([] if layout == "verl" else ["--config", folder / "model"]))
    assert_is_the_model(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), folder)
    assert sorted(path.name for path in (tmp_path / "out").glob("*model*")) == ["model.safetensors"]
    assert cli("inspect", source)["parameters"] >= llama().num_parameters()
    if layout == "pieces":
        shutil.copy(folder / "model/config.json", source)
    cli("verify", source)
    if layout != "dcp_with_own_keys":
        assert cli("diff", source, folder / "model")["compared"] == len(weights(llama()))


def on_meta():
    config = llama().config
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize(("saved_on", "ranks"), [(2, 3), (3, 2)])
def test_a_sharded_warm_start_gives_the_models_logits(saved_on, ranks):
    folder = saved(saved_on)

    def work(rank):
        dist.init_process_group("gloo")
        found = []
        for layout in LAYOUTS:
            model = on_meta()
            assert dts.load_model(writers.fsdp2(model), folder / layout) == ([], [])
            found.append(models.logits(model))
        return found

    for logits in run(work, ranks)[0]:
        torch.testing.assert_close(logits, models.logits(AutoModelForCausalLM.from_pretrained(folder / "model")))


@pytest.mark.parametrize("rank", [0, 1, 2])
@pytest.mark.parametrize("layout", ["verl", "torchtitan", "pieces"])
def test_a_missing_ranks_file_is_named_and_nothing_is_written(tmp_path, layout, rank):
    folder = saved(3)
    source = shutil.copytree(folder / layout, tmp_path / "source")
    pattern = {"verl": "model_*.pt", "torchtitan": "*.distcp", "pieces": "*.safetensors"}[layout]
    lost = sorted(source.glob(pattern))[rank]
    lost.unlink()
    for config in (["--config", folder / "model"], []):
        assert lost.name in text("consolidate", source, tmp_path / "out", *config, status=2)
    assert not (tmp_path / "out").exists()
    model = llama(1)
    with pytest.raises(dts.TiedSaveError, match=lost.name):
        dts.load_model(model, source)
    assert_same(weights(model), weights(llama(1)))


def test_one_ranks_file_alone_is_refused_under_any_name(tmp_path):
    folder = saved(2)
    files = sorted((folder / "pieces").glob("*.safetensors"))
    renamed = [shutil.copy(file, tmp_path / f"{rank}.safetensors") for rank, file in enumerate(files)]
    for path in (*files, *renamed, *(folder / "verl").glob("model_*")):
        assert "folder" in text("consolidate", path, tmp_path / "out", status=2)
    for path in (*files, *(folder / "verl").glob("model_*")):
        with pytest.raises(dts.TiedSaveError, match="folder"):
            dts.load_model(llama(), path)


def resumed_losses(paths, engine, ranks, **options):
    def work(rank):
        live = job(engine, seed=1, scheduler=linear_decay(20), register=None, step_scheduler_with_optimizer=False)
        found = []
        state = {"model": live.model, "scheduler": live.scheduler.scheduler}
        if engine not in engines.ZERO:
            state["optimizer"] = live.optimizer.optimizer
        for path in paths:
            with dts.Checkpointer(path.parent / "unused", state, **options) as checkpointer:
                assert checkpointer.resume(path).step == len(SAVED)
            found.append(live.train(AFTER))
        return found

    return run(work, ranks)[0]


@pytest.mark.parametrize(("engine", "ranks"), [("single", 1), ("zero2", 3), sweep("fsdp2", 3), sweep("zero3", 2)])
def test_the_run_goes_on_under_another_engine_also_after_conversion(tmp_path, engine, ranks):
    folder = saved(2)
    sources = [shutil.copytree(folder / layout, tmp_path / layout) for layout in WITH_STATE]
    converted = [tmp_path / f"{layout} converted" for layout in WITH_STATE]
    for source, out in zip(sources, converted, strict=True):
        cli("consolidate", source, out, "--with-optimizer", "--config", folder / "model")
        assert_is_the_model(AutoModelForCausalLM.from_pretrained(out), folder)
    unbroken = json.loads((folder / "losses.json").read_text())
    for path, losses in zip(sources + converted, resumed_losses(sources + converted, engine, ranks), strict=True):
        assert losses == pytest.approx(unbroken, abs=1e-5), path.name
    if engine == "single":
        [control] = resumed_losses(sources[:1], engine, ranks, fresh=["optimizer"])
        assert control != pytest.approx(unbroken, abs=1e-3)


@pytest.mark.parametrize(
    ("sharding", "ranks"),
    [
        ("fsdp1", 3),
        sweep("fsdp1", 2),
        sweep("fsdp1 with no mesh", 2),
        sweep("fsdp1 with original parameters", 3),
        sweep("hsdp", 4),
    ],
)
def test_verls_other_shardings_give_the_model_and_the_run(tmp_path, sharding, ranks):
    folder = saved(ranks, sharding)
    source = shutil.copytree(folder / "verl", tmp_path / "global_step_3/actor")
    assert "such as actor" in text("consolidate", source.parent, tmp_path / "out", status=2)
    cli("consolidate", source, tmp_path / "out")
    assert_is_the_model(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), folder)
    [losses] = resumed_losses([source], "single", 1)
    assert losses == pytest.approx(json.loads((folder / "losses.json").read_text()), abs=1e-5)


def test_a_schedule_that_does_not_give_torchtitans_saved_rate_is_refused(tmp_path):
    source = shutil.copytree(saved(2) / "torchtitan", tmp_path / "source")
    model = llama()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    state = {"model": model, "optimizer": optimizer, "scheduler": linear_decay(5)(optimizer)}
    with pytest.raises(dts.MismatchError, match="learning rate would go from"):
        dts.Checkpointer(tmp_path / "run", state).resume(source)

    state["scheduler"] = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for _ in range(5):
        optimizer.step()
        state["scheduler"].step()
    with pytest.raises(dts.MismatchError, match="cannot be stepped back"):
        dts.Checkpointer(tmp_path / "run", state).resume(source)


@pytest.mark.parametrize("name", ["optim_world_size_2_rank_1.pt", "extra_state_world_size_2_rank_0.pt", "__1_0.distcp"])
def test_verify_finds_a_cut_that_spares_the_weights(tmp_path, name):
    source = shutil.copytree(saved(2) / ("verl" if name.endswith(".pt") else "dcp_tutorial"), tmp_path / "source")
    (source / name).write_bytes((source / name).read_bytes()[:-100])
    assert name in text("verify", source, status=1)


def plain_state():
    model = llama(1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return {"model": model, "optimizer": optimizer, "scheduler": linear_decay(20)(optimizer)}


def test_a_requeued_job_goes_on_from_its_own_checkpoint_and_any_rank_has_the_scheduler(tmp_path):
    source = shutil.copytree(saved(2) / "verl", tmp_path / "global_step_3/actor")
    (source / "extra_state_world_size_2_rank_0.pt").unlink()
    for expected in (3, 4):
        state = plain_state()
        with dts.Checkpointer(tmp_path / "run", state) as checkpointer:
            position = checkpointer.resume()
            if position.path is None:
                position = checkpointer.resume(source)
            assert position.step == state["scheduler"].last_epoch == expected
            state["model"](**batch(0)).loss.backward()
            state["optimizer"].step()
            state["scheduler"].step()
            checkpointer.save(expected + 1)


def test_a_resume_from_beside_the_checkpoint_says_where_that_is(tmp_path):
    shutil.copytree(saved(2) / "verl", tmp_path / "verl/global_step_3/actor")
    shutil.copytree(saved(2) / "torchtitan", tmp_path / "titan/step-3")
    shutil.copytree(saved(2) / "torchtitan", tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    hints = {"verl": "global_step_3/actor", "verl/global_step_3": ": actor", "titan": "step-3", "copy": "hidden file"}
    for folder, hint in hints.items():
        with pytest.raises(dts.DamagedError, match=hint):
            dts.Checkpointer(tmp_path / "run", plain_state()).resume(tmp_path / folder)


@pytest.mark.parametrize("key", ["model", "net"])
def test_an_average_beside_the_model_is_named_and_can_be_taken_out(tmp_path, key, caplog):
    state = plain_state()
    state["model"](**batch(0)).loss.backward()
    state["optimizer"].step()
    trained, optimizer = get_state_dict(state["model"], state["optimizer"])
    dcp.save({"app": {key: trained, "ema": weights(llama(2)), "adam": optimizer}}, checkpoint_id=tmp_path / "dcp")

    live = {name: value for name, value in plain_state().items() if name != "scheduler"}
    dts.Checkpointer(tmp_path / "run", live).resume(tmp_path / "dcp")
    assert_same(weights(live["model"]), weights(state["model"]))
    assert "app.ema" in caplog.text
    assert "app.ema" in text("consolidate", tmp_path / "dcp", tmp_path / "portable", "--with-optimizer")
    cli("consolidate", tmp_path / "dcp", tmp_path / "ema", "--submodule", "app.ema", "--config", llama().name_or_path)
    assert_same(weights(AutoModelForCausalLM.from_pretrained(tmp_path / "ema")), weights(llama(2)))


def with_two_optimizers(seed):
    """The two layers have the same shapes, so nothing but the keys tells whose state is whose."""
    model = llama(seed)
    state = {"model": model}
    for name, layer, rate in zip(("lower", "upper"), model.model.layers, (0.01, 0.002), strict=True):
        state[name] = torch.optim.AdamW(layer.parameters(), lr=rate)
        state[f"{name}_decay"] = linear_decay(20)(state[name])
    return state


def train_both(state, steps):
    for step in steps:
        state["model"](**batch(step)).loss.backward()
        for name in ("lower", "upper", "lower_decay", "upper_decay"):
            state[name].step()
        state["model"].zero_grad()
    return weights(state["model"])


def test_several_optimizers_and_schedulers_are_matched_by_their_keys(tmp_path):
    unbroken = with_two_optimizers(0)
    train_both(unbroken, SAVED)
    dcp.save({"app": {name: value.state_dict() for name, value in unbroken.items()}}, checkpoint_id=tmp_path / "dcp")
    expected = train_both(unbroken, AFTER)
    cli("consolidate", tmp_path / "dcp", tmp_path / "portable", "--with-optimizer")

    for path in (tmp_path / "dcp", tmp_path / "portable"):
        state = dict(reversed(with_two_optimizers(1).items()))
        with dts.Checkpointer(tmp_path / "run", state) as checkpointer:
            checkpointer.resume(path)
        assert_same(train_both(state, AFTER), expected)

        renamed = {f"my_{name}": value for name, value in reversed(with_two_optimizers(1).items())}
        with pytest.raises(dts.MismatchError, match="which are lower, upper"):
            dts.Checkpointer(tmp_path / "run", renamed).resume(path)
        assert_same(weights(renamed["my_model"]), weights(llama(1)))


def test_a_lost_file_of_verls_optimizer_is_named(tmp_path):
    source = shutil.copytree(saved(2) / "verl", tmp_path / "source")
    (source / "optim_world_size_2_rank_1.pt").unlink()
    assert "optim_world_size_2_rank_1.pt" in text("verify", source, status=1)
    assert "optim_world_size_2_rank_1.pt" in text("consolidate", source, tmp_path / "out", "--with-optimizer", status=2)
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(not models.TRANSFORMERS_5, reason="needs DistributedConfig")
def test_transformers_distributed_checkpoint_gives_the_model(tmp_path):
    def work(rank):
        from transformers.distributed import DistributedConfig

        source = llama().name_or_path
        dist.init_process_group("gloo")
        model = AutoModelForCausalLM.from_pretrained(source, distributed_config=DistributedConfig(fsdp_size=2))
        model.save_pretrained(tmp_path / "pieces", distributed_checkpoint=True)

    run(work)
    assert len(list(tmp_path.glob("pieces/shard-*"))) == 2
    cli("consolidate", tmp_path / "pieces", tmp_path / "out")
    assert_same(weights(AutoModelForCausalLM.from_pretrained(tmp_path / "out")), weights(llama()))
