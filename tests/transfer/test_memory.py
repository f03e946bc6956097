"""A save and a load need a few buffers of CPU memory, however large the model is."""

import ctypes
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard

import dist_tiedsave as dts
from tests.support.marks import sweep
from tests.support.ranks import run

BOUND = 80 << 20
WIDTH, LAYERS = 5632, 4  # each matrix is over the bound by itself, and the model is six times it


def status(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def growth(work):
    """How far this process's resident memory rose while it did `work`."""
    ctypes.CDLL(None).malloc_trim(0)  # or `work` could hide in pages that were freed but are still resident
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


def large(sharded):
    """It has load code that must not make a load hold it whole: torch's, FSDP's, and a post-hook on the root."""
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)), nn.BatchNorm1d(WIDTH))
    model.register_load_state_dict_post_hook(lambda module, keys: None)
    if sharded:
        fully_shard(model)
    model.to_empty(device="cpu")
    for value in model.state_dict().values():
        value.fill_(1)
    return model


@pytest.mark.parametrize("ranks", [sweep(1), 2])
def test_cpu_memory_is_bounded(tmp_path, ranks):
    def work(rank):
        if ranks > 1:
            dist.init_process_group("gloo")
        model = large(sharded=ranks > 1)
        saving = growth(lambda: dts.save_model(model, tmp_path, dtype=torch.bfloat16))
        model[0].weight.data.zero_()
        loading = growth(lambda: dts.load_model(model, tmp_path))
        assert model[0].weight.min() == 1

        def stock():
            state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
            return {name: value.bfloat16() for name, value in state.items()}

        return saving, loading, growth(stock)

    for saving, loading, stock in run(work, ranks):
        assert saving < BOUND and loading < BOUND
        assert stock > 2 * BOUND  # the control: the measure does see a copy of the model
