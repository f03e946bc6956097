"""What cannot be saved by parameter name falls back to other files, with one warning, and never loses the weights."""

import functools
import json
from fractions import Fraction

import numpy
import pytest
import torch
from torch.distributed.fsdp import fully_shard
from transformers import LlamaForCausalLM, Trainer, TrainerCallback

import dist_tiedsave as dts
from tests.support import engines
from tests.support.marks import sweep
from tests.support.models import TiedNet, assert_same, digests, llama, stock_model, weights
from tests.support.ranks import run, warnings
from tests.support.trainers import make, train
from tests.support.training import Job, job
from tests.training.resume.test_resume import AFTER, BEFORE, resumed_run, saved_run


def state_of(folder):
    return json.loads((folder / "tiedsave.json").read_text())["state"]


def adamw_4bit(model):
    from torchao.optim import AdamW4bit

    torch.compiler.set_stance("force_eager")  # its step is compiled, which takes a minute
    return AdamW4bit(model.parameters(), lr=0.01)


class SparseMomentum(torch.optim.SGD):
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            state = self.state[param]
            state["sum"] = param.grad.to_sparse() + state["sum"] if state else param.grad.to_sparse()
            param.data -= 0.01 * state["sum"].to_dense()


def hooked_adam(model):
    """Keeps part of its state outside `state`, through torch's hooks."""
    optimizer, outside = torch.optim.Adam(model.parameters(), lr=0.01), {"scale": 1.0}

    def shrink(optimizer, *_):
        outside["scale"] *= 0.5
        optimizer.param_groups[0]["lr"] = 0.01 * outside["scale"]

    optimizer.register_step_pre_hook(shrink)
    optimizer.register_state_dict_post_hook(lambda _, state: state | {"outside": dict(outside)})
    optimizer.register_load_state_dict_pre_hook(lambda _, state: outside.update(state["outside"]))
    return optimizer


@pytest.mark.parametrize("optimizer", [adamw_4bit, lambda model: SparseMomentum(model.parameters()), hooked_adam])
def test_optimizer_state_that_is_not_plain_tensors_resumes_exactly(tmp_path, optimizer):
    options = {"optimizer": optimizer, "model": lambda seed: llama(seed, hidden_size=64, intermediate_size=64)}
    unbroken = saved_run(tmp_path, "single", 1, **options)
    assert resumed_run(tmp_path, "single", 1, **options) == unbroken
    assert state_of(tmp_path)["native"] and stock_model(LlamaForCausalLM, tmp_path)


def wide(seed):
    """Each of two ranks has enough of the MLP's matrices for torchao to quantize their moments."""
    return llama(seed, hidden_size=64, intermediate_size=128)


@pytest.mark.parametrize("kind", [sweep("FULL_STATE_DICT"), "SHARDED_STATE_DICT"])
def test_quantized_optimizer_state_resumes_under_fsdp2(tmp_path, kind):
    pytest.importorskip("torchao.optim")
    options = {"optimizer": adamw_4bit, "model": wide, "fsdp": {"state_dict_type": kind}}
    unbroken = saved_run(tmp_path, "fsdp2", 2, **options)
    assert "not a plain dense tensor" in state_of(tmp_path)["native"]
    assert resumed_run(tmp_path, "fsdp2", 2, **options) == unbroken


class Projector:
    """As GaLore's, it is a plain object in the optimizer's state."""

    def __init__(self):
        self.scale = torch.ones(())

    def project(self, grad):
        self.scale *= 0.5
        return grad * self.scale


class Projecting(torch.optim.SGD):
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            param.data -= 0.1 * self.state[param].setdefault("projector", Projector()).project(param.grad)


def projecting(model):
    return Projecting(model.parameters())


def test_an_object_of_the_optimizers_own_package_resumes(tmp_path):
    unbroken = saved_run(tmp_path, "single", 1, optimizer=projecting)
    assert resumed_run(tmp_path, "single", 1, optimizer=projecting) == unbroken


def test_trainer_saves_only_what_it_can_resume(tmp_path):
    def trained(name, *, resume=None, option=None, rate=lambda step: numpy.cos(step / 9), own=True):
        trainer = make("single", tmp_path / name, llama(int(bool(resume))))
        trainer.optimizer = projecting(trainer.model) if own else torch.optim.AdamW(trainer.model.parameters())
        trainer.optimizer.param_groups[0]["option"] = option
        trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, rate)
        trainer.train(resume_from_checkpoint=resume and str(tmp_path / resume))
        return weights(trainer.model)

    def rate(_):
        return 1.0

    def work(rank):
        for own in (True, False):
            unbroken = trained(f"{own}", own=own)
            assert_same(trained(f"{own}-on", resume=f"{own}/checkpoint-3", own=own), unbroken)
        with pytest.raises(dts.UnsupportedError, match=r"optimizer.pt holds fractions.Fraction.*add_safe_globals"):
            trained("refused", option=Fraction(1, 3))
        schedule = functools.partial(rate)
        schedule.share = Fraction(1, 3)
        with pytest.raises(dts.UnsupportedError, match=r"scheduler.pt holds fractions.Fraction"):
            trained("refused", rate=schedule)

    run(work, 1)
    assert not list(tmp_path.glob("refused/checkpoint-*"))


def test_dtensors_with_no_plugin_keep_every_ranks_optimizer_state(tmp_path):
    def work(rank, resume):
        accelerator = engines.start("ddp")
        dts.register(accelerator)
        model = accelerator.prepare_model(fully_shard(llama(resume)), device_placement=False, evaluation_mode=True)
        live = Job(accelerator, None, model, accelerator.prepare(hooked_adam(model)))
        if resume and accelerator.num_processes == 3:
            with pytest.raises(dts.MismatchError, match="on 2 ranks, and this is plain on 3"):
                accelerator.load_state(tmp_path)
            return None
        if resume:
            accelerator.load_state(tmp_path)
        else:
            live.train(BEFORE)
            accelerator.save_state(tmp_path)
        return live.train(AFTER)

    assert run(lambda rank: work(rank, 0)) == run(lambda rank: work(rank, 1))
    run(lambda rank: work(rank, 1), 3)


class Counting(TiedNet):
    """Its extra state is a dict, which safetensors cannot hold and the engines' own files can."""

    calls = 0

    def forward(self, input_ids, labels=None, attention_mask=None):
        self.calls += 1
        return {"loss": super().forward(input_ids, labels)["loss"] * (1 + 1 / self.calls)}

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


@pytest.mark.parametrize("engine", [sweep("zero0"), "zero3"])
def test_weights_that_cannot_be_described_are_in_the_engines_files(tmp_path, engine):
    stock = saved_run(tmp_path / "stock", engine, 2, model=Counting, register=None)
    assert saved_run(tmp_path / "ours", engine, 2, model=Counting) == stock
    assert resumed_run(tmp_path / "ours", engine, 2, model=Counting) == stock
    assert "_extra_state is a dict" in state_of(tmp_path / "ours")["stock_weights"]


class Opaque(LlamaForCausalLM):
    """Its state_dict() works only on the very object, so no copy of it can be described."""

    def state_dict(self, *args, **kwargs):
        if vars(self).get("identity", id(self)) != id(self):
            raise RuntimeError("this is a copy")
        return super().state_dict(*args, **kwargs)


def opaque(seed):
    model = llama(seed)
    model.__class__ = Opaque
    model.identity = id(model)
    return model


def test_stocks_own_weights_are_committed_and_checksummed(tmp_path):
    def work(rank):
        live = job("single", model=opaque)
        live.train(BEFORE)
        for _ in range(2):
            live.accelerator.save_state(tmp_path)
        return live.train(AFTER), list(warnings)

    unbroken, said = run(work, 1)[0]
    assert len(said) == 1 and "this is a copy" in said[0]
    assert resumed_run(tmp_path, "single", 1, model=opaque) == unbroken
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + b"\x7f" * 4)
    with pytest.raises(dts.DamagedError, match="was altered"):
        dts.load_model(llama(), tmp_path)


def test_trainer_with_a_model_that_only_stock_can_save(tmp_path):
    stock = train("single", 1, tmp_path / "stock", opaque, register=None)
    assert_same(train("single", 1, tmp_path / "a", opaque), stock)
    assert_same(train("single", 1, tmp_path / "b", opaque, seed=1, resume=str(tmp_path / "a/checkpoint-3")), stock)
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / "b/final")), stock)
    assert (tmp_path / "b/final/tiedsave.json").exists()


AUTOTP = {"deepspeed": {"tensor_parallel": {"autotp_size": 2}}}


def test_save_only_model_and_save_model_under_autotp_write_the_model(tmp_path):
    def work(rank):
        model = llama(intermediate_size=24, tied=False)
        trainer = make("zero1", tmp_path, model, save_only_model=True, save_total_limit=1, learning_rate=0.0, **AUTOTP)
        trainer.train()
        assert trainer.model_wrapped.autotp_size() == 2
        trainer.save_model(str(tmp_path / "final"))

    run(work)
    for folder in ("checkpoint-6", "final"):
        found = stock_model(LlamaForCausalLM, tmp_path / folder)
        assert_same(weights(found), weights(llama(intermediate_size=24, tied=False)))


@pytest.mark.parametrize("loses", ["everything", "one tensor"])
def test_a_stock_save_that_loses_weights_is_not_committed_and_prunes_nothing(tmp_path, loses):
    class Lossy(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            values = {name: value.clone() for name, value in self.model.state_dict().items() if "odd" not in name}
            if self.state.global_step == 3:
                super()._save(output_dir, values | {"odd": torch.eye(2)})
            elif loses == "one tensor":
                del values["model.norm.weight"]
                super()._save(output_dir, values | {"odd": torch.eye(2)})

    def work(rank):
        model = llama()
        model.register_buffer("odd", torch.eye(2).to_sparse())
        trainer = make("single", tmp_path, model, cls=Lossy, save_only_model=True, save_total_limit=1)
        fault = "it wrote none" if loses == "everything" else "did not write the whole of model.norm.weight"
        with pytest.raises(dts.UnsupportedError, match=f"{fault}.*Nothing was saved"):
            trainer.train()

    run(work, 1)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-3"]
    assert (tmp_path / "checkpoint-3/model.safetensors").exists()


class Steps(TrainerCallback):
    def __init__(self):
        self.warned_before = []

    def on_step_begin(self, *_, **__):
        self.warned_before.append(len(warnings))


def test_the_dry_run_says_at_step_0_that_a_run_falls_back_and_leaves_nothing(tmp_path):
    def work(rank):
        steps = Steps()
        make("single", tmp_path, opaque(0), callbacks=[steps], max_steps=2).train()
        return steps.warned_before, list(warnings)

    counts, said = run(work, 1)[0]
    assert counts == [1, 1] and len(said) == 1 and "this is a copy" in said[0]
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-2"]


@pytest.mark.parametrize("trouble", ["folder", "extra state", "ranks differ"])
def test_what_would_stop_the_first_checkpoint_stops_the_run_at_step_0(tmp_path, trouble):
    def work(rank):
        model = Counting() if trouble == "extra state" else llama()
        options = {"ties": "copy"} if trouble == "ranks differ" and rank else {}
        trainer = make("ddp", tmp_path / "run", model, register=options)
        if trouble == "folder":
            trainer.args.output_dir = str(tmp_path / "file/run")
        message = {"folder": "Not a directory", "extra state": "_extra_state is not a dense", "ranks differ": "ties"}
        with pytest.raises(dts.TiedSaveError, match=message[trouble]):
            trainer.train()
        return trainer.state.global_step

    (tmp_path / "file").write_text("in the way")
    assert run(work) == [0, 0]
    assert list(digests(tmp_path, "*")) == ["file"]


def test_no_dry_run_where_checkpoints_are_off(tmp_path):
    def work(rank):
        trainer = make("single", tmp_path, Counting(), save_strategy="no")
        return trainer.train().global_step

    assert run(work, 1) == [6]
