"""What we rely on in Trainer's private methods, and in DeepSpeed's checkpoint writers."""

import json
import os

import pytest
import transformers
from transformers import Trainer

import dist_tiedsave as dts
from dist_tiedsave.compat import trainer as compat
from dist_tiedsave.compat.deepspeed import gathers_its_slices, writing_methods
from dist_tiedsave.hosts.trainer import rng_file
from tests.support.models import llama
from tests.support.ranks import run
from tests.support.trainers import make
from tests.support.training import job


@pytest.mark.parametrize(("engine", "ranks"), [("single", 1), ("ddp", 2)])
def test_stock_trainer_calls_the_methods_that_we_override(tmp_path, engine, ranks):
    def work(rank):
        called = set()

        def spy(name, stock):
            return lambda *args, **kwargs: called.add(name) or stock(*args, **kwargs)

        trainer = make(engine, tmp_path, llama(), register=None, max_steps=3, save_steps=2)
        compat.check()
        for name in compat._METHODS:
            setattr(trainer, name, spy(name, getattr(trainer, name)))
        trainer.train()
        trainer.accelerator.wait_for_everyone()
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
        assert compat.is_trainer(trainer) and compat.uses_safetensors(trainer.args)
        assert (tmp_path / "checkpoint-2" / rng_file(rank, ranks)).exists()
        return called

    assert set(compat._METHODS) - run(work, ranks)[0] == {"_push_from_checkpoint", "_load_best_model"}


def test_a_renamed_method_is_refused_at_register_with_the_version(tmp_path):
    version = transformers.__version__

    def work(rank):
        trainer = make("single", tmp_path, llama(), register=None)
        del Trainer._load_scaler
        with pytest.raises(dts.UnsupportedError, match=rf"transformers {version}.*_load_scaler"):
            dts.register(trainer)

    run(work, 1)


def test_deepspeed_writes_through_the_methods_that_we_guard(tmp_path):
    def work(rank):
        engine, called = job("zero2", register=None).model, []
        methods = writing_methods(engine)
        for owner, name in methods:
            stock = getattr(owner, name)
            setattr(owner, name, lambda *a, name=name, stock=stock, **k: called.append(name) or stock(*a, **k))
        engine.save_checkpoint(tmp_path)
        assert set(called) == {name for _, name in methods} and not gathers_its_slices(engine)

    run(work, 1)


def test_the_decoupled_writer_has_written_before_the_commit(tmp_path):
    def work(rank):
        os.environ.update(CROSS_SIZE="1", CROSS_RANK="0")  # DeepSpeed's launcher sets these
        writer = {"checkpoint": {"writer": {"type": "python", "decoupled": True, "data_parallel": "replica"}}}
        live = job("zero3", register={"native": True}, deepspeed_config=writer)
        assert live.model.checkpoint_engine.is_decoupled()
        live.train([0])
        live.accelerator.save_state(tmp_path)
        listed = json.loads((tmp_path / "tiedsave.json").read_text())["files"]
        unbroken = live.train([1, 2])
        os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # without it, this writer cannot read its own files
        live.accelerator.load_state(tmp_path)
        assert live.train([1, 2]) == unbroken
        live.model.checkpoint_engine.cleanup()
        return listed

    assert any(name.endswith("_optim_states.pt") for name in run(work, 1, limit=240)[0])
