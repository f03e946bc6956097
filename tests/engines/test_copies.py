"""A save questions copies of the modules, and nothing done to those reaches the live model."""

import gc

import pytest
import torch
from torch import nn

import dist_tiedsave as dts
from tests.support import models, peft_methods, training
from tests.support.models import assert_same, stock_read, weights
from tests.support.ranks import run

pytestmark = pytest.mark.filterwarnings("ignore")


def test_osf_trains_the_same_after_a_save(tmp_path):
    def trained(saves):
        model = peft_methods.build("osf")
        optimizer = torch.optim.SGD([param for param in model.parameters() if param.requires_grad], lr=0.1)
        if saves:
            dts.save_model(model, tmp_path)
            gc.collect()
        model(**training.batch(0)).loss.backward()
        optimizer.step()
        return weights(model)

    assert_same(trained(saves=True), trained(saves=False))


def test_a_finalizer_runs_once_and_for_the_live_module(tmp_path):
    finalized = []

    class Closing(nn.Linear):
        def __del__(self):
            finalized.append(id(self))

    model = Closing(3, 3)
    address = id(model)
    dts.save_model(model, tmp_path)
    gc.collect()
    assert finalized == []
    del model
    gc.collect()
    assert finalized == [address]


def test_a_state_dict_that_edits_containers_leaves_the_live_ones_alone(tmp_path):
    class Draining(nn.Linear):
        def state_dict(self, *args, **kwargs):
            self.pending["steps"].clear()
            self._backward_hooks.clear()
            return super().state_dict(*args, **kwargs)

    model = Draining(3, 3)
    model.pending = {"steps": [1, 2]}
    model.register_full_backward_hook(lambda *_: None)
    dts.save_model(model, tmp_path)
    assert model.pending == {"steps": [1, 2]} and len(model._backward_hooks) == 1


def with_averaged_head(model, calls):
    """The state dict gets an averaged weight, and the module gets its own back."""
    head = model.get_output_embeddings()
    average = [nn.Parameter(torch.ones_like(head.weight))]

    def swap(module, *_):
        calls.append(module)
        module.weight, average[0] = average[0], module.weight

    head.register_state_dict_pre_hook(swap)
    head.register_state_dict_post_hook(swap)
    return model


def test_hooks_that_undo_each_other_run_once_each_as_in_stock(tmp_path):
    calls = []
    model = with_averaged_head(models.neox(), calls)
    head = model.get_output_embeddings()
    own = head.weight
    dts.save_model(model, tmp_path / "ours")
    assert head.weight is own and calls == [head] * 2
    model.save_pretrained(tmp_path / "stock")
    assert_same(stock_read(tmp_path / "ours"), stock_read(tmp_path / "stock"))


def test_prepare_runs_no_state_dict_hook():
    def work(rank):
        calls = []
        training.job("single", model=lambda seed: with_averaged_head(models.llama(), calls))
        return len(calls)

    assert run(work, 1) == [0]


def test_saving_changes_nothing(tmp_path):
    def work(rank):
        live = training.job("single", model=lambda seed: models.llama(attention_dropout=0.5))
        live.train(range(1))
        model, given = live.model, weights(live.model)

        def observed():
            moments = [value.tolist() for state in live.optimizer.state.values() for value in state.values()]
            attributes = [repr(vars(module)) for module in model.modules()]  # hooks, configs and train mode
            return models.digest(weights(model)), moments, torch.get_rng_state().tolist(), attributes, list(given)

        before = observed()
        live.accelerator.save_state(tmp_path / "state")
        dts.save_model(model, tmp_path / "cast", dtype=torch.bfloat16)
        model.save_pretrained(tmp_path / "given", state_dict=given)
        assert observed() == before

    run(work, 1)
