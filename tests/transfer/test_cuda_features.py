"""What only CUDA has: kernels and graphs that keep hold of memory, offloading, and quantized weights.

`make test-gpu` runs these. None of them uses managed memory, so there is no paged optimizer here.
"""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffload, CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import dist_tiedsave as dts
from dist_tiedsave.core.stored import CHUNK
from tests.support import models
from tests.support.ranks import run
from tests.support.training import batch
from tests.transfer.test_cuda import device_growth

pytestmark = pytest.mark.gpu


def tokens(step):
    return {name: value.cuda() for name, value in batch(step).items()}


def eager(model, optimizer):
    """A run's state, and a function that takes one step and returns its loss."""

    def take(step):
        loss = model(**tokens(step))["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return {"model": model, "optimizer": optimizer}, take


def fused_adam(seed):
    model = models.llama(seed).cuda()
    return eager(model, torch.optim.AdamW(model.parameters(), 0.01, fused=True))


def adam_in_8_bits(seed):
    model = models.llama(seed).cuda()
    return eager(model, pytest.importorskip("bitsandbytes").optim.AdamW8bit(model.parameters(), 0.01, min_8bit_size=64))


class Recurrent(nn.Module):
    """cuDNN moves an LSTM's weights into one buffer, where they look tied to a saver that goes by address."""

    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(models.VOCAB, 16), nn.LSTM(16, 16, num_layers=2, batch_first=True)

    def forward(self, input_ids, labels):
        logits = self.lstm(self.embed(input_ids))[0] @ self.embed.weight.T
        return {"loss": nn.functional.cross_entropy(logits.transpose(1, 2), labels)}


def flat_weights(seed):
    torch.manual_seed(seed)
    model = Recurrent().cuda()
    assert len({param.untyped_storage().data_ptr() for param in model.lstm.parameters()}) == 1
    return eager(model, torch.optim.AdamW(model.parameters(), 0.01))


def fsdp1_offloaded(seed):
    model = FullyShardedDataParallel(models.llama(seed), cpu_offload=CPUOffload(True), device_id=0)
    return eager(model, torch.optim.AdamW(model.parameters(), 0.01))


def fsdp2_offloaded(seed):
    model = fully_shard(models.llama(seed), offload_policy=CPUOffloadPolicy())
    return eager(model, torch.optim.AdamW(model.parameters(), 0.01))


def deepspeed_adam(**zero):
    """DeepSpeed compiles FusedAdam, or CPUAdam for an offloaded optimizer."""

    def build(seed):
        deepspeed, model = pytest.importorskip("deepspeed"), models.llama(seed)
        config = {"train_batch_size": 12, "bf16": {"enabled": True}, "zero_optimization": zero}
        config["optimizer"] = {"type": "AdamW", "params": {"lr": 0.01}}
        engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]

        def take(step):
            loss = engine(**tokens(step)).loss
            engine.backward(loss)
            engine.step()
            return loss.item()

        return {"model": engine}, take

    return build


def captured(seed):
    """The graph has the addresses of the weights, the moments and the step counts. Each seed warms up for longer."""
    torch.manual_seed(seed)
    model, inputs = nn.Linear(8, 8).cuda(), torch.ones(12, 8, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, capturable=True)

    def whole_step():
        optimizer.zero_grad()
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2 + 9 * seed):
            whole_step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = whole_step()

    def take(step):
        inputs.copy_(batch(step)["input_ids"] / models.VOCAB)
        graph.replay()
        return loss.item()

    return {"model": model, "optimizer": optimizer}, take


RUNS = {
    build.__name__: build
    for build in (fused_adam, adam_in_8_bits, flat_weights, fsdp1_offloaded, fsdp2_offloaded, captured)
}
RUNS["zero2_fused"] = deepspeed_adam(stage=2)
RUNS["zero3_offloaded"] = deepspeed_adam(stage=3, offload_optimizer={"device": "cpu", "pin_memory": True})


@pytest.mark.parametrize("name", RUNS)
def test_a_run_that_began_elsewhere_goes_on_as_the_saved_one_did(tmp_path, name):
    def work(rank):
        torch.cuda.set_device(0)
        dist.init_process_group("nccl")
        state, take = RUNS[name](0)
        with dts.Checkpointer(tmp_path, state, background=True) as checkpointer:
            for step in range(3):
                take(step)
            checkpointer.save(3)
            unbroken = [take(step) for step in range(3, 7)]
        state, take = RUNS[name](1)
        dts.Checkpointer(tmp_path, state).resume()
        return [take(step) for step in range(3, 7)], unbroken

    resumed, unbroken = run(work, 1, limit=280)[0]
    assert resumed == pytest.approx(unbroken, rel=1e-3)  # GPU kernels add in no fixed order


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_models_export_gives_its_logits(tmp_path, bits):
    pytest.importorskip("bitsandbytes")
    models.llama(0, hidden_size=64, intermediate_size=128).save_pretrained(tmp_path / "base")
    config = BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base", quantization_config=config, device_map="cuda")
    expected = model(**tokens(0)).logits
    dts.save_model(model, tmp_path / "export")
    reopened = AutoModelForCausalLM.from_pretrained(tmp_path / "export", device_map="cuda")
    assert torch.equal(reopened(**tokens(0)).logits, expected)


def test_a_resume_holds_no_second_copy_of_the_state_on_the_device(tmp_path):
    model = nn.Linear(8192, 8192, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model.weight.sum().backward()
    optimizer.step()
    checkpointer, moments = dts.Checkpointer(tmp_path, {"model": model, "optimizer": optimizer}), optimizer.state
    saved = moments[model.weight]["exp_avg"].cpu()
    assert device_growth(lambda: checkpointer.save(1)) < 8 * CHUNK < saved.nbytes
    moments[model.weight]["exp_avg"].zero_()
    assert device_growth(checkpointer.resume) < 8 * CHUNK
    assert torch.equal(moments[model.weight]["exp_avg"].cpu(), saved)
