"""CUDA and NCCL: pinned buffers, side streams and the pinned arena. `make test-gpu` runs these."""

import pytest
import torch
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from dist_tiedsave.core.stored import CHUNK
from tests.checkpoint.test_files import views_of
from tests.support.engines import ENGINES
from tests.support.models import assert_same, digests, llama, stock_model, weights
from tests.support.ranks import run
from tests.support.training import job

pytestmark = pytest.mark.gpu


def on_host(tensors):
    return {name: value.cpu() for name, value in tensors.items()}


def large(seed=0):
    return llama(seed, vocab_size=CHUNK // 2 + 1)


def test_views_on_the_device(tmp_path):
    tensors = views_of(torch.randn(6, 6, device="cuda"))
    dts.save_file(tensors, tmp_path / "x.safetensors")
    assert_same(on_host(dts.load_file(tmp_path / "x.safetensors", "cuda")), on_host(tensors))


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
    assert_same(on_host(weights(target)), on_host(weights(model)))
    dts.save_model(model.cpu(), tmp_path / "host", dtype=torch.bfloat16)
    assert digests(tmp_path / "device") == digests(tmp_path / "host")


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("engine", ENGINES)
def test_every_engine_resumes_under_nccl(tmp_path, engine, background):
    def work(rank):
        live = job(engine, "bf16", register={"background": background})
        assert live.accelerator.device.type == "cuda"
        live.train(range(2))
        saved = on_host(live.weights())
        live.accelerator.save_state(tmp_path)
        unbroken = live.train(range(2, 5))
        live.accelerator.load_state(tmp_path)
        assert live.train(range(2, 5)) == pytest.approx(unbroken, abs=1e-3)
        return saved

    saved = run(work, min(torch.cuda.device_count(), 3), limit=300)[0]
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path)), saved)
