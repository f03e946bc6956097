"""Where CUDA refuses to pin CPU memory. A stand-in plays its runtime here, and test_cuda.py uses the real one."""

import contextlib

import pytest
import torch

from dist_tiedsave.transfer import cpu_memory


class Runtime:
    """Like CUDA's, it keeps the error of a failed call until the next kernel launch reports and clears it."""

    def __init__(self):
        self.refuses, self.attempts, self.pinned, self.last_error = False, 0, set(), None

    def cudaHostRegister(self, address, nbytes, flags):
        self.attempts += 1
        if self.refuses:
            self.last_error = 2
            return 2
        self.pinned.add(address)
        return 0

    def cudaHostUnregister(self, address):
        self.pinned.remove(address)
        return 0

    def cudaGetErrorString(self, status):
        return "out of memory"

    def launch(self, *_, **__):
        error, self.last_error = self.last_error, None
        if error:
            raise RuntimeError("CUDA error: out of memory")


@pytest.fixture
def runtime(monkeypatch):
    runtime, empty = Runtime(), torch.empty

    def allocate(*args, pin_memory=False, **kwargs):
        tensor = empty(*args, **kwargs)
        if pin_memory and runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0):
            raise RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported")
        return tensor

    monkeypatch.setattr(cpu_memory, "_refused", set())
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch, "ones", runtime.launch)
    monkeypatch.setattr(torch, "empty", allocate)
    return runtime


def test_a_snapshots_memory_is_pinned_once_and_unpinned_when_it_is_released(runtime, caplog):
    memory = cpu_memory.CpuMemory()
    addresses = {memory.reserve(4096, 0).data_ptr() for _ in range(3)}
    assert runtime.pinned == addresses and runtime.attempts == 1
    memory.release()
    assert not runtime.pinned and not caplog.messages


@pytest.mark.parametrize("kinds", [["snapshot"], ["chunk"], ["snapshot", "chunk"]])
def test_a_refusal_gives_pageable_memory_and_one_warning_and_spares_the_next_kernel(runtime, caplog, kinds):
    runtime.refuses, memory = True, cpu_memory.CpuMemory()
    for nbytes in (4096, 4096, 8192):
        for kind in kinds:
            pages = memory.reserve(nbytes, 0) if kind == "snapshot" else cpu_memory.Buffer(0).take(nbytes)
            assert pages.fill_(1).sum() == nbytes and runtime.last_error is None
    memory.release()
    assert runtime.attempts == len(kinds)
    [warning] = caplog.messages
    assert "out of memory). Pageable memory is used" in warning


def test_chunks_are_still_pinned_after_a_snapshot_was_too_large(runtime):
    runtime.refuses = True
    cpu_memory.CpuMemory().reserve(4096, 0)
    runtime.refuses = False
    assert cpu_memory.Buffer(0).take(8).data_ptr() in runtime.pinned
