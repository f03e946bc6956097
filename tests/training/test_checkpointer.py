"""Checkpointer, in scripts that have no Accelerator."""

import os
import pickle
import random
import shutil

import numpy
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from dist_tiedsave.storage.commit import staging
from tests.support import faults
from tests.support.marks import sweep
from tests.support.models import assert_same, digests, llama, stock_model, weights
from tests.support.ranks import KILLED, run, warnings
from tests.support.scripts import PLAIN_ENGINES, script
from tests.support.trainers import noisy

BEFORE, AFTER = range(3), range(3, 6)


def ranks_for(engine):
    return 1 if engine == "single" else 2


def draws():
    return random.random(), numpy.random.rand(), torch.rand(()).item()


def saved_steps(folder):
    return sorted(int(name.removeprefix("checkpoint-")) for name in os.listdir(folder))


def assert_loads_without_running_code(folder):
    pickles = [path for path in folder.rglob("*") if path.suffix in (".pt", ".bin", ".pkl", ".pth")]
    assert pickles
    for path in pickles:
        torch.load(path, weights_only=True)


@pytest.mark.parametrize("engine", PLAIN_ENGINES)
def test_a_resumed_run_is_bit_identical_and_the_checkpoint_opens_with_from_pretrained(tmp_path, engine):
    def never_saved(rank):
        return script(engine, model=noisy).train([*BEFORE, *AFTER])[len(BEFORE) :]

    def first(rank):
        live = script(engine, model=noisy)
        checkpointer = dts.Checkpointer(tmp_path, live.state() | {"notes": {"best": 0.5, "seen": [1, 2]}})
        assert checkpointer.resume() == dts.Position(0, 0, 0, None)
        live.train(BEFORE)
        assert isinstance(checkpointer.save(3), dts.Report)
        return live.weights(), live.train(AFTER), draws()

    def second(rank):
        live, notes = script(engine, model=noisy, seed=1), {"stale": True}
        position = dts.Checkpointer(tmp_path, live.state() | {"notes": notes}).resume()
        assert (position.step, position.path) == (3, tmp_path / "checkpoint-3")
        assert notes == {"best": 0.5, "seen": [1, 2]} and not warnings
        return live.train(AFTER), draws()

    ranks = ranks_for(engine)
    saving = run(first, ranks)
    assert saving[0][1] == run(never_saved, ranks)[0]
    assert run(second, ranks) == [(losses, drawn) for _, losses, drawn in saving]
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / "checkpoint-3")), saving[0][0])
    assert saved_steps(tmp_path) == [3]
    assert_loads_without_running_code(tmp_path)


def test_keep_leaves_the_newest_and_a_damaged_one_is_skipped(tmp_path):
    model = llama()
    checkpointer = dts.Checkpointer(tmp_path / "run", {"model": model}, keep=2)
    for step in (8, 9, 10):
        checkpointer.save(step)
    assert saved_steps(tmp_path / "run") == [9, 10]

    (tmp_path / "run/checkpoint-10/model.safetensors").write_bytes(b"cut")
    assert checkpointer.resume().step == 9
    (tmp_path / "run/checkpoint-9/model.safetensors").unlink()
    with pytest.raises(dts.DamagedError, match="no complete checkpoint"):
        checkpointer.resume()
    assert saved_steps(tmp_path / "run") == [9, 10]


def test_keep_deletes_nothing_that_is_not_ours(tmp_path):
    llama().save_pretrained(tmp_path / "checkpoint-1")
    (tmp_path / "checkpoint-best").mkdir()
    before = digests(tmp_path / "checkpoint-1", "*")
    checkpointer = dts.Checkpointer(tmp_path, {"model": llama()}, keep=1)
    checkpointer.save(2)
    checkpointer.save(3)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-1", "checkpoint-3", "checkpoint-best"]
    assert digests(tmp_path / "checkpoint-1", "*") == before


def test_a_background_save_holds_the_state_of_its_call(tmp_path):
    def work(rank):
        live = script("fsdp2")
        live.train(BEFORE)
        dts.Checkpointer(tmp_path / "waited", live.state()).save(3)
        with dts.Checkpointer(tmp_path / "background", live.state(), background=True) as checkpointer:
            checkpointer.save(3)
            live.train(AFTER)
        assert (tmp_path / "background/checkpoint-3/tiedsave.json").exists()

    run(work)
    assert digests(tmp_path / "background") == digests(tmp_path / "waited") != {}


def test_wait_raises_the_failure_of_a_background_save(tmp_path):
    def work(rank):
        checkpointer = dts.Checkpointer(tmp_path, script("single").state(), background=True)
        faults.inject(staging.Staging, "commit", "full disk")
        checkpointer.save(1)
        with pytest.raises(dts.TiedSaveError, match="No space left"):
            checkpointer.wait()
        checkpointer.save(2)
        checkpointer.wait()
        return checkpointer.resume().step

    assert run(work, 1) == [2]


@pytest.mark.parametrize("killed_at, expected", [(1, 0), (2, 1)])
def test_a_run_that_is_killed_in_a_save_resumes_from_the_one_before(tmp_path, killed_at, expected):
    def dies(rank):
        checkpointer = dts.Checkpointer(tmp_path, script("single").state(), keep=1)
        for step in (1, 2):
            if step == killed_at:
                faults.inject(staging.Staging, "commit", "kill")
            checkpointer.save(step)

    assert run(dies, 1, may_die=True) == [KILLED]
    assert run(lambda rank: dts.Checkpointer(tmp_path, script("single").state()).resume().step, 1) == [expected]


def test_resume_makes_a_dry_run_so_that_a_folder_that_cannot_be_written_fails_before_training(tmp_path):
    (tmp_path / "file").write_text("in the way")
    with pytest.raises(dts.TiedSaveError, match="file"):
        dts.Checkpointer(tmp_path / "file/run", {"model": llama()}).resume()
    dts.Checkpointer(tmp_path / "run", {"model": llama()}).resume()
    assert not list(tmp_path.glob("run/**/*"))


def test_a_lora_model_resumes_and_opens_with_peft(tmp_path):
    def lora(seed):
        torch.manual_seed(seed)
        return get_peft_model(llama(), LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))

    def work(seed, rank):
        live = script("zero3", model=lora, seed=seed)
        checkpointer = dts.Checkpointer(tmp_path, live.state())
        if checkpointer.resume().step == 0:
            live.train(BEFORE)
            checkpointer.save(3)
        return live.weights(), live.train(AFTER)

    saved, unbroken = run(lambda rank: work(0, rank))[0]
    assert run(lambda rank: work(1, rank))[0][1] == unbroken
    assert_same(weights(PeftModel.from_pretrained(llama(), tmp_path / "checkpoint-3")), saved)


class Summed(torch.optim.SGD):
    """Its state is not element-wise, so no other number of ranks could use it."""

    @torch.no_grad()
    def step(self, closure=None):
        for param in (param for group in self.param_groups for param in group["params"] if param.grad is not None):
            local = param.grad.to_local() if hasattr(param.grad, "to_local") else param.grad
            history = self.state[param].setdefault("history", torch.zeros(5))
            history += local.abs().sum()
            local /= 1 + history[0]
        super().step()


@pytest.mark.parametrize("engine", [sweep("fsdp1"), "fsdp2", "zero2"])
def test_optimizer_state_that_is_not_portable_falls_back_and_resumes_as_it_was_saved(tmp_path, engine):
    def work(seed, rank):
        live = script(engine, seed=seed, optimizer=lambda model: Summed(model.parameters(), lr=0.5))
        checkpointer = dts.Checkpointer(tmp_path, live.state())
        if checkpointer.resume().step == 0:
            live.train(BEFORE)
            checkpointer.save(3)
            assert rank > 0 or "resume only under the same engine" in warnings[0]
        return live.train(AFTER)

    unbroken = run(lambda rank: work(0, rank))
    assert run(lambda rank: work(1, rank)) == unbroken
    assert stock_model(LlamaForCausalLM, tmp_path / "checkpoint-3")
    if engine != "zero2":  # whose files are then DeepSpeed's own
        assert_loads_without_running_code(tmp_path)

    def on_one_rank(rank):
        live = script(engine, optimizer=lambda model: Summed(model.parameters(), lr=0.5))
        with pytest.raises(dts.MismatchError, match="Resume as it was saved"):
            dts.Checkpointer(tmp_path, live.state()).resume()

    run(on_one_rank, 1)


def test_things_are_matched_by_name_and_not_by_their_order(tmp_path):
    policy, critic = llama(0), llama(1)
    dts.Checkpointer(tmp_path, {"policy": policy, "critic": critic}).save(1)
    state = {"critic": llama(2), "policy": llama(3)}
    dts.Checkpointer(tmp_path, state).resume()
    assert_same(weights(state["policy"]), weights(policy))
    assert_same(weights(state["critic"]), weights(critic))
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / "checkpoint-1")), weights(policy))


def test_a_model_that_would_get_anothers_weights_is_refused(tmp_path):
    dts.Checkpointer(tmp_path, {"policy": llama(0), "critic": llama(1)}).save(1)
    model = llama(2)
    with pytest.raises(dts.MismatchError, match="models are policy, critic, and state= has critic"):
        dts.Checkpointer(tmp_path, {"critic": model}).resume()
    dts.load_model(model, tmp_path / "checkpoint-1/model_1")
    assert_same(weights(model), weights(llama(1)))
    dts.Checkpointer(tmp_path, {"policy": model}).resume()
    assert_same(weights(model), weights(llama(0)))


def test_the_optimizer_inside_an_engine_is_refused_without_the_engine(tmp_path):
    def work(rank):
        engine = script("zero2").model
        with pytest.raises(dts.UsageError, match=r"taken over by deepspeed\.initialize\. Put the engine"):
            dts.Checkpointer(tmp_path, {"model": engine.module, "optimizer": engine.basic_optimizer})
        dts.Checkpointer(tmp_path, {"model": engine, "optimizer": engine.basic_optimizer}).save(0)

    run(work)
    assert saved_steps(tmp_path) == [0]


def test_a_refused_resume_changes_nothing(tmp_path):
    dts.Checkpointer(tmp_path, {"model": llama(0)}).save(1)
    model, notes = llama(1), {"best": 1}
    with pytest.raises(dts.MismatchError, match=r"no state for notes\. Nothing was loaded"):
        dts.Checkpointer(tmp_path, {"model": model, "notes": notes}).resume()
    assert_same(weights(model), weights(llama(1)))
    assert notes == {"best": 1}


def test_a_checkpoint_that_was_moved_resumes_by_its_path(tmp_path):
    dts.Checkpointer(tmp_path / "a", {"model": llama(0)}).save(12)
    shutil.move(tmp_path / "a/checkpoint-12", tmp_path / "best")
    checkpointer = dts.Checkpointer(tmp_path / "b", {"model": llama(1)})
    assert checkpointer.resume(tmp_path / "best") == dts.Position(12, path=tmp_path / "best")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        checkpointer.resume(tmp_path / "typo")


def test_checkpoints_under_other_names_are_pointed_out(tmp_path, caplog):
    checkpointer = dts.Checkpointer(tmp_path, {"model": llama()})
    checkpointer.save(5)
    (tmp_path / "checkpoint-5").rename(tmp_path / "best")
    assert checkpointer.resume().step == 0
    assert "starts from step 0" in caplog.text and "best" in caplog.text
    with pytest.raises(FileNotFoundError, match="Give one of its checkpoints: best"):
        checkpointer.resume(tmp_path)


def test_a_generator_goes_on_where_it_was(tmp_path):
    generator = torch.Generator().manual_seed(3)
    checkpointer = dts.Checkpointer(tmp_path, {"model": llama(), "shuffle": generator})
    checkpointer.save(1)
    expected = torch.randperm(50, generator=generator)
    checkpointer.resume()
    assert torch.equal(torch.randperm(50, generator=generator), expected)


def test_ranks_that_disagree_on_the_step_are_refused(tmp_path):
    def work(rank):
        with pytest.raises(dts.TiedSaveError, match="disagree about the step"):
            dts.Checkpointer(tmp_path, script("ddp").state(), timeout=20).save(1 + rank)

    run(work)
    assert not list(tmp_path.rglob("tiedsave.json"))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda path, model: dts.Checkpointer(path, model), "Give a dict by name"),
        (lambda path, model: dts.Checkpointer(path, {"notes": {}}), "needs weights"),
        (lambda path, model: dts.Checkpointer(path, {"model": model, "epoch": 3}), "'epoch' is a int.*into a dict"),
        (lambda path, model: dts.Checkpointer(path, {"model": model, "../x": {}}), "cannot be a name"),
        (lambda path, model: dts.Checkpointer(path, {"model": model}, keep=0), "keep=0"),
        (lambda path, model: dts.Checkpointer(path, {"model": model}).save(-1), "step=-1"),
        (lambda path, model: dts.Checkpointer(path, {"model": model}).save("last"), "step='last'"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(tmp_path, call, message):
    with pytest.raises(dts.UsageError, match=message):
        call(tmp_path, llama())
    assert not list(tmp_path.iterdir())


def test_a_copy_of_a_checkpointer_saves_its_own_copy_of_the_state(tmp_path):
    model = torch.nn.Linear(2, 2)
    with dts.Checkpointer(tmp_path, {"model": model}) as checkpointer:
        copied_model, copied = pickle.loads(pickle.dumps((model, checkpointer)))
    torch.nn.init.ones_(copied_model.weight)
    copied.save(1)
    assert dts.load_file(tmp_path / "checkpoint-1" / "model.safetensors")["weight"].tolist() == [[1, 1], [1, 1]]
