"""CUDA within one process: pinned memory and side streams. `make test-gpu` runs these."""

import pytest
import torch

import dist_tiedsave as dts
from dist_tiedsave.core.stored import CHUNK
from dist_tiedsave.transfer import cpu_memory
from tests.support.models import assert_same, digests, llama, weights

pytestmark = pytest.mark.gpu


def large(seed=0):
    return llama(seed, vocab_size=CHUNK // 2 + 1)


def test_views_on_the_device(tmp_path):
    base = torch.randn(6, 6, device="cuda")
    tensors = {"base": base, "rows": base[1:3], "columns": base[:, 2:4], "odd": base.view(-1)[1::2], "turned": base.T}
    dts.save_file(tensors, tmp_path / "x.safetensors")
    loaded = dts.load_file(tmp_path / "x.safetensors", "cuda")
    assert all(value.is_cuda for value in loaded.values())
    assert_same(loaded, tensors)


def device_growth(work):
    """The most device memory that `work` held at any time, beyond what was held before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def test_a_save_sees_queued_kernels_and_needs_little_device_memory(tmp_path):
    model, target, bound = large().cuda(), large(1).cuda(), 4 * CHUNK
    # The control: even one copy of the weights in the dtype that is written is far over the bound.
    assert device_growth(lambda: [param.detach().bfloat16() for param in model.parameters()]) > 4 * bound
    torch.cuda._sleep(10**9)
    model.lm_head.weight.data.mul_(2)
    assert device_growth(lambda: dts.save_model(model, tmp_path / "device", dtype=torch.bfloat16)) < bound
    assert device_growth(lambda: dts.load_model(target, tmp_path / "device")) < bound
    assert_same(weights(target), weights(model))
    dts.save_model(model.cpu(), tmp_path / "cpu", dtype=torch.bfloat16)
    assert digests(tmp_path / "device") == digests(tmp_path / "cpu")


def test_repeated_saves_reserve_no_more_device_memory_than_the_first(tmp_path):
    model, reserved = torch.nn.Linear(4096, 4096, device="cuda"), []
    torch.cuda.empty_cache()
    for _ in range(4):
        dts.save_model(model, tmp_path, dtype=torch.bfloat16)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[0]


def test_a_snapshots_memory_is_pinned_until_it_is_released():
    memory = cpu_memory.CpuMemory()
    pages = memory.reserve(CHUNK, 0)
    assert pages.is_pinned() and cpu_memory.Buffer(0).take(8).is_pinned()
    memory.release()
    assert not pages.is_pinned()


def test_a_refusal_to_pin_spares_the_next_kernel(monkeypatch, caplog):
    monkeypatch.setattr(cpu_memory, "_refused", set())
    values, memory, cudart = torch.rand(CHUNK // 4, device="cuda"), cpu_memory.CpuMemory(), torch.cuda.cudart()
    pages = memory.reserve(CHUNK, None)
    # CUDA refuses to pin the same pages twice, which gives a real failure with no shortage of memory.
    assert int(cudart.cudaHostRegister(pages.data_ptr(), CHUNK, 0)) == 0
    try:
        # The control: left alone, that failure is blamed on the next kernel.
        assert int(cudart.cudaHostRegister(pages.data_ptr(), CHUNK, 0)) != 0
        with pytest.raises(RuntimeError, match="CUDA error"):
            values.mul_(2)
        assert memory.reserve(CHUNK, 0) is pages
        values.mul_(2)
    finally:
        cudart.cudaHostUnregister(pages.data_ptr())
    [warning] = caplog.messages
    assert "Pageable memory is used" in warning and not memory.reserve(CHUNK, 0).is_pinned()
    copier = cpu_memory.Copier()
    copier.to_cpu(values, 0, pages.view(torch.float32))
    copier.finish()
    assert torch.equal(pages.view(torch.float32), values.cpu())
