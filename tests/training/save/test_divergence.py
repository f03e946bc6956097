"""A checkpoint that holds NaN or infinity never costs a finite one."""

import math

import pytest
import torch
from accelerate.utils import ProjectConfiguration
from hypothesis import given, settings
from hypothesis import strategies as st

import dist_tiedsave as dts
from tests.support.cli import cli, findings, text
from tests.support.histories import Job, steps_in
from tests.support.marks import matrix
from tests.support.models import assert_same, digests
from tests.support.ranks import run, warnings
from tests.support.scripts import script
from tests.support.training import job


@pytest.mark.parametrize("limit", [{"keep": 2}, {"keep": 1, "background": True}, {"keep_state": 1}, {}])
@pytest.mark.parametrize(
    ("where", "value"), [("weight", math.nan), ("weight", -math.inf), ("exp_avg_sq", math.inf)], ids=str
)
def test_the_last_finite_checkpoint_stays_whole_and_is_resumed(tmp_path, caplog, limit, where, value):
    live = Job(tmp_path, **limit).save(1)
    before = digests(tmp_path / "checkpoint-1", "*")
    live.diverge(where, value).save(2, 3, 4)
    assert "Training has diverged" in caplog.text
    assert steps_in(tmp_path) == [1, 4] and digests(tmp_path / "checkpoint-1", "*") == before
    assert Job(tmp_path).resume().position.step == 1
    assert cli("verify", tmp_path, status=1)["would_resume"] == str(tmp_path / "checkpoint-1")
    assert findings(tmp_path / "checkpoint-4")["not finite"]["subjects"][0].endswith("weight")
    assert "NOT FINITE" in text("inspect", tmp_path) and "NOT FINITE" not in text("inspect", tmp_path / "checkpoint-1")


def test_a_run_with_no_finite_checkpoint_is_refused_and_one_can_be_named(tmp_path):
    Job(tmp_path).diverge().save(1)
    with pytest.raises(dts.DamagedError, match=r"no finite checkpoint.*Delete it to start anew"):
        Job(tmp_path).resume()
    assert Job(tmp_path).resume(tmp_path / "checkpoint-1").model.weight.isnan().any()


def test_what_is_infinite_by_design_marks_nothing(tmp_path):
    def start():
        model = torch.nn.Linear(2, 2)
        model.register_buffer("mask", torch.tensor([-math.inf, math.nan]))
        model.frozen = torch.nn.Parameter(torch.tensor([math.inf]), requires_grad=False)
        model.transitions = torch.nn.Parameter(torch.tensor([0.0, -math.inf]))
        return model, dts.Checkpointer(tmp_path, {"model": model, "best": {"loss": torch.tensor(math.inf)}}, keep=1)

    start()[1].save(1)
    model, checkpointer = start()
    assert checkpointer.resume().step == 1
    checkpointer.save(2)
    model.transitions.data[0] = math.nan
    checkpointer.save(3)
    assert steps_in(tmp_path) == [2, 3] and start()[1].resume().step == 2


def poison_last_rank(optimizer, rank):
    """Only the optimizer's state, and under a sharding engine only on the rank that does not lead."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    if rank == 1:
        for state in optimizer.state.values():
            getattr(state["exp_avg_sq"], "to_local", state["exp_avg_sq"].detach)().fill_(math.inf)


@pytest.mark.parametrize(
    ("engine", "options"),
    matrix(
        ["ddp", "zero2", "zero3", "fsdp2"],
        ["", "native", "background"],
        quick=[("ddp", ""), ("zero2", "native"), ("zero3", "background"), ("fsdp2", "")],
    ),
)
def test_a_diverged_save_never_replaces_a_finite_one(tmp_path, engine, options):
    def work(rank):
        project = ProjectConfiguration(str(tmp_path), total_limit=1)
        live = job(engine, "bf16", register={options: True} if options else {}, project_config=project)
        live.train([0])
        live.accelerator.save_state(tmp_path / "one")
        live.handle.wait(), live.accelerator.wait_for_everyone()
        finite, before = live.weights(), digests(tmp_path, "*")
        poison_last_rank(live.optimizer, 1 if engine == "ddp" else rank)
        live.accelerator.save_state(tmp_path / "one")
        live.handle.wait(), live.accelerator.wait_for_everyone()
        assert digests(tmp_path, "*") == before
        assert rank or "keeps its finite weights, and this save is dropped" in warnings[-1]
        live.accelerator.load_state(tmp_path / "one")
        assert_same(live.weights(), finite)
        assert all(map(math.isfinite, live.train([1, 2])))
        live.accelerator.save_state(tmp_path / "one")
        live.handle.wait(), live.accelerator.wait_for_everyone()
        assert digests(tmp_path, "*") != before

    run(work)


def test_deepspeeds_latest_keeps_naming_the_finite_checkpoint(tmp_path):
    def work(rank):
        live = script("zero2")
        dts.register(live.model)
        live.train([0])
        live.model.save_checkpoint(tmp_path)
        live.train([1])
        poison_last_rank(live.model.optimizer, rank)
        live.model.save_checkpoint(tmp_path)
        assert (tmp_path / "global_step2").exists()
        assert live.model.load_checkpoint(tmp_path)[0] == str(tmp_path / "global_step1")

    run(work)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    st.lists(st.floats() | st.floats(-1, 1), max_size=9),
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
)
def test_the_check_of_the_bits_agrees_with_torch(numbers, dtype):
    from dist_tiedsave.storage.finite import non_finite_in

    values = torch.tensor([*numbers, 0.0], dtype=torch.float64).to(dtype)
    expected = "NaN" if values.isnan().any() else "infinity" if values.isinf().any() else None
    assert non_finite_in(values.view(torch.uint8).numpy().data, dtype) == expected


def test_a_parameter_that_was_never_initialized_and_is_never_used_marks_nothing(tmp_path):
    def start():
        live = Job(tmp_path, keep=1)
        live.model.unused = torch.nn.Parameter(torch.tensor([math.nan]))
        return live.resume()

    start().save(1, 2).diverge().save(3)
    assert steps_in(tmp_path) == [2, 3] and start().position.step == 2
