"""Each front end keeps its checkpoints in a bucket. The oracle is the unbroken run."""

import os

import pytest
import torch
from accelerate.utils import ProjectConfiguration
from transformers import LlamaForCausalLM, TrainerCallback

import dist_tiedsave as dts
from tests.support import engines, trainers
from tests.support.buckets import needs_minio
from tests.support.cli import cli
from tests.support.histories import Job
from tests.support.models import assert_same, stock_model, weights
from tests.support.ranks import run
from tests.support.scripts import script
from tests.support.trainers import noisy
from tests.support.training import job


def with_minio(*values):
    return pytest.param(*values, marks=needs_minio)


def in_folder(tmp_path, bucket, work, ranks=2):
    """Rank 0's result. A URL that was taken for a relative path would leave a folder."""

    def there(rank):
        os.chdir(tmp_path)
        bucket.use()
        return work()

    result = run(there, ranks)[0]
    assert not list(tmp_path.glob("s3:/*/**/*.*"))
    assert not bucket.open_uploads() and not [key for key in bucket.sizes() if ".tiedsave/" in key]
    return result


def folders(bucket, prefix):
    return sorted({key.split("/")[0] for key in bucket.sizes(f"{prefix}/") if "/" in key})


@pytest.mark.parametrize(
    ("engine", "options"),
    [
        with_minio("ddp", {}),
        ("zero3", {"background": True}),
        with_minio("zero2", {"native": True}),
        with_minio("ddp", {"background": True}),
        with_minio("fsdp1", {}),
        with_minio("fsdp2", {"native": True}),
        with_minio("fsdp1", {"native": True}),
    ],
    ids=str,
)
def test_accelerate_rotates_and_resumes(bucket, tmp_path, engine, options):
    def work(seed):
        register = {"folder": bucket / "run", "max_shard_size": "9KB", **options}
        live = job(
            engine, model=noisy, seed=seed, register=register, project_config=ProjectConfiguration(total_limit=2)
        )
        start = live.handle.resume()
        for step in range(start.step, 3):
            live.train([step])
            live.accelerator.save_state()
        live.handle.wait()
        return start.step, live.train([3, 4])

    first, unbroken = in_folder(tmp_path, bucket, lambda: work(0))
    assert first == 0 and len(folders(bucket, "run")) == 2
    assert in_folder(tmp_path, bucket, lambda: work(1)) == (3, unbroken)


@pytest.mark.parametrize("engine", ["ddp", with_minio("fsdp2")])
def test_save_state_over_one_prefix_with_a_hook_that_opens_files(bucket, tmp_path, engine):
    def work():
        live, read = job(engine, model=noisy), []
        name = f"rank{live.accelerator.process_index}.txt"

        def save(models, state_dicts, folder):
            with open(os.path.join(folder, name), "w") as file:
                file.write(f"{name} {step}")

        def load(models, folder):
            with open(os.path.join(folder, name)) as file:
                read.append(file.read())

        live.accelerator.register_save_state_pre_hook(save)
        live.accelerator.register_load_state_pre_hook(load)
        for step in range(2):
            live.train([step])
            live.accelerator.save_state(bucket / "state")
        unbroken = live.train([2, 3])
        live.accelerator.load_state(bucket / "state")
        assert read == [f"{name} 1"] and live.train([2, 3]) == unbroken
        live.accelerator.save_model(live.model, bucket / "final")
        return live.weights()

    final = in_folder(tmp_path, bucket, work)
    assert_same(weights(stock_model(LlamaForCausalLM, bucket.download("final", tmp_path / "final"))), final)


@needs_minio
def test_a_checkpointer_drops_state_passes_over_damage_and_changes_engine(bucket, tmp_path):
    def first():
        live = script("fsdp2")
        with dts.Checkpointer(bucket / "run", live.state(), keep=3, keep_state=2, background=True) as checkpointer:
            losses = []
            for step in range(4):
                losses += live.train([step])
                checkpointer.save(step + 1)
        return losses + live.train([4])

    def second():
        live = script("zero3", seed=1)
        position = dts.Checkpointer(bucket / "run", live.state()).resume()
        return position.step, str(position.path), live.train([3, 4])

    unbroken = in_folder(tmp_path, bucket, first)
    assert folders(bucket, "run") == ["checkpoint-2", "checkpoint-3", "checkpoint-4"]
    assert not bucket.sizes("run/checkpoint-2/optimizer/") and bucket.sizes("run/checkpoint-3/optimizer/")
    assert cli("verify", bucket / "run")["would_resume"].endswith("checkpoint-4")
    assert cli("inspect", bucket / "run")["checkpoints"][-1]["bytes"] == sum(bucket.sizes("run/checkpoint-4/").values())
    victim = "run/checkpoint-4/model.safetensors"
    bucket.put(victim, bucket.read(victim)[:-4] + b"\x7f" * 4)
    step, path, losses = in_folder(tmp_path, bucket, second, 3)
    assert (step, path) == (3, bucket / "run/checkpoint-3") and losses == pytest.approx(unbroken[3:], abs=1e-5)


@pytest.mark.parametrize("options", [{}, with_minio({"native": True})], ids=str)
def test_a_deepspeed_engine(bucket, tmp_path, options):
    def work(seed):
        live = script("zero3", seed=seed)
        dts.register(live.model, **options)
        where, client = live.model.load_checkpoint(bucket / "run")
        if where is None:
            live.train([0, 1])
            live.model.save_checkpoint(bucket / "run", client_state={"epoch": 2})
            assert live.model.save_16bit_model(bucket / "export")
        return where, client and client["epoch"], live.train([2, 3])

    _, _, unbroken = in_folder(tmp_path, bucket, lambda: work(0))
    assert bucket.read("run/latest") == b"global_step2" and "model.safetensors" in bucket.sizes("export/")
    where, *rest = in_folder(tmp_path, bucket, lambda: work(1))
    assert where.startswith(bucket / "run/global_step2") and rest == [2, unbroken]


@pytest.mark.parametrize("engine", ["zero2", with_minio("ddp"), with_minio("fsdp2")])
def test_a_stock_checkpoint_that_was_uploaded_resumes(bucket, tmp_path, engine):
    def stock():
        live = job(engine, register=None)
        live.train([0, 1])
        live.accelerator.save_state(tmp_path / "stock")
        return live.train([2, 3])

    def ours():
        live = job(engine, seed=1)
        live.accelerator.load_state(bucket / "stock")
        return live.train([2, 3])

    unbroken = in_folder(tmp_path, bucket, stock)
    bucket.upload(tmp_path / "stock", "stock")
    assert in_folder(tmp_path, bucket, ours) == unbroken


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == self.step


@pytest.mark.parametrize(
    ("engine", "options"),
    [("ddp", {"background": True}), with_minio("zero3", {}), with_minio("zero2", {"native": True})],
    ids=str,
)
def test_trainer_rotates_keeps_the_best_and_loads_it_at_the_end(bucket, tmp_path, engine, options):
    # The worst loss counts as the best, so that the best checkpoint is the first.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    pace = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "max_steps": 4, "save_total_limit": 2}

    def work(folder, seed=0, stop=None, resume=None):
        register = {"folder": folder, **options}
        trainer = trainers.make(
            engine, tmp_path / "out", noisy(seed), register=register, callbacks=[StopAt(stop)], **best, **pace
        )
        trainer.train(resume_from_checkpoint=resume)
        losses = [line["eval_loss"] for line in trainer.state.log_history if "eval_loss" in line]
        return losses, trainer.state.best_model_checkpoint, engines.gathered(trainer.model_wrapped)

    losses, local_best, expected = in_folder(tmp_path, bucket, lambda: work(tmp_path / "local"))
    in_folder(tmp_path, bucket, lambda: work(bucket / "run", stop=2))
    found = in_folder(tmp_path, bucket, lambda: work(bucket / "run", seed=1, resume=True))
    assert found[:2] == (losses, bucket / f"run/{os.path.basename(local_best)}")
    assert_same(found[2], expected)
    assert folders(bucket, "run") == sorted(os.listdir(tmp_path / "local")) and len(folders(bucket, "run")) == 2


def test_trainer_resumes_from_a_url_and_exports_to_one(bucket, tmp_path):
    unbroken = trainers.train("single", 1, tmp_path / "local", noisy)
    bucket.upload(tmp_path / "local/checkpoint-3", "checkpoint-3")

    def work():
        trainer = trainers.make("single", tmp_path / "out", noisy(1))
        trainer.train(resume_from_checkpoint=bucket / "checkpoint-3")
        trainer.save_model(bucket / "final")

    in_folder(tmp_path, bucket, work, 1)
    final = bucket.download("final", tmp_path / "final")
    assert sorted(os.listdir(final)) == sorted(os.listdir(tmp_path / "local/final"))
    assert_same(weights(stock_model(LlamaForCausalLM, final)), unbroken)


def test_lineage_the_guard_and_an_export_over_a_checkpoint_hold_in_a_bucket(bucket):
    folder = bucket / "run"
    Job(folder, keep=2).save(10, 20)
    live = Job(folder, keep=1, background=True).resume(f"{folder}/checkpoint-10").save(11)
    dts.save_model(torch.nn.Linear(2, 1), f"{folder}/checkpoint-11")
    live.diverge().save(12, 13, 20)
    assert {key.split("/")[0] for key in bucket.sizes("run/")} == {"checkpoint-11", "checkpoint-13", "checkpoint-20"}
    assert Job(folder).resume().mark == 11
    assert Job(folder).resume(f"{folder}/checkpoint-20").model.weight.isfinite().all()
