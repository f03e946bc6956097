"""Sizes name the weights in FSDP1's flat parameters only where one reading fits."""

import torch

from dist_tiedsave.core.tensors import whole
from dist_tiedsave.foreign.flat_parameters import names_in_each


def named(sizes, **numels):
    weights = {name.replace("_", "."): whole(name, torch.randn(numel, 1)) for name, numel in numels.items()}
    return names_in_each([lambda numel, size=size: numel == size for size in sizes], weights)


def test_the_root_has_what_the_layers_leave():
    found = named([12, 5, 5], embed=11, l_0_a=2, l_0_b=3, l_1_a=2, l_1_b=3, norm=1)
    assert found == [["embed", "norm"], ["l.0.a", "l.0.b"], ["l.1.a", "l.1.b"]]


def test_an_embedding_of_a_layers_size_proves_nothing():
    assert named([6, 5, 5], embed=5, l_0_a=2, l_0_b=3, l_1_a=2, l_1_b=3, norm=1) is None


def test_one_trained_layer_among_frozen_ones_of_its_size_proves_nothing():
    assert named([5], l_0_a=2, l_0_b=3, l_1_a=2, l_1_b=3) is None
