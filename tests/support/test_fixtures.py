"""The fixtures are what the other tests take them for."""

import sys

import deepspeed
import pytest
import torch

from tests.support import engines, models, peft_methods
from tests.support.models import assert_same, weights
from tests.support.ranks import run

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", ["llama", "bert", "t5", "mixtral", "neox", "llava", "gemma3"])
def test_a_fixture_is_pretrained_in_train_mode_and_has_its_seeds_values(name):
    model = getattr(models, name)(3)
    assert models.stock_read(model.name_or_path) and all(module.training for module in model.modules())
    assert_same(weights(model), weights(models.randomized(type(model)(model.config), 3)))


def test_a_rank_gets_a_whole_fixture_unless_it_is_inside_zero_init():
    def work(rank):
        engines.start("zero3", zero_init=True)
        whole = weights(models.llama(70 + rank))
        with deepspeed.zero.Init(config_dict_or_path=engines.zero_config(3)):
            partitioned = models.llama(72)
        assert partitioned.model.norm.weight.numel() == 0
        return whole, engines.gathered(partitioned)

    for rank, (whole, gathered) in enumerate(run(work)):
        assert_same(whole, weights(models.randomized(models.llama(), 70 + rank)))
        assert_same(gathered, weights(models.randomized(models.llama(), 72)))


@pytest.mark.parametrize("method", peft_methods.METHODS)
def test_every_peft_method_builds_and_its_seed_shows_in_the_logits(method):
    first, again, other = (peft_methods.logits(method, peft_methods.build(method, seed)) for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_the_fork_server_has_warmed_up():
    """It would hide an ImportError there, and the suite would only be slower."""
    assert run(lambda rank: "tests.support.warm_up" in sys.modules, 1) == [True]
