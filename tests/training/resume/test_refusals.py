"""A load that does not fit is refused before anything changes, or says what it had loaded."""

import itertools
import json
import random
import shutil

import pytest
import torch
from accelerate.utils import ProjectConfiguration
from torch.optim.lr_scheduler import ConstantLR, LambdaLR, OneCycleLR, ReduceLROnPlateau, SequentialLR

import dist_tiedsave as dts
from tests.support.models import assert_same, llama, weights
from tests.support.ranks import run, warnings
from tests.support.training import job, linear_decay, two_groups


def in_stages(count):
    return lambda o: SequentialLR(o, [ConstantLR(o) for _ in range(count)], list(range(1, count)))


@pytest.mark.parametrize(
    ("saved", "live", "message"),
    [
        (linear_decay(40), ReduceLROnPlateau, "needs a metric"),
        (linear_decay(40), lambda o: OneCycleLR(o, 0.01, total_steps=2), "was at step 3, and this has only 2"),
        (linear_decay(40), ConstantLR, "the learning rate would go from"),
        (in_stages(3), in_stages(2), "had 3 schedulers inside, and this has 2"),
    ],
)
def test_a_scheduler_that_cannot_go_on_is_refused_before_anything_changes(tmp_path, saved, live, message):
    def work(rank):
        first = job("single", scheduler=saved)
        first.train(range(3))
        first.accelerator.save_state(tmp_path)
        second = job_beside(first, seed=1, scheduler=live)
        with pytest.raises(dts.MismatchError, match=f"{message}.*Nothing was loaded"):
            second.accelerator.load_state(tmp_path)
        assert_same(second.weights(), weights(llama(1)))
        assert not second.optimizer.state

    run(work, 1)


def job_beside(first, **options):
    """Another job in the same process."""
    import os

    os.environ.update(dict.fromkeys(["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"], ""))
    return job("single", **options)


def test_a_scheduler_follows_its_groups_where_their_number_has_changed(tmp_path):
    def with_an_empty_group(model):
        groups = two_groups(model).param_groups
        return torch.optim.AdamW([{"params": [], "lr": 0.5}, *groups])

    def work(rank):
        first = job("single", optimizer=with_an_empty_group, scheduler=linear_decay(10))
        first.train(range(3))
        first.accelerator.save_state(tmp_path)
        second = job_beside(first, seed=1, optimizer=two_groups, scheduler=linear_decay(10))
        second.accelerator.load_state(tmp_path)
        assert second.train(range(3, 7)) == first.train(range(3, 7))

    run(work, 1)


def test_a_schedule_of_another_length_does_not_jump_silently(tmp_path):
    def work(rank):
        first = job("single", scheduler=linear_decay(10))
        first.train(range(3))
        first.accelerator.save_state(tmp_path)
        job_beside(first, scheduler=linear_decay(100)).accelerator.load_state(tmp_path)
        return list(warnings)

    (said,) = run(work, 1)[0]
    assert "its factor here goes from [0.7] to [0.97]. The run follows the script's schedule." in said


@pytest.mark.parametrize("kind", ["iterator", "random"])
def test_saving_does_not_advance_a_schedule_that_keeps_state(tmp_path, kind):
    def scheduler(optimizer):
        random.seed(0)
        counter = itertools.count(1)
        return LambdaLR(optimizer, (lambda _: 1 / next(counter)) if kind == "iterator" else lambda _: random.random())

    def work(rank, register):
        live = job("single", scheduler=scheduler, register=register)
        live.accelerator.save_state(tmp_path / str(register))
        return live.rates(range(3))

    assert run(lambda rank: work(rank, {}), 1) == run(lambda rank: work(rank, None), 1)


class Brittle:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        raise KeyError("decay")


def test_a_custom_object_that_raises_is_named_with_what_was_loaded(tmp_path):
    def work(rank):
        accelerator = job("single").accelerator
        accelerator.register_for_checkpointing(Brittle())
        accelerator.save_state(tmp_path)
        with pytest.raises(dts.TiedSaveError, match=r"Brittle.*'decay'.*the weights, the optimizer state.*been loaded"):
            accelerator.load_state(tmp_path)

    run(work, 1)


def test_a_folder_that_is_overwritten_while_stock_reads_its_small_files_is_an_error(tmp_path):
    class OtherJob(Brittle):
        def load_state_dict(self, state):
            dts.save_model(llama(5), tmp_path)

    def work(rank):
        accelerator = job("single").accelerator
        accelerator.register_for_checkpointing(OtherJob())
        accelerator.save_state(tmp_path)
        with pytest.raises(dts.DamagedError, match="was overwritten while it was being loaded"):
            accelerator.load_state(tmp_path)

    run(work, 1)


def test_wrong_values_in_the_manifests_state_are_refused_before_anything_changes(tmp_path):
    changes = [{"ranks": 0}, {"step": "3"}, {"models": [7]}, {"models": ["elsewhere"]}, {"optimizers": 2}]
    changes += [{"native": 1}, {"stamp": []}, {"schedulers": [{}]}, {"schedulers": [None]}]

    def work(rank):
        live = job("single", scheduler=linear_decay(10))
        live.accelerator.save_state(tmp_path)
        intact = json.loads((tmp_path / "tiedsave.json").read_text())
        live.train([0])
        before = live.weights()
        for change in [*changes, {"schedulers": [intact["state"]["schedulers"][0] | {"pace": 0}]}]:
            (tmp_path / "tiedsave.json").write_text(json.dumps(intact | {"state": intact["state"] | change}))
            with pytest.raises(dts.DamagedError, match="malformed state"):
                live.accelerator.load_state(tmp_path)
            assert_same(live.weights(), before)

    run(work, 1)


@pytest.mark.parametrize("register", [None, {}])
def test_errors_have_the_classes_that_stock_raises(tmp_path, register):
    def work(rank):
        project = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True)
        accelerator = job("single", register=register, project_config=project).accelerator
        with pytest.raises(ValueError, match="does not exist"):
            accelerator.load_state(str(tmp_path / "nowhere"))
        with pytest.raises(FileNotFoundError):
            accelerator.load_state()
        (tmp_path / "checkpoints").mkdir()
        with pytest.raises(IndexError):
            accelerator.load_state()
        accelerator.save_state()
        accelerator._models[0].model.norm.weight.data = torch.ones(3)
        with pytest.raises(RuntimeError, match=r"model\.norm\.weight"):
            accelerator.load_state()

    run(work, 1)


def test_load_state_without_the_optimizer_folder_takes_the_weights_only_if_asked_to(tmp_path):
    def work(rank):
        live = job("zero2")
        live.accelerator.save_state(tmp_path)
        live.train([0])
        if rank == 0:
            shutil.rmtree(tmp_path / "optimizer")
        with pytest.raises(dts.MismatchError, match=r'optimizer state deleted.*fresh=\["optimizer"\]'):
            live.accelerator.load_state(tmp_path)
        dts.register(live.accelerator, strict=False)
        live.accelerator.load_state(tmp_path)
        return live.weights(), list(warnings)

    loaded, said = run(work)[0]
    assert_same(loaded, weights(llama()))
    assert len(said) == 1 and "optimizer state deleted" in said[0]


def test_a_stock_save_over_our_folder_is_what_then_loads(tmp_path):
    def work(rank):
        live = job("ddp")
        live.accelerator.save_state(tmp_path)
        live.train(range(2))
        live.accelerator.save_state(tmp_path, safe_serialization=False)
        unbroken = live.train(range(2, 4))
        live.accelerator.load_state(tmp_path)
        assert live.train(range(2, 4)) == unbroken

    run(work)
