import os

import pytest

# `environment` sets variables that must precede any import of torch.
from tests.support import environment, heap, ranks
from tests.support.marks import starts_processes


def pytest_configure():
    ranks.preload("tests.support.warm_up")
    if hasattr(os, "SCHED_BATCH") and not environment.ON_GPU:
        # Ranks inherit this. With more threads than cores, gloo's would preempt the one that holds its lock, and spin.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with heap.hiding_new_objects():
        return (yield)


def pytest_itemcollected(item):
    if starts_processes(item):
        item.add_marker("processes")


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(autouse=True)
def forget_warnings():
    from dist_tiedsave.core.log import warn_once

    warn_once.cache_clear()
