"""register(trainer), against the unbroken run."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel
from transformers import LlamaForCausalLM, Trainer, TrainerCallback

import dist_tiedsave as dts
from dist_tiedsave.compat.base import at_least
from dist_tiedsave.pipeline.save import phases
from tests.layouts.test_peft import adapted
from tests.support import engines, faults, models
from tests.support.marks import sweep
from tests.support.models import TiedNet, assert_same, llama, logits, stock_model, stock_read, weights
from tests.support.nodes import on_node, skip_without_namespaces
from tests.support.ranks import run
from tests.support.trainers import make, noisy, train


@pytest.mark.parametrize("engine", ["single", "ddp", sweep("zero1"), sweep("zero2"), "zero3", sweep("fsdp1"), "fsdp2"])
def test_stopped_and_resumed_ends_with_the_unbroken_weights(tmp_path, engine):
    ranks = 1 if engine == "single" else 2
    options = {
        "register": {"background": engine in ("ddp", "zero3")},
        "precision": "bf16" if engine == "zero2" else "no",
    }
    unbroken = train(engine, ranks, tmp_path, noisy, **options)
    for folder in ("final", "checkpoint-6"):
        assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / folder)), unbroken)
        assert (tmp_path / folder / "tokenizer.json").exists() and (tmp_path / folder / "training_args.bin").exists()
    max(tmp_path.glob("checkpoint-6/optimizer/*.safetensors")).unlink()
    assert_same(train(engine, ranks, tmp_path, noisy, seed=1, resume=True, **options), unbroken)


@pytest.mark.parametrize(("engine", "ranks"), [sweep("single", 1), ("zero3", 2)])
def test_sft_trainer(tmp_path, engine, ranks):
    from trl import SFTTrainer

    unbroken = train(engine, ranks, tmp_path / "a", noisy, cls=SFTTrainer)
    resumed = train(
        engine, ranks, tmp_path / "b", noisy, cls=SFTTrainer, seed=1, resume=str(tmp_path / "a/checkpoint-3")
    )
    assert_same(resumed, unbroken)
    assert (tmp_path / "a/README.md").exists()
    # Stock resumes here too, so these show that the checkpoint and the export were ours.
    assert (tmp_path / "a/checkpoint-3/optimizer/groups.json").exists()
    assert (tmp_path / "b/final/tiedsave.json").exists()


def test_a_zero3_checkpoint_resumes_on_other_engines_and_world_sizes(tmp_path):
    unbroken = train("zero3", 2, tmp_path / "a")
    for engine, ranks in (("zero2", 3), ("fsdp2", 2), ("single", 1)):
        resumed = train(engine, ranks, tmp_path / engine, seed=1, resume=str(tmp_path / "a/checkpoint-3"))
        torch.testing.assert_close(resumed, unbroken, atol=1e-4, rtol=0, msg=lambda why, e=engine: f"{e}: {why}")


@pytest.mark.parametrize("build", [TiedNet, models.mixtral, sweep(models.neox), models.llava, sweep(models.gemma3)])
def test_every_weight_is_restored(tmp_path, build):
    unbroken = train("single", 1, tmp_path / "a", build)
    assert_same(train("single", 1, tmp_path / "b", build, seed=1, resume=str(tmp_path / "a/checkpoint-3")), unbroken)


@pytest.mark.parametrize("engine", [sweep("ddp"), "zero3", "fsdp2"])
def test_lora(tmp_path, engine):
    if engine == "zero3" and not models.TRANSFORMERS_5:
        pytest.skip("stock Trainer 4 cannot step: DeepSpeed drops its empty group, and torch's scheduler objects")

    # Stock ZeRO-3 of DeepSpeed 0.18.4 fails in the forward pass of PEFT's modules_to_save.
    is_plain = engine == "fsdp2" or (engine == "zero3" and not at_least("deepspeed", "0.19.6"))

    def build(seed):
        return adapted("lora" if is_plain else "modules to save", seed)

    unbroken = train(engine, 2, tmp_path / "a", build)
    assert_same(train(engine, 2, tmp_path / "b", build, seed=1, resume=str(tmp_path / "a/checkpoint-3")), unbroken)
    live = build(0)
    live.load_state_dict(unbroken)
    for folder in ("final", "checkpoint-6"):
        assert torch.equal(logits(PeftModel.from_pretrained(llama(), tmp_path / "a" / folder)), logits(live))
        assert not any("base_layer" in name for name in stock_read(tmp_path / "a" / folder))


@pytest.mark.parametrize(
    ("engine", "build", "register"),
    [
        ("ddp", models.mixtral, None),
        ("zero2", llama, None),
        sweep("fsdp2", llama, None),
        *((engine, llama, {"native": True}) for engine in ("ddp", "zero3", "fsdp2")),
    ],
)
def test_stock_and_native_checkpoints_resume(tmp_path, engine, build, register):
    unbroken = train(engine, 2, tmp_path / "a", build, register=register)
    assert_same(train(engine, 2, tmp_path / "b", build, seed=1, resume=str(tmp_path / "a/checkpoint-3")), unbroken)


def test_stocks_sharded_fsdp1_checkpoint_resumes_with_its_moments(tmp_path):
    options = {"state_dict_type": "SHARDED_STATE_DICT"}
    unbroken = train("fsdp1", 2, tmp_path / "a", register=None, **options)
    assert (tmp_path / "a/checkpoint-3/optimizer_0").is_dir()
    assert_same(train("fsdp1", 2, tmp_path / "b", seed=1, resume=str(tmp_path / "a/checkpoint-3"), **options), unbroken)


class BestAtTwo(TrainerCallback):
    def on_evaluate(self, args, state, control, metrics, **_):
        metrics["eval_loss"] = abs(state.global_step - 2)


@pytest.mark.parametrize("engine", ["ddp", sweep("zero2"), "zero3", sweep("fsdp1"), sweep("fsdp2")])
def test_best_model_with_save_only_model_and_rotation(tmp_path, engine):
    options = {
        "eval_strategy": "steps",
        "eval_steps": 1,
        "save_steps": 1,
        "save_total_limit": 2,
        "callbacks": [BestAtTwo],
    }
    best = train(engine, 2, tmp_path, load_best_model_at_end=True, save_only_model=True, **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-2", "checkpoint-6", "final"]
    assert_same(best, weights(stock_model(LlamaForCausalLM, tmp_path / "checkpoint-2")))
    assert not torch.equal(best["model.norm.weight"], stock_read(tmp_path / "checkpoint-6")["model.norm.weight"])
    for folder in ("checkpoint-2", "checkpoint-6"):
        state = json.loads((tmp_path / folder / "trainer_state.json").read_text())
        assert state["best_model_checkpoint"] == str(tmp_path / "checkpoint-2")
        assert not (tmp_path / folder / "optimizer").exists()


def test_a_kill_during_a_checkpoint_leaves_the_one_before(tmp_path):
    def killed(rank):
        trainer = make("zero3", tmp_path / "run", llama(), save_total_limit=1)
        faults.inject(phases, "flush_others", "kill", lambda: trainer.state.global_step == 6)
        trainer.train()

    run(killed, may_die=True)
    assert_same(
        train("zero3", 2, tmp_path / "run", seed=1, resume=True, save_total_limit=1), train("zero3", 2, tmp_path / "a")
    )
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["checkpoint-6", "final"]


def test_node_local_disks(tmp_path):
    skip_without_namespaces()

    def work(rank, resume):
        on_node(rank, tmp_path)
        trainer = make("zero3", "run", noisy(resume))
        trainer.train(resume_from_checkpoint="run/checkpoint-3" if resume else None)
        return engines.gathered(trainer.model_wrapped)

    unbroken = run(lambda rank: work(rank, 0), 4, per_node=2)[0]
    assert_same(run(lambda rank: work(rank, 1), 4, per_node=2)[3], unbroken)


class OwnFiles(Trainer):
    def save_model(self, output_dir=None, _internal_call=False):
        super().save_model(output_dir, _internal_call)
        Path(output_dir, "own.txt").write_text("mine")


class OwnFormat(Trainer):
    def _save(self, output_dir=None, state_dict=None):
        os.makedirs(output_dir, exist_ok=True)
        self.model.model.save_pretrained(output_dir)


@pytest.mark.parametrize("cls", [OwnFiles, OwnFormat])
def test_a_subclasses_own_saving_still_runs(tmp_path, cls):
    unbroken = train("single", 1, tmp_path / "a", cls=cls)
    folder = tmp_path / "a/checkpoint-3"
    assert (folder / "own.txt").exists() if cls is OwnFiles else "norm.weight" in stock_read(folder)
    assert_same(train("single", 1, tmp_path / "b", cls=cls, seed=1, resume=str(folder)), unbroken)


def test_push_to_hub_gets_loadable_folders(tmp_path):
    def work(rank):
        import huggingface_hub

        pushes = []

        def upload(api=None, *, folder_path, ignore_patterns=(), **_):
            pushes.append(
                shutil.copytree(
                    folder_path, tmp_path / f"push{len(pushes)}", ignore=shutil.ignore_patterns(*ignore_patterns)
                )
            )
            return type("Done", (), {"done": lambda self: True, "result": lambda self: None})()

        huggingface_hub.HfApi.upload_folder = transformers.trainer.upload_folder = upload
        Trainer.init_hf_repo = lambda self, **_: vars(self).update(hub_model_id="org/name", push_in_progress=None)
        options = {"background": True, "max_shard_size": "9KB"}
        trainer = make(
            "single", tmp_path / "run", llama(), push_to_hub=True, hub_strategy="checkpoint", register=options
        )
        trainer.train()
        trainer.save_model()
        return pushes, weights(trainer.model)

    pushes, final = run(work, 1)[0]
    assert len(pushes) == 5
    for folder in pushes:
        dts.load_model(llama(), folder)
    for folder in pushes[2:]:
        assert_same(weights(stock_model(LlamaForCausalLM, folder)), final)


def test_unknown_seams_are_refused_at_register_and_remove_restores_the_class(tmp_path):
    def work(rank):
        trainer = make("single", tmp_path, llama(), cls=OwnFiles, register=None)
        dts.register(trainer)
        dts.register(trainer).remove()
        assert type(trainer) is OwnFiles and "save_pretrained" not in vars(trainer.model)
        Trainer._save_checkpoint = lambda self, model, trial, metrics: None
        with pytest.raises(dts.UnsupportedError, match=r"has changed Trainer\._save_checkpoint"):
            dts.register(trainer)

    run(work, 1)
