"""What we rely on in an Accelerator's private attributes."""

import pytest
import torch
from accelerate import DataLoaderConfiguration
from torch.utils.data import DataLoader

import dist_tiedsave as dts
from dist_tiedsave.compat import accelerate as compat
from dist_tiedsave.core.patches import patched
from tests.support import engines
from tests.support.ranks import run
from tests.support.training import job, linear_decay


def test_what_an_accelerator_holds_and_what_stock_saves_when_that_is_hidden(tmp_path):
    def work(rank):
        live, seen = job("single", register=None, scheduler=linear_decay(9)), []
        accelerator, custom = live.accelerator, torch.nn.Linear(1, 1)
        loader = accelerator.prepare(DataLoader(range(4)))
        accelerator.register_for_checkpointing(custom)
        accelerator.register_save_state_pre_hook(lambda *_: seen.append("save"))
        accelerator.register_load_state_pre_hook(print)
        expected = {"models": live.model, "optimizers": live.optimizer, "schedulers": live.scheduler}
        for kind, item in (expected | {"loaders": loader, "custom_objects": custom}).items():
            assert compat.held(accelerator, kind) == [item]
        assert list(compat.held(accelerator, "load_hooks").values()) == [print]

        hidden = {kind: [] for kind in (*expected, "custom_objects")}
        with patched(accelerator, **compat.as_attributes(save_hooks={}, **hidden)):
            accelerator.save_state(tmp_path)
        return seen

    assert run(work, 1) == [[]]
    assert [path.name for path in tmp_path.iterdir()] == ["random_states_0.pkl"]


@pytest.mark.parametrize("split_batches", [False, True])
def test_which_schedulers_step_once_per_process(split_batches):
    def work(rank):
        config = DataLoaderConfiguration(split_batches=split_batches)
        live = job("ddp", register=None, scheduler=linear_decay(9), dataloader_config=config)
        live.train([0])
        return live.scheduler.scheduler.last_epoch, compat.steps_once_per_process(live.scheduler)

    assert run(work)[0] == ((1, False) if split_batches else (2, True))


def test_a_renamed_attribute_is_refused_at_register_with_the_version():
    def work(rank):
        import accelerate

        accelerator = engines.start("single")
        del accelerator._custom_objects
        with pytest.raises(dts.UnsupportedError, match=rf"accelerate {accelerate.__version__}.*_custom_objects"):
            dts.register(accelerator)

    run(work, 1)
