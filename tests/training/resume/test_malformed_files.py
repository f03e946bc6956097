"""A small file with a matching checksum and wrong values is refused by name, before anything has changed."""

import math
import random
import re
import shutil

import pytest
import torch
from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import ExponentialLR, StepLR
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import dist_tiedsave as dts
from tests.support import engines, trainers
from tests.support.loops import Loop, Rows, Stream, network
from tests.support.models import assert_same, llama, weights
from tests.support.ranks import run
from tests.support.scripts import script
from tests.support.tampering import drop, edit_manifest, put, rewrite
from tests.support.training import job, linear_decay

GROUPS, SCHEDULER, RNG, LOADERS = "optimizer/groups.json", "scheduler.bin", "rng/rank0.pt", "loaders/rank0.pt"
FRAME, NOTES = "objects/ema/frame.pt", "objects/notes/frame.pt"
HUGE = 10**15
OPTIONS, STATE = ("groups", 0, "options"), ("params", "0.weight")


def option(key, value):
    return GROUPS, put(*OPTIONS, key, value=value)


def step(value):
    return GROUPS, put(*STATE, "scalars", "step", value=value)


def counters(**values):
    return GROUPS, put("counters", value={"dict": values})


def tensor(value, of="float32", ndim=0):
    return {"tensor": value, "of": of, "ndim": ndim}


def doubled(times):
    """A few bytes in a pickle, and 2 ** times values to walk through."""
    nested = [0]
    for _ in range(times):
        nested = [nested, nested]
    return nested


def holding_itself():
    values = []
    values.append(values)
    return values


MALFORMED = {
    "an unknown tag": option("lr", {"decimal": "0.1"}),
    "two tags": option("betas", {"tuple": [0.9, 0.99], "float": "inf"}),
    "no tag": option("lr", {}),
    "a tuple of nothing": option("betas", {"tuple": 3}),
    "a float that is none": option("eps", {"float": "small"}),
    "a bad tag in an option of the user's": option("note", [{"dict": []}]),
    "an unknown dtype in a tag": option("note", {"dtype": "float7"}),
    "text for the rate": option("lr", "fast"),
    "no rate": option("lr", None),
    "a rate that is not a number": option("lr", {"float": "nan"}),
    "a rate that no float holds": option("lr", 10**400),
    "text for a scheduler's rate": option("initial_lr", "fast"),
    "one beta": option("betas", {"tuple": [0.9]}),
    "a beta above 1": option("betas", {"tuple": [0.9, 7]}),
    "a list for a number": option("weight_decay", [0.1]),
    "parameters among the options": option("params", []),
    "an option left out": (GROUPS, drop(*OPTIONS, "betas")),
    "text for a step": step("two"),
    "a negative step": step(tensor(-1.0)),
    "an infinite step": step(tensor({"float": "inf"})),
    "a step of an unknown dtype": step(tensor(2.0, of="float7")),
    "a step that its dtype does not hold": step(tensor(1000, of="int8")),
    "a huge number of dimensions": step(tensor(2.0, ndim=HUGE)),
    "a step left out": (GROUPS, drop(*STATE, "scalars", "step")),
    "an unknown dtype": (GROUPS, put(*STATE, "dtype", value="float7")),
    "another dtype than the tensor's": (GROUPS, put(*STATE, "tensors", "exp_avg", value="int8")),
    "a tensor that is not there": (GROUPS, put(*STATE, "tensors", "exp_max", value="float32")),
    "a tensor left out": (GROUPS, drop(*STATE, "tensors", "exp_avg")),
    "a parameter left out": (GROUPS, drop(*STATE)),
    "a parameter in no group": (GROUPS, put("groups", 0, "params", 0, value="other")),
    "a parameter in two groups": (GROUPS, lambda record: record["groups"].append(record["groups"][0])),
    "counters in a list": (GROUPS, put("counters", value=[1])),
    "text for a counter": counters(global_steps="two"),
    "a negative counter": counters(global_samples=-1),
    "a counter beyond any run": counters(global_steps=10**30),
    "text for the loss scale": counters(cur_scale="high"),
    "half a scaler": counters(autocast_scaler={"dict": {"scale": 2.0}}),
    "a scheduler that is no pickle": (SCHEDULER, b"not a pickle"),
    "a scheduler that is a list": (SCHEDULER, [1]),
    "a huge position": (SCHEDULER, put("last_epoch", value=HUGE)),
    "text for a position": (SCHEDULER, put("last_epoch", value="two")),
    "a position left out": (SCHEDULER, drop("last_epoch")),
    "text for a factor": (SCHEDULER, put("gamma", value="half")),
    "a period of 0": (SCHEDULER, put("step_size", value=0)),
    "text among the base rates": (SCHEDULER, put("base_lrs", value=["fast"])),
    "an optimizer in the scheduler": (SCHEDULER, put("optimizer", value=None)),
    "random states that are cut short": (RNG, b"PK\x03\x04" + bytes(5000)),
    "a random state left out": (RNG, drop("numpy")),
    "a short state of Python's": (RNG, put("python", value=(3, (1, 2), None))),
    "a huge position of numpy's": (RNG, put("numpy", value=("MT19937", [1] * 624, 10**9, 0, 0.0))),
    "a short state of torch's": (RNG, put("torch", value=torch.zeros(3, dtype=torch.uint8))),
    "loaders in a list": (LOADERS, [1]),
    "a loader of another name": (LOADERS, {"other": {}}),
    "a shuffle with no generator": (LOADERS, drop("data", "shuffle", "generator")),
    "a shuffle with bad random states": (LOADERS, put("data", "shuffle", "random_states", "python", value=3)),
    "a setting that is none": (LOADERS, put("data", "shuffle", "settings", value={"_num_samples": HUGE})),
    "text for a count of batches": (LOADERS, put("data", "batches_per_step", value="one")),
    "an own state that is a number": (LOADERS, put("stream", "own_state", value=3)),
    "a huge count in an own state": (LOADERS, put("stream", "own_state", "_num_yielded", value=HUGE)),
    "a reference to no tensor": (FRAME, put("shadow", value=("tiedsave.tensor", "other", "tensor"))),
    "half a reference": (FRAME, put("shadow", value=("tiedsave.tensor", "shadow"))),
    "a tensor with no reference": (FRAME, drop("shadow")),
    "an array that is text": (FRAME, put("extra", value=("tiedsave.array", "text"))),
    "a frame that is a list": (NOTES, [1]),
    "a frame that repeats itself": (NOTES, put("best", value=doubled(60))),
    "a frame that holds itself": (NOTES, put("best", value=holding_itself())),
}


def started(folder, seed, scheduler=lambda optimizer: StepLR(optimizer, 2, 0.5), **options):
    torch.manual_seed(seed)
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler(optimizer)}
    state |= {"data": DataLoader(Rows(11), 4, shuffle=True), "stream": StatefulDataLoader(Stream(9))}
    state |= {"ema": {"shadow": torch.rand(3)}, "notes": {"best": seed}}
    return state, dts.Checkpointer(folder, state, **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    state, checkpointer = started(folder, 0)
    with checkpointer:
        loop = Loop(state["model"], state["optimizer"], state["data"], checkpointer)
        batches, stream = iter(state["data"]), iter(state["stream"])
        for _ in range(2):
            next(stream)
            loop.step(next(batches))
            state["scheduler"].step()
        checkpointer.save(2)
    return folder / "checkpoint-2"


@pytest.fixture
def checkpoint(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / saved.name)


def assert_refused(checkpoint, error, message, **options):
    state, checkpointer = started(checkpoint.parent, 1, **options)
    before, generators = weights(state["model"]), (random.getstate(), torch.get_rng_state().tolist())
    with checkpointer, pytest.raises(error, match=message):
        checkpointer.resume(checkpoint)
    assert_same(weights(state["model"]), before)
    assert not state["optimizer"].state and state["optimizer"].param_groups[0]["lr"] == 0.05
    assert (state["scheduler"].last_epoch, state["notes"]) == (0, {"best": 1})
    assert (random.getstate(), torch.get_rng_state().tolist()) == generators


def test_files_that_are_written_again_with_their_own_values_resume(checkpoint):
    for name in (GROUPS, SCHEDULER, RNG, LOADERS, FRAME, NOTES):
        rewrite(checkpoint, name, lambda values: None)
    state, checkpointer = started(checkpoint.parent, 1)
    with checkpointer:
        assert checkpointer.resume(checkpoint).step == 2
        assert (state["scheduler"].last_epoch, state["notes"], next(iter(state["stream"]))) == (2, {"best": 0}, 2)


SCHEDULERS = [
    lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.9**step),
    lambda o: lr_scheduler.MultiplicativeLR(o, lambda step: 0.9),
    lambda o: lr_scheduler.MultiStepLR(o, [1, 3]),
    lambda o: lr_scheduler.ConstantLR(o),
    lambda o: lr_scheduler.LinearLR(o),
    lambda o: lr_scheduler.PolynomialLR(o),
    lambda o: lr_scheduler.CosineAnnealingLR(o, 5),
    lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2),
    lambda o: lr_scheduler.CyclicLR(o, 0.001, 0.01, 2, cycle_momentum=False),
    lambda o: lr_scheduler.OneCycleLR(o, 0.01, total_steps=9, cycle_momentum=False),
    lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 5)], [3]),
    lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(o), ExponentialLR(o, 0.9)]),
    lambda o: torch.optim.swa_utils.SWALR(o, 0.001),
]
OPTIMIZERS = ["Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop"]
OPTIMIZERS += ["Rprop", "SGD", "SGD"]


@pytest.mark.parametrize(("name", "schedule"), list(zip(OPTIMIZERS, SCHEDULERS, strict=True)))
def test_the_checks_pass_each_of_torchs_optimizers_and_schedulers(tmp_path, name, schedule):
    def trained(seed):
        torch.manual_seed(seed)
        model = network()
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01)
        scheduler = schedule(optimizer)
        with dts.Checkpointer(
            tmp_path, {"model": model, "optimizer": optimizer, "schedule": scheduler}
        ) as checkpointer:
            for step in range(checkpointer.resume().step, 5):
                Loop(model, optimizer, None, checkpointer).step(torch.arange(4))
                scheduler.step()
                if step == 1:
                    checkpointer.save(2)
        return weights(model)

    unbroken = trained(0)
    assert_same(trained(1), unbroken)


@pytest.mark.parametrize("fault", MALFORMED)
def test_a_malformed_value_is_refused(checkpoint, fault):
    name, change = MALFORMED[fault]
    rewrite(checkpoint, name, change)
    assert_refused(checkpoint, dts.DamagedError, re.escape(f"{checkpoint / name} is malformed") + ".*Restore it")


def test_another_class_in_the_record_is_refused_by_the_files_name(checkpoint):
    rewrite(checkpoint, GROUPS, put("class", value="Nonsense"))
    assert_refused(checkpoint, dts.MismatchError, "groups.json has the state of Nonsense")


@pytest.mark.parametrize("options", [{"scheduler": lambda o: ExponentialLR(o, 0.9)}, {"fresh": ["lr"]}])
def test_a_scheduler_is_not_stepped_to_a_huge_position(checkpoint, options):
    rewrite(checkpoint, SCHEDULER, put("last_epoch", value=10**9))
    edit_manifest(checkpoint, put("state", "schedulers", 0, "position", value=10**9))
    assert_refused(checkpoint, dts.MismatchError, "stepped 1000000000 times.*scheduler.bin", **options)


def test_one_ranks_malformed_file_is_refused_on_all_ranks_under_accelerate(tmp_path):
    def work(rank):
        live = job("ddp", scheduler=linear_decay(9))
        live.train(range(1))
        live.accelerator.save_state(tmp_path)
        live.train(range(1, 2))
        if rank == 0:
            rewrite(tmp_path, "random_states_1.pkl", drop("torch_manual_seed"))
        live.accelerator.wait_for_everyone()
        before = live.weights()
        with pytest.raises(dts.TiedSaveError, match=r"random_states_1\.pkl is malformed"):
            live.accelerator.load_state(tmp_path)
        assert_same(live.weights(), before)

    run(work)


def test_an_engine_that_leaves_out_the_optimizer_state_still_reads_its_counters_first(tmp_path):
    def work(rank):
        live = script("zero2")
        dts.register(live.model)
        live.train(range(1))
        live.model.save_checkpoint(tmp_path, "one")
        live.train(range(1, 2))
        rewrite(tmp_path / "one", *counters(global_steps=tensor(math.pi)))
        before = live.weights()
        with pytest.raises(dts.DamagedError, match=r"groups\.json is malformed.*global_steps"):
            live.model.load_checkpoint(tmp_path, load_module_only=True)
        assert_same(live.weights(), before)

    run(work, 1)


def test_trainer_refuses_malformed_random_states_before_it_loads_the_weights(tmp_path):
    def work(rank):
        trainers.make("single", tmp_path, llama(), max_steps=3).train()
        rewrite(tmp_path / "checkpoint-3", "rng_state.pth", put("cpu", value="text"))
        engines.forget_accelerator()
        trainer = trainers.make("single", tmp_path, llama(1))
        with pytest.raises(dts.DamagedError, match=r"rng_state\.pth is malformed"):
            trainer.train(resume_from_checkpoint=True)
        assert_same(weights(trainer.model), weights(llama(1)))

    run(work, 1)
