"""A plan is kept from one save to the next. The oracle is the same save by a Checkpointer that has kept nothing."""

import gc
import weakref

import pytest
import torch
from torch import nn

import dist_tiedsave as dts
from dist_tiedsave.pipeline.save import kept_plan
from tests.support import parallel, scripts
from tests.support.marks import sweep
from tests.support.models import assert_same, digests, stock_read, weights
from tests.support.ranks import run


def count_plans():
    made, stock = [], kept_plan.make_plan
    kept_plan.make_plan = lambda *args: made.append(True) or stock(*args)
    return made


def rename(model):
    model["third"] = model.pop("second")


def tie(model):
    model["second"].weight = model["first"].weight


def reshape(model):
    model["first"].weight.data = model["first"].weight.data.view(2, 8)


def move(model):
    for param in model.parameters():
        param.data = param.data + 1


@pytest.mark.parametrize(("change", "plans"), [(rename, 2), (tie, 2), (reshape, 2), (nn.Module.double, 2), (move, 1)])
def test_a_change_makes_a_new_plan_and_new_memory_does_not(tmp_path, change, plans):
    def work(rank):
        model = nn.ModuleDict({"first": nn.Linear(4, 4), "second": nn.Linear(4, 4)})
        checkpointer, made = dts.Checkpointer(tmp_path / "kept", {"model": model}), count_plans()
        checkpointer.save(1)
        change(model)
        checkpointer.save(2)
        assert len(made) == plans
        dts.Checkpointer(tmp_path / "new", {"model": model}).save(2)
        return weights(model)

    (live,) = run(work, 1)
    assert digests(tmp_path / "kept/checkpoint-2") == digests(tmp_path / "new/checkpoint-2")
    stored = stock_read(tmp_path / "kept/checkpoint-2")
    assert_same(stored, {name: live[name] for name in stored})


@pytest.mark.parametrize("engine", [sweep("zero2"), "zero3", sweep("fsdp2")])
def test_a_training_run_of_experts_plans_once(tmp_path, engine):
    def work(rank):
        live, made = scripts.script(engine, model=parallel.mixtral), count_plans()
        with dts.Checkpointer(tmp_path / "kept", live.state(), background=True, max_shard_size="9KB") as checkpointer:
            for step in range(3):
                live.train([step])
                checkpointer.save(step)
        assert len(made) == 1
        dts.Checkpointer(tmp_path / "new", live.state(), max_shard_size="9KB").save(2)

    run(work)
    for folder in ("checkpoint-2", "checkpoint-2/optimizer"):
        assert digests(tmp_path / "kept" / folder) == digests(tmp_path / "new" / folder) != {}


def test_a_model_that_is_sharded_between_two_saves(tmp_path):
    def work(rank):
        from torch.distributed.fsdp import fully_shard

        torch.distributed.init_process_group("gloo")
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 5))
        checkpointer = dts.Checkpointer(tmp_path, {"model": model})
        checkpointer.save(1)
        fully_shard(model)
        checkpointer.save(2)

    run(work)
    assert digests(tmp_path / "checkpoint-1") == digests(tmp_path / "checkpoint-2")


def test_what_is_kept_holds_no_memory_of_the_model_and_the_collector_is_on_again(tmp_path):
    model = nn.Linear(4, 4)
    checkpointer = dts.Checkpointer(tmp_path, {"model": model})
    checkpointer.save(1)
    assert gc.isenabled()
    memory = weakref.ref(model.weight.untyped_storage())
    model.weight.data = torch.zeros(4, 4)
    gc.collect()
    assert memory() is None
