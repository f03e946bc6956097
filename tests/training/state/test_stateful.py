"""Objects with state_dict() and load_state_dict(), in a Checkpointer and in register_for_checkpointing."""

import argparse
import collections

import numpy
import pytest
import torch
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import dist_tiedsave as dts
from tests.support.marks import sweep
from tests.support.models import assert_same, llama, stock_read, weights
from tests.support.ranks import run, warnings
from tests.support.scripts import script
from tests.support.training import job


class Box:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Average:
    """An EMA as scripts write it. Its tensors are sharded as the model's are."""

    def __init__(self, model):
        self.model, self.updates = model, 0
        self.shadow = {name: param.detach().clone() for name, param in model.named_parameters()}

    def update(self):
        self.updates += 1
        for name, param in self.model.named_parameters():
            self.shadow[name].lerp_(param.detach(), 0.3)

    def state_dict(self):
        return {"shadow": self.shadow, "updates": self.updates}

    def load_state_dict(self, state):
        self.updates = state["updates"]
        for name, value in state["shadow"].items():
            self.shadow[name].copy_(value)

    def whole(self):
        return {name: getattr(value, "full_tensor", value.clone)() for name, value in self.shadow.items()}


def with_checkpointer(engine, seed, folder, make):
    """Returns the loop, the object, and how to save and to load."""
    live = script(engine, seed=seed)
    stateful = make(live.model)
    checkpointer = dts.Checkpointer(folder, live.state() | {"0": stateful})
    return live, stateful, lambda: checkpointer.save(1), checkpointer.resume


def with_accelerate(engine, seed, folder, make):
    live = job(engine, seed=seed)
    stateful, accelerator, path = make(live.model), live.accelerator, folder / "checkpoint-1"
    accelerator.register_for_checkpointing(stateful)
    return live, stateful, lambda: accelerator.save_state(path), lambda: accelerator.load_state(path)


@pytest.mark.parametrize("front_end", [with_checkpointer, sweep(with_accelerate)])
def test_an_ema_of_an_fsdp2_model_resumes_on_other_ranks_and_unsharded(tmp_path, front_end):
    def first(rank):
        live, average, save, _ = front_end("fsdp2", 0, tmp_path, Average)
        for step in range(2):
            live.train([step])
            average.update()
        save()
        return average.whole()

    def second(engine, rank):
        _, average, _, load = front_end(engine, 1, tmp_path, Average)
        load()
        assert average.updates == 2
        return average.whole()

    expected = run(first, 2)[0]
    assert_same(run(lambda rank: second("fsdp2", rank), 3)[2], expected)
    assert_same(run(lambda rank: second("single", rank), 1)[0], expected)
    (folder,) = (tmp_path / "checkpoint-1/objects").iterdir()
    assert_same(stock_read(folder), {f"shadow.{name}": value for name, value in expected.items()})


@pytest.mark.parametrize(
    "front_end, engine", [(with_checkpointer, "ddp"), sweep(with_accelerate, "ddp"), (with_accelerate, "zero3")]
)
def test_state_that_differs_from_rank_to_rank_is_kept_for_each(tmp_path, front_end, engine):
    def state_of(rank):
        return {"seen": 10 + rank, "queue": torch.arange(3.0 + rank) + rank, "same": torch.ones(4)}

    def first(rank):
        front_end(engine, 0, tmp_path, lambda _: Box(state_of(rank)))[2]()

    def second(rank):
        _, box, _, load = front_end(engine, 1, tmp_path, lambda _: Box({}))
        load()
        return box.state, list(warnings)

    def assert_state(found, rank):
        expected = state_of(rank)
        assert found.pop("seen") == expected.pop("seen")
        assert_same(found, expected)

    run(first, 2)
    for rank, (found, said) in enumerate(run(second, 2)):
        assert_state(found, rank)
        assert not said
    if engine == "zero3":  # there a tensor that differs may be a shard
        with pytest.raises(AssertionError, match="has local shards in the state of Box"):
            run(second, 1)
        return
    on_three = run(second, 3)
    for (found, _), rank in zip(on_three, (0, 1, 0), strict=True):
        assert_state(found, rank)
    assert any("differed between the 2 ranks" in message for message in on_three[0][1])


def test_an_object_that_has_no_dtensors_yet_gets_them_sharded_as_the_model_is(tmp_path):
    def first(rank):
        live, _, save, _ = with_checkpointer("fsdp2", 0, tmp_path, lambda model: Box(Average(model).shadow))
        save()
        return live.weights()["model.norm.weight"]

    def second(rank):
        live, box, _, load = with_checkpointer("fsdp2", 1, tmp_path, lambda _: Box({}))
        load()
        return box.state["model.norm.weight"].lerp_(live.model.model.norm.weight.detach(), 0.5).full_tensor()

    expected = run(first, 2)[0]
    assert torch.equal(run(second, 3)[0], expected)


def test_an_object_may_list_the_placeholders_of_the_model_that_is_trained(tmp_path):
    def work(rank):
        live, box, save, load = with_checkpointer("zero3", 0, tmp_path, lambda engine: Box())
        live.train([0])
        box.state_dict, expected = live.model.module.state_dict, live.weights()
        save()
        live.train([1])
        load()
        assert_same(live.weights(), expected)

    run(work)


def test_a_parameter_in_a_plain_dict_goes_on_training(tmp_path):
    def train(steps):
        model, extra = llama(), {"loss": {"scale": torch.nn.Parameter(torch.ones(2))}}
        optimizer = torch.optim.Adam([extra["loss"]["scale"]], lr=0.1)
        checkpointer = dts.Checkpointer(tmp_path, {"model": model, "optimizer": optimizer, "extra": extra})
        for step in range(checkpointer.resume().step + 1, steps + 1):
            optimizer.zero_grad()
            extra["loss"]["scale"].square().sum().backward()
            optimizer.step()
            if step == 2:
                checkpointer.save(step)
        return extra["loss"]["scale"].tolist()

    unbroken = train(4)
    assert train(4) == unbroken


def test_a_stateful_loader_goes_on_in_the_epoch_that_the_script_sets(tmp_path):
    def batches():
        sampler = DistributedSampler(range(8), num_replicas=1, rank=0)
        loader, place = StatefulDataLoader(range(8), batch_size=2, sampler=sampler), {"epoch": 1}
        checkpointer = dts.Checkpointer(tmp_path, {"model": llama(), "data": loader, "place": place})
        is_new = checkpointer.resume().step == 0
        sampler.set_epoch(place["epoch"])
        seen = []
        for batch in loader:
            seen.append(batch.tolist())
            if is_new and len(seen) == 1:
                checkpointer.save(1)
        return seen, list(sampler)

    unbroken, order = batches()
    assert [sample for batch in unbroken for sample in batch] == order
    assert batches()[0] == unbroken[1:]


def test_containers_arrays_and_ties_come_back_as_they_were(tmp_path):
    shared = torch.arange(6, dtype=torch.bfloat16).view(2, 3)
    state = collections.OrderedDict(
        a=shared,
        b=[shared, (shared.t(), None)],
        keys={1: torch.ones(()), "1": torch.zeros(0)},
        array=numpy.arange(4, dtype=numpy.int16),
        number=numpy.float64(0.25),
        text="é",
        parameter=torch.nn.Parameter(torch.ones(2)),
    )
    dts.Checkpointer(tmp_path, {"model": llama(), "box": Box(state)}).save(1)
    box = Box({})
    dts.Checkpointer(tmp_path, {"model": llama(), "box": box}).resume()
    found = box.state
    assert type(found) is collections.OrderedDict and list(found) == list(state)
    assert found["a"] is found["b"][0] and type(found["b"][1]) is tuple
    assert_same({"a": found["a"], "t": found["b"][1][0]}, {"a": shared, "t": shared.t()})
    assert found["keys"][1].shape == () and found["keys"]["1"].shape == (0,)
    assert found["array"].dtype == numpy.int16 and found["array"].tolist() == [0, 1, 2, 3]
    assert (found["number"], found["text"], found["b"][1][1]) == (0.25, "é", None)
    assert type(found["parameter"]) is torch.nn.Parameter


def test_state_that_needs_a_full_pickle_is_refused_before_training(tmp_path):
    checkpointer = dts.Checkpointer(tmp_path, {"model": llama(), "box": Box({"args": argparse.Namespace(lr=1)})})
    with pytest.raises(dts.UnsupportedError, match=r"'box' holds something that only a full pickle can.*Namespace"):
        checkpointer.resume()
    assert not list(tmp_path.iterdir())


def test_accelerate_still_takes_any_pickle_as_stock_does(tmp_path):
    def work(rank):
        _, box, save, load = with_accelerate("single", 0, tmp_path, lambda _: Box({"args": argparse.Namespace(lr=1)}))
        save()
        box.state = {}
        load()
        return box.state

    assert run(work, 1) == [{"args": argparse.Namespace(lr=1)}]


def test_a_damaged_object_is_found_before_anything_is_loaded(tmp_path):
    dts.Checkpointer(tmp_path, {"model": llama(0), "box": Box({"x": torch.ones(9)})}).save(1)
    file = tmp_path / "checkpoint-1/objects/box/state.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\0")
    model = llama(1)
    with pytest.raises(dts.DamagedError, match=r"objects/box/state\.safetensors"):
        dts.Checkpointer(tmp_path, {"model": model, "box": Box({})}).resume()
    assert_same(weights(model), weights(llama(1)))
