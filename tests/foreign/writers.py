"""Trains as other tools do, and saves in their layouts.

`make test-trainers` has verl and torchtitan write with their own code. Otherwise their calls of torch are made here.
"""

import contextlib
import functools
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from tests.support import engines
from tests.support.models import llama
from tests.support.training import batch, linear_decay

OWN_CODE = bool(os.environ.get("TIEDSAVE_TRAINERS"))
SAVED, AFTER = range(3), range(3, 6)


def fsdp2(model, mesh=None):
    for module in (*(m for m in model.modules() if isinstance(m, LlamaDecoderLayer)), model):
        fully_shard(module, mesh=mesh)
    return model


def hsdp(model):
    return fsdp2(model, init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("ddp", "fsdp")))


def fsdp1(model, *, has_mesh=True, **options):
    engines.let_stock_fsdp1_save_on_cpu()
    policy = functools.partial(transformer_auto_wrap_policy, transformer_layer_cls={LlamaDecoderLayer})
    mesh = init_device_mesh("cpu", (dist.get_world_size(),)) if has_mesh else None
    cpu = torch.device("cpu")
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_mesh=mesh, device_id=cpu, **options)


SHARDINGS = {
    "fsdp2": fsdp2,
    "hsdp": hsdp,
    "fsdp1": fsdp1,
    "fsdp1 with no mesh": functools.partial(fsdp1, has_mesh=False),
    "fsdp1 with original parameters": functools.partial(fsdp1, use_orig_params=True),
}


class Script:
    def __init__(self, sharding="fsdp2", model=llama):
        dist.init_process_group("gloo")
        self.model = SHARDINGS[sharding](model())
        self.optimizer = torch.optim.AdamW(self.model.named_parameters(), lr=0.01)
        self.scheduler = linear_decay(20)(self.optimizer)

    def train(self, steps):
        losses = []
        for step in steps:
            loss = self.model(**batch(step, dist.get_rank(), dist.get_world_size())).loss
            loss.backward()
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
            total = loss.detach().double()
            dist.all_reduce(total)
            losses.append(total.item() / dist.get_world_size())
        return losses


def verl(script, folder):
    model, rank, ranks = script.model, dist.get_rank(), dist.get_world_size()
    if OWN_CODE:
        from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

        FSDPCheckpointManager(model, script.optimizer, script.scheduler).save_checkpoint(str(folder))
        return
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        if isinstance(model, FullyShardedDataParallel):
            stack.enter_context(model.state_dict_type(model, StateDictType.SHARDED_STATE_DICT))
        extra = {"lr_scheduler": script.scheduler.state_dict(), "rng": {"cpu": torch.get_rng_state()}}
        for kind, state in (
            ("model", model.state_dict()),
            ("optim", script.optimizer.state_dict()),
            ("extra_state", extra),
        ):
            torch.save(state, folder / f"{kind}_world_size_{ranks}_rank_{rank}.pt")
    if rank == 0:
        model.config.save_pretrained(folder / "huggingface")
        if hasattr(model, "peft_config"):
            config = model.peft_config["default"]
            text = f'{{"r": {config.r}, "lora_alpha": {config.lora_alpha}, "task_type": "CAUSAL_LM"}}'
            (folder / "lora_train_meta.json").write_text(text)
    dist.barrier()


def torchtitan(script, folder):
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    others = {
        "optimizer": get_optimizer_state_dict(script.model, script.optimizer, options=options),
        "lr_scheduler": {"last_epoch": script.scheduler.last_epoch},
        "train_state": {"step": len(SAVED), "ntokens_seen": torch.tensor(288)},
    }
    state = others | script.model.state_dict()
    if OWN_CODE:
        from torchtitan.components.checkpointer.base import MODEL, ModelWrapper
        from torchtitan.components.checkpointer.dcp import CheckpointManager
        from torchtitan.components.optim.utils import get_flat_optim_state_dict

        others |= {"optimizer": get_flat_optim_state_dict(script.optimizer), MODEL: ModelWrapper([script.model])}
        state = CheckpointManager._flattened_model_states_sd(None, others)
    dcp.save(state, checkpoint_id=folder)


def dcp_tutorial(script, folder):
    model, optimizer = get_state_dict(script.model, script.optimizer)
    dcp.save({"app": {"model": model, "optim": optimizer, "lr": script.scheduler.state_dict()}}, checkpoint_id=folder)


def dcp_with_own_keys(script, folder):
    """No key tells the weights from the other tensors."""
    model, optimizer = get_state_dict(script.model, script.optimizer)
    state = {"net": model, "adam": optimizer, "decay": script.scheduler.state_dict(), "rng": {"cpu": torch.ones(9)}}
    dcp.save(state, checkpoint_id=folder)


def pieces(script, folder):
    # safetensors refuses tensors that share memory.
    state = {name: tensor.clone() for name, tensor in script.model.state_dict().items()}
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True))
