"""Every front end restores in one order: the tensors, then the objects, and the generators last."""

import random

import pytest
import torch
from accelerate import Accelerator

import dist_tiedsave as dts
from tests.support.ranks import run
from tests.support.scripts import script


class Reshuffling:
    """Draws when it is loaded, as an object does that builds a module or a permutation anew."""

    def __init__(self, model):
        self.model, self.weight_at_load = model, None

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        self.weight_at_load = self.model.lm_head.weight.detach().clone()
        torch.randperm(10)
        random.random()


def through_checkpointer(folder, live, extra):
    checkpointer = dts.Checkpointer(folder, {**live.state(), "extra": extra})
    return lambda: checkpointer.save(1), checkpointer.resume


def through_accelerate(folder, live, extra):
    accelerator = Accelerator(cpu=True)
    handle = dts.register(accelerator, folder=folder)
    accelerator.prepare(live.model, live.optimizer)
    accelerator.register_for_checkpointing(extra)
    return accelerator.save_state, handle.resume


def save_and_resume(through, folder):
    first = script("single")
    save, _ = through(folder, first, Reshuffling(first.model))
    first.train([0])
    save()
    unbroken = torch.rand(3), random.random()

    second = script("single", seed=1)
    extra = Reshuffling(second.model)
    _, resume = through(folder, second, extra)
    resume()
    assert torch.equal(extra.weight_at_load, first.model.lm_head.weight)
    assert torch.equal(torch.rand(3), unbroken[0])
    assert random.random() == unbroken[1]


@pytest.mark.parametrize("through", [through_checkpointer, through_accelerate])
def test_an_object_finds_the_weights_loaded_and_what_it_draws_does_not_move_the_generators(through, tmp_path):
    run(lambda rank: save_and_resume(through, tmp_path), ranks=1)
