"""Trainer's resumes from checkpoints that people have changed, or that other runs wrote."""

import inspect
import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp import StateDictType
from transformers import LlamaForCausalLM, Trainer

import dist_tiedsave as dts
from tests.hooks.test_trainer import BestAtTwo
from tests.support import engines
from tests.support.marks import sweep
from tests.support.models import assert_same, llama, stock_model, weights
from tests.support.ranks import run, warnings
from tests.support.trainers import make, train

EVALUATED = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}


def resumed(engine, ranks, out, resume, **options):
    """The weights at the end, and the warnings."""

    def work(rank):
        trainer = make(engine, out, llama(1), **options)
        trainer.train(resume_from_checkpoint=resume)
        return engines.gathered(trainer.model_wrapped), list(warnings)

    return run(work, ranks)[0]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, train("single", 1, folder)


@pytest.mark.parametrize("register", [None, {}])
def test_an_empty_folder_raises_the_class_that_stock_raises(tmp_path, register):
    def work(rank):
        trainer = make("single", tmp_path, llama(), register=register)
        with pytest.raises(ValueError, match=r"(?i)no (valid|complete) checkpoint"):
            trainer.train(resume_from_checkpoint=True)
        return trainer.train().global_step

    assert run(work, 1) == [6]


@pytest.mark.parametrize("damage", ["missing", "empty", "another step's"])
def test_a_bad_trainer_state_is_passed_over(tmp_path, finished, damage):
    folder = shutil.copytree(finished[0], tmp_path / "run")
    path = folder / "checkpoint-6/trainer_state.json"
    path.unlink()
    if damage != "missing":
        path.write_text("" if damage == "empty" else (folder / "checkpoint-3" / path.name).read_text())
    found, said = resumed("single", 1, folder, True)
    assert_same(found, finished[1])
    assert len(said) == 1 and "Skipping" in said[0] and "trainer_state.json" in said[0]


def test_a_trainer_state_that_was_edited_by_hand_resumes(tmp_path, finished):
    path = shutil.copytree(finished[0] / "checkpoint-3", tmp_path / "renamed") / "trainer_state.json"
    edited = json.dumps(json.loads(path.read_text()) | {"logging_steps": 7}, indent=4)
    path.write_bytes(edited.replace("\n", "\r\n").encode())
    found, said = resumed("single", 1, tmp_path / "run", str(path.parent))
    assert_same(found, finished[1])
    assert not said


def test_a_resume_by_name_from_a_checkpoint_whose_optimizer_was_deleted(tmp_path, finished):
    ours = shutil.copytree(finished[0] / "checkpoint-3", tmp_path / "checkpoint-3")
    shutil.rmtree(ours / "optimizer")
    train("single", 1, tmp_path / "stock", register=None)
    (tmp_path / "stock/checkpoint-3/optimizer.pt").unlink()
    expected, _ = resumed("single", 1, tmp_path / "a", str(tmp_path / "stock/checkpoint-3"), register=None)
    found, said = resumed("single", 1, tmp_path / "b", str(ours), register={"strict": False})
    assert_same(found, expected)
    assert len(said) == 1 and "optimizer state deleted: the optimizer and scheduler start anew" in said[0]


@pytest.mark.parametrize("deleted", ["optimizer.pt", "scheduler.pt"])
def test_a_stock_checkpoint_whose_optimizer_would_be_lost_is_refused_unless_that_is_fresh(tmp_path, deleted):
    train("single", 1, tmp_path / "stock", register=None)
    path = tmp_path / "stock/checkpoint-3"
    (path / deleted).unlink()

    def work(rank):
        model = llama(1)
        with pytest.raises(dts.MismatchError, match=r'optimizer state.*fresh=\["optimizer"\]'):
            make("single", tmp_path / "a", model).train(str(path))
        assert_same(weights(model), weights(llama(1)))

    run(work, 1)
    found, _ = resumed("single", 1, tmp_path / "b", str(path), register={"fresh": ["optimizer"]})
    assert_same(found, resumed("single", 1, tmp_path / "c", str(path), register=None)[0])


class Thrifty(BestAtTwo):
    def on_save(self, args, state, control, **_):
        if state.is_world_process_zero:
            shutil.rmtree(Path(args.output_dir, f"checkpoint-{state.global_step - 1}/optimizer"), ignore_errors=True)


def test_the_best_weights_load_after_old_optimizer_folders_are_deleted(tmp_path):
    best = train("zero2", 2, tmp_path, callbacks=[Thrifty], max_steps=4, **EVALUATED)
    assert not (tmp_path / "checkpoint-2/optimizer").exists()
    assert_same(best, weights(stock_model(LlamaForCausalLM, tmp_path / "checkpoint-2")))


def test_the_best_weights_load_after_a_deepspeed_resume_where_stock_wrote_them(tmp_path):
    options = {"callbacks": [BestAtTwo], **EVALUATED}
    train("zero2", 2, tmp_path, max_steps=3, register=None, **options)
    train("zero2", 2, tmp_path, max_steps=4, resume=True, **options)
    best = train("zero2", 2, tmp_path, max_steps=5, resume=True, **options)
    assert not (tmp_path / "checkpoint-2/tiedsave.json").exists() and (tmp_path / "checkpoint-4/optimizer").exists()
    assert_same(best, weights(stock_model(LlamaForCausalLM, tmp_path / "checkpoint-2")))

    _, said = resumed("single", 1, tmp_path / "elsewhere", str(tmp_path / "checkpoint-3"))
    assert len(said) == 1 and "The schedule is not the one that was saved" in said[0]  # max_steps is another


@pytest.mark.parametrize(("engine", "ranks"), [("single", 1), ("zero2", 2)])
def test_a_checkpoint_with_a_gradient_scaler_resumes_in_a_run_without_one(tmp_path, engine, ranks):
    def with_scaler(rank):
        trainer = make("single", tmp_path / "a", llama())
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")  # Accelerate makes one only on a GPU
        trainer.train()
        return weights(trainer.model)

    unbroken = run(with_scaler, 1)[0]
    assert (tmp_path / "a/checkpoint-3/scaler.pt").exists()
    found, _ = resumed(engine, ranks, tmp_path / "b", str(tmp_path / "a/checkpoint-3"))
    torch.testing.assert_close(found, unbroken, atol=1e-4, rtol=0)


class NewOptimizer(Trainer):
    def _load_optimizer_and_scheduler(self, checkpoint):
        pass


def test_a_subclass_that_skips_the_optimizer_still_gets_the_weights(tmp_path, finished):
    found, _ = resumed("single", 1, tmp_path, str(finished[0] / "checkpoint-6"), cls=NewOptimizer, learning_rate=0.0)
    assert_same(found, finished[1])


class SavesAPart(Trainer):
    """As sentence-transformers does, it drops the state dict that it is given."""

    def _save(self, output_dir=None, state_dict=None):
        self.model.model.save_pretrained(Path(output_dir, "backbone"))


class AddsAFile(Trainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        if self.args.should_save:
            Path(output_dir, "own.txt").write_text("mine")


@pytest.mark.parametrize(("engine", "cls"), [("zero3", SavesAPart), sweep("zero3", AddsAFile), ("fsdp2", AddsAFile)])
def test_a_subclasses_own_save_gets_whole_weights_from_a_sharded_model(tmp_path, engine, cls):
    options = {"cls": cls}
    if engine == "fsdp2":
        options["state_dict_type"] = "FULL_STATE_DICT"  # with a sharded one, stock never calls _save
    unbroken = train(engine, 2, tmp_path / "a", **options)
    assert_same(train(engine, 2, tmp_path / "b", seed=1, resume=str(tmp_path / "a/checkpoint-3"), **options), unbroken)
    for folder in ("checkpoint-6", "final"):
        path = tmp_path / "a" / folder
        assert cls is SavesAPart or (path / "own.txt").exists()
        found = LlamaForCausalLM.from_pretrained(path / "backbone" if cls is SavesAPart else path)
        assert_same(weights(found), unbroken)


class RunsTheModelToo(Trainer):
    """sentence-transformers does so for its model card."""

    def _save(self, output_dir=None, state_dict=None):
        self.model.model.save_pretrained(output_dir)
        with torch.no_grad():
            self.model(torch.ones(1, 2).long())


@pytest.mark.parametrize("state_dict_type", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
def test_save_model_writes_the_weights_where_fsdp_has_one_unit(tmp_path, state_dict_type):
    if "should_save" not in inspect.getsource(Trainer._save):
        pytest.skip("this stock Trainer calls _save on rank 0 alone, where a forward pass would hang")

    def work(rank):
        trainer = make("fsdp2", tmp_path, llama(), cls=RunsTheModelToo, max_steps=1, save_strategy="no")
        plugin = trainer.accelerator.state.fsdp_plugin
        plugin.auto_wrap_policy, plugin.state_dict_type = None, StateDictType[state_dict_type]
        trainer.train()
        trainer.save_model(str(tmp_path))
        return engines.gathered(trainer.model_wrapped)

    assert_same(run(work)[0], weights(LlamaForCausalLM.from_pretrained(tmp_path)))


class WritesMore(LlamaForCausalLM):
    def save_pretrained(self, where, **kwargs):
        super().save_pretrained(where, **kwargs)
        Path(where, "more.txt").write_text("mine")


@pytest.mark.parametrize(("engine", "ranks"), [("single", 1), ("zero3", 2)])
def test_a_models_own_save_pretrained_runs_in_checkpoints_and_in_save_model(tmp_path, engine, ranks):
    def build(seed):
        model = llama(seed)
        model.__class__ = WritesMore
        return model

    unbroken = train(engine, ranks, tmp_path, build)
    for folder in ("checkpoint-6", "final"):
        assert (tmp_path / folder / "more.txt").exists()
        assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / folder)), unbroken)


def resumed_without(tmp_path, register, deleted=None, resume="checkpoint-3", build=llama):
    """The weights that a run ends with which is resumed after 3 of 6 steps, and the warnings."""
    out = tmp_path / ("stock" if register is None else "ours")
    train("single", 1, out, register=register)
    shutil.rmtree(out / "checkpoint-6")
    if deleted:
        (out / "checkpoint-3" / deleted).unlink()

    def work(rank):
        trainer = make("single", out, build(1), register=register)
        trainer.train(resume is True or str(out / resume))
        return weights(trainer.model), list(warnings)

    return run(work, 1)[0]


@pytest.mark.parametrize("deleted", ["training_args.bin", "rng_state.pth"])
def test_a_file_that_stock_resumes_without_may_be_deleted(tmp_path, deleted):
    is_needless = deleted == "training_args.bin"
    ours, said = resumed_without(tmp_path, {}, deleted, is_needless or "checkpoint-3")
    assert_same(ours, resumed_without(tmp_path, None, deleted)[0])
    assert not said if is_needless else f"lacks {deleted}" in said[0]


def test_a_new_buffer_or_weight_is_refused_and_not_strict_goes_on_as_stock(tmp_path):
    def with_buffer(seed):
        model = llama(seed)
        model.register_buffer("count", torch.zeros(2))
        return model

    ours, said = resumed_without(tmp_path, {"strict": False}, build=with_buffer)
    assert_same(ours, resumed_without(tmp_path, None, build=with_buffer)[0])
    assert "missing [count]" in said[0]

    def deeper(rank):
        model = llama(1, num_hidden_layers=3)
        with pytest.raises(dts.MismatchError, match=r"layers\.2"):
            make("single", tmp_path / "ours", model).train(True)
        assert_same(weights(model), weights(llama(1, num_hidden_layers=3)))

    def strictly(rank):
        with pytest.raises(dts.MismatchError, match=r"Missing: count.*Nothing was loaded.*strict=False"):
            make("single", tmp_path / "ours", with_buffer(1)).train(str(tmp_path / "ours/checkpoint-3"))

    run(deeper, 1)
    run(strictly, 1)
