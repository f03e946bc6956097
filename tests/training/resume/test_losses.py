"""A checkpoint that lacks what the run needs is refused, and the option that the error names goes on."""

import copy
import shutil

import pytest
import torch
from torch import nn

import dist_tiedsave as dts
from tests.support import trainers
from tests.support.loops import network, shuffled, with_checkpointer
from tests.support.models import assert_same, llama, weights
from tests.support.nodes import on_node
from tests.support.ranks import run
from tests.support.scripts import script
from tests.support.training import job, linear_decay

FRESH_OPTIMIZER = r'Nothing was loaded.*fresh=\["optimizer"\]'


def copy_without_subfolders(source, target):
    """As `cp source/* target/` does."""
    shutil.copytree(source, target, ignore=lambda _, names: [name for name in names if (source / name).is_dir()])
    return target


def test_a_copy_without_subfolders_is_refused_and_with_a_fresh_optimizer_keeps_its_schedule(tmp_path):
    def start(seed, **register):
        return job("single", seed=seed, scheduler=linear_decay(10), register=register)

    def work(rank):
        first = start(0)
        first.train(range(3))
        first.accelerator.save_state(tmp_path / "whole")
        copied, second = copy_without_subfolders(tmp_path / "whole", tmp_path / "copy"), start(1)
        with pytest.raises(dts.MismatchError, match=f"optimizer state deleted.*{FRESH_OPTIMIZER}"):
            second.accelerator.load_state(copied)
        assert_same(second.weights(), weights(llama(1)))

        first.optimizer.state.clear()
        third = start(1, fresh=["optimizer"])
        third.accelerator.load_state(copied)
        assert third.train(range(3, 6)) == first.train(range(3, 6))

    run(work, 1)


def test_trainer_goes_on_from_such_a_copy_only_with_a_fresh_optimizer(tmp_path):
    def train(path, **register):
        trainer = trainers.make("single", tmp_path / "rest", llama(1), register=register)
        trainer.train(str(path))
        return weights(trainer.model)

    def work(rank):
        trainers.make("single", tmp_path, llama()).train()
        copied = copy_without_subfolders(tmp_path / "checkpoint-3", tmp_path / "copy")
        with pytest.raises(dts.MismatchError, match=FRESH_OPTIMIZER):
            train(copied)
        assert_same(train(copied, fresh=["optimizer"]), train(tmp_path / "checkpoint-3", fresh=["optimizer"]))

    run(work, 1)


def test_a_checkpointer_with_a_loader_goes_on_from_such_a_copy_with_what_the_errors_name(tmp_path):
    first = with_checkpointer(tmp_path, shuffled(12, 2)).run(1, stop=2)
    copied = copy_without_subfolders(tmp_path / "checkpoint-2", tmp_path / "copy")
    with pytest.raises(dts.MismatchError, match=FRESH_OPTIMIZER):
        with_checkpointer(tmp_path, shuffled(12, 2), seed=1).handle.resume(copied)
    rest = with_checkpointer(tmp_path, shuffled(12, 2), seed=1, fresh=["optimizer", "data"])
    assert rest.handle.resume(copied).step == 2
    assert_same(rest.weights(), first.weights())


def test_a_script_with_no_optimizer_takes_the_weights_of_such_a_copy(tmp_path):
    live = script("single")
    dts.Checkpointer(tmp_path, live.state()).save(1)
    model = llama(1)
    copied = copy_without_subfolders(tmp_path / "checkpoint-1", tmp_path / "copy")
    dts.Checkpointer(tmp_path, {"model": model}).resume(copied)
    assert_same(weights(model), live.weights())


def test_an_engine_names_its_own_flags(tmp_path):
    def work(rank):
        live = script("zero1")
        dts.register(live.model)
        live.train(range(2))
        live.model.save_checkpoint(tmp_path, "tag")
        saved = live.weights()
        live.train([2])
        shutil.rmtree(tmp_path / "tag/optimizer")
        with pytest.raises(dts.MismatchError, match=r"Nothing was loaded.*load_optimizer_states=False"):
            live.model.load_checkpoint(tmp_path)
        live.model.load_checkpoint(tmp_path, load_optimizer_states=False)
        assert_same(live.weights(), saved)
        assert live.scheduler.last_epoch == 2
        live.model.load_checkpoint(tmp_path, load_module_only=True)

    run(work, 1)


@pytest.mark.parametrize(("lost", "fresh"), [("save_only_model", "optimizer"), ("scheduler.pt", "scheduler")])
def test_trainer_does_not_start_a_part_anew_unless_it_is_fresh(tmp_path, lost, fresh):
    def work(rank):
        path = tmp_path / "checkpoint-3"
        trainers.make("single", tmp_path, llama(), save_only_model=lost == "save_only_model", max_steps=3).train()
        (path / lost).unlink(missing_ok=True)
        model = llama(1)
        with pytest.raises(dts.MismatchError, match=rf'Nothing was loaded.*fresh=\["{fresh}"\]'):
            trainers.make("single", tmp_path, model).train(str(path))
        assert_same(weights(model), weights(llama(1)))
        trainer = trainers.make("single", tmp_path, model, register={"fresh": [fresh]})
        assert trainer.train(str(path)).global_step == 6
        assert trainer.lr_scheduler.last_epoch == 3
        return {int(state["step"]) for state in trainer.optimizer.state.values()}

    assert run(work, 1) == [{3 if fresh == "optimizer" else 6}]


def test_models_under_other_names_are_not_matched_by_their_order(tmp_path, caplog):
    saved = {"actor": network(), "critic": network()}
    dts.Checkpointer(tmp_path, saved).save(1)
    live = {"value": network(), "policy": network()}
    built = copy.deepcopy(live["value"].state_dict())
    with pytest.raises(dts.MismatchError, match=r"names value, policy.*which are actor, critic, or give strict=False"):
        dts.Checkpointer(tmp_path, live).resume()
    assert_same(live["value"].state_dict(), built)
    dts.Checkpointer(tmp_path, {"actor": live["policy"], "value": live["value"]}, fresh=["value"]).resume()
    assert_same(live["value"].state_dict(), built)
    dts.Checkpointer(tmp_path, live, strict=False).resume()
    assert_same(live["policy"].state_dict(), saved["critic"].state_dict())
    assert "policy gets that of critic" in caplog.text


@pytest.mark.parametrize(
    ("added", "message"),
    [("ema", "no state for ema.*Name ema in fresh="), ("scheduler", r'0 schedulers.*fresh=\["scheduler"\]')],
)
def test_what_another_front_end_did_not_save_is_refused_too(tmp_path, added, message):
    def work(rank):
        first = job("single")
        first.train([0])
        first.accelerator.save_state(tmp_path / "saved")
        state = script("single", seed=1).state() | {"ema": {"decay": 0.9}}
        state = {name: state[name] for name in ("model", "optimizer", added)}
        with pytest.raises(dts.MismatchError, match=message):
            dts.Checkpointer(tmp_path, state).resume(tmp_path / "saved")
        assert dts.Checkpointer(tmp_path, state, fresh=[added]).resume(tmp_path / "saved").step == 1

    run(work, 1)


def test_steps_that_nothing_has_counted_are_not_taken_for_none(tmp_path):
    def sgd(model):
        return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def work(rank):
        first = job("single", optimizer=sgd, register=None)
        first.train(range(2))
        first.accelerator.save_state(tmp_path / "stock")
        live = script("single", seed=1, optimizer=sgd)
        state = {"model": live.model, "optimizer": live.optimizer}
        with pytest.raises(dts.MismatchError, match=r'how many steps were done.*fresh=\["data"\]'):
            dts.Checkpointer(tmp_path, state).resume(tmp_path / "stock")
        dts.Checkpointer(tmp_path, state, fresh=["data"]).resume(tmp_path / "stock")
        assert_same(live.weights(), first.weights())

    run(work, 1)


def test_unequal_step_counts_do_not_go_into_one_flat_buffer(tmp_path):
    def work(rank):
        first = script("single")
        late = first.model.model.norm.weight.requires_grad_(False)
        first.train([0])
        late.requires_grad_()
        first.train([1])
        dts.Checkpointer(tmp_path, first.state()).save(2)
        state = script("zero1", seed=1).state()
        with pytest.raises(dts.MismatchError, match=r"one step count.*Nothing was loaded.*strict=False"):
            dts.Checkpointer(tmp_path, state).resume()
        assert dts.Checkpointer(tmp_path, state, strict=False).resume().step == 2

    run(work, 1)


def test_a_ranks_state_that_could_not_reach_the_folder_is_not_replaced_by_rank_0s(tmp_path):
    def work(rank):
        on_node(2 * rank, tmp_path)  # one rank to a node
        accelerator, queue = job("ddp").accelerator, nn.Linear(600, 600)
        accelerator.register_for_checkpointing(queue)
        accelerator.register_save_state_pre_hook(lambda *_: None)  # with a hook, rank 0 saves alone
        accelerator.save_state("ckpt")
        with pytest.raises(dts.MismatchError, match=r"lacks some ranks' own state of Linear.*strict=False"):
            accelerator.load_state("ckpt")
        dts.register(accelerator, strict=False)
        accelerator.load_state("ckpt")

    run(work, 2, per_node=1)
