"""What the examples share: a small tied model, data to learn, and a way to run with no GPU."""

import os

import torch
import torch.distributed as dist
from accelerate import PartialState
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, LlamaConfig


def use_cpu_if_no_gpu():
    """On a GPU this does nothing. Without one, it lets DDP and DeepSpeed start on gloo."""
    if torch.cuda.is_available():
        return
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        run_deepspeed_on_cpu()
        PartialState(backend="gloo")
    else:
        os.environ["ACCELERATE_USE_CPU"] = "true"
        PartialState(cpu=True)


def run_deepspeed_on_cpu():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would need a C++ compiler


def model_class(name):
    seq2seq = name and AutoConfig.from_pretrained(name).is_encoder_decoder
    return AutoModelForSeq2SeqLM if seq2seq else AutoModelForCausalLM


def build_model(name=None):
    """A pretrained model, or with no name a small Llama whose head is tied to its embedding."""
    if name:
        return model_class(name).from_pretrained(name, dtype=torch.float32)
    sizes = {"hidden_size": 128, "intermediate_size": 344, "num_hidden_layers": 2, "num_attention_heads": 4}
    return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=1000, tie_word_embeddings=True, **sizes))


def counting_rows(count, length=16):
    """Rows of tokens that count upwards."""
    rows = (torch.arange(count)[:, None] * 7 + torch.arange(length)) % 50 + 3
    return [{"input_ids": row, "labels": row} for row in rows]


def counting_batch(step, device, size=24):
    """This rank's share of the batch of `step`. The whole batch is the same on any number of ranks that divides it."""
    rows = torch.stack([row["input_ids"] for row in counting_rows((step + 1) * size)[-size:]])
    share = rows[dist.get_rank() :: dist.get_world_size()].contiguous().to(device)
    return {"input_ids": share, "labels": share}


def print_loss(step, engine, loss):
    """Prints the mean over the ranks. Collective."""
    total = loss.detach().float().clone()
    dist.all_reduce(total)
    if dist.get_rank() == 0:
        print(f"step {step} on {engine}: loss {total.item() / dist.get_world_size():.6f}", flush=True)
