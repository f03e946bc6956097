"""Tensors of an object that are a rank's own, or that an optimizer steps."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dist_tiedsave as dts
from tests.support.loops import network
from tests.support.marks import sweep
from tests.support.models import assert_same, llama, weights
from tests.support.ranks import run
from tests.support.scripts import script


@pytest.mark.parametrize("container", [list, tuple, lambda params: [{"inner": params}]])
def test_a_parameter_in_a_list_in_a_plain_dict_goes_on_training(tmp_path, container):
    def train(steps):
        scale = nn.Parameter(torch.ones(2))
        optimizer, extra = torch.optim.Adam([scale], lr=0.1), {"scales": container([scale])}
        checkpointer = dts.Checkpointer(tmp_path, {"model": network(), "optimizer": optimizer, "extra": extra})
        for step in range(checkpointer.resume().step + 1, steps + 1):
            optimizer.zero_grad()
            found = extra["scales"][0]
            (found["inner"][0] if isinstance(found, dict) else found).square().sum().backward()
            optimizer.step()
            if step == 2:
                checkpointer.save(step)
        return scale.tolist()

    unbroken = train(4)
    assert train(4) == unbroken


@pytest.mark.parametrize(("saved", "fault"), [([1], r"\(1,\)"), ([2], r"\(2,\)"), ([], "absent")])
def test_a_parameter_of_another_shape_in_a_plain_dict_is_refused_first(tmp_path, saved, fault):
    extra = {"scales": [nn.Parameter(torch.zeros(size)) for size in saved], "best": 2}
    dts.Checkpointer(tmp_path, {"model": llama(0), "extra": extra}).save(1)
    model, scale = llama(1), nn.Parameter(torch.ones(3))
    extra = {"scales": [scale], "best": 1}
    with pytest.raises(dts.MismatchError, match=rf"scales.0 is {fault} there and \(3,\) here.*Name extra in fresh="):
        dts.Checkpointer(tmp_path, {"model": model, "extra": extra}).resume()
    assert_same(weights(model), weights(llama(1)))
    assert extra["best"] == 1
    dts.Checkpointer(tmp_path, {"model": model, "extra": extra}, strict=False).resume()
    assert extra["scales"][0] is scale and scale.tolist() == [1, 1, 1] and extra["best"] == 2


def local_shards(model):
    """An EMA that keeps what this rank holds of each weight, as plain tensors."""
    shards = {str(index): getattr(p, "ds_tensor", p).detach() for index, p in enumerate(model.parameters())}
    return {name: getattr(shard, "to_local", shard.detach)().clone() for name, shard in shards.items()}


@pytest.mark.parametrize(
    ("source", "targets"),
    [
        (("fsdp2", 2), [("fsdp2", 3), ("ddp", 2), ("single", 1)]),
        (("zero3", 2), [("fsdp1", 2)]),
        sweep(("fsdp1", 2), []),
        sweep(("ddp", 2), [("fsdp2", 2)]),
    ],
    ids=str,
)
def test_an_ema_of_local_shards_resumes_only_under_its_own_sharding(tmp_path, source, targets):
    def first(rank):
        live = script(source[0])
        live.train([0])
        ema, expected = local_shards(live.model), local_shards(live.model)
        checkpointer = dts.Checkpointer(tmp_path, live.state() | {"ema": ema})
        checkpointer.save(1)
        ema.update({name: torch.zeros_like(shard) for name, shard in ema.items()})
        checkpointer.resume()
        assert_same(ema, expected)

    def second(engine):
        live = script(engine, seed=1)
        state = live.state() | {"ema": local_shards(live.model)}
        with pytest.raises(dts.MismatchError, match=r"local shards in the state of ema.*Name ema in fresh="):
            dts.Checkpointer(tmp_path, state).resume()
        assert_same(state["ema"], local_shards(live.model))
        assert dts.Checkpointer(tmp_path, state, fresh=["ema"]).resume().step == 1

    run(first, source[1])
    for engine, ranks in targets:
        run(lambda rank, engine=engine: second(engine), ranks)


def test_a_new_rank_keeps_its_own_generator_and_does_not_repeat_rank_0s(tmp_path):
    def work(rank):
        dist.init_process_group("gloo")
        generator = torch.Generator().manual_seed(rank)
        checkpointer = dts.Checkpointer(tmp_path, {"model": llama(), "noise": generator})
        if checkpointer.resume().step == 0:
            torch.rand(1, generator=generator)
            checkpointer.save(1)
        return torch.rand(1, generator=generator).item()

    unbroken, resumed = run(work, 2), run(work, 3)
    assert resumed[:2] == unbroken and resumed[2] not in unbroken


class Elsewhere(torch.Tensor):
    """Stands in for a tensor on a GPU. The meta device is the only other one here."""

    device = torch.device("meta")


def test_a_tensor_that_differs_between_ranks_comes_back_on_the_live_ones_device(tmp_path):
    def work(rank):
        dist.init_process_group("gloo")
        state = {"model": llama(), "queue": {"keys": torch.full((3,), float(rank))}}
        checkpointer = dts.Checkpointer(tmp_path, state)
        checkpointer.save(1)
        if rank == 1:
            state["queue"]["keys"] = torch.zeros(3).as_subclass(Elsewhere)
        checkpointer.resume()
        return state["queue"]["keys"].device.type

    assert run(work) == ["cpu", "meta"]
