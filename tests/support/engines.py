"""Starts the real engines on CPU ranks. The few patches here only make up for the lack of a GPU."""

import contextlib
import inspect
import os

import deepspeed
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState, GradientState
from deepspeed.accelerator import get_accelerator
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, _optim_utils, fully_shard
from torch.distributed.fsdp._flat_param import FlatParamHandle
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from dist_tiedsave.compat.base import at_least
from tests.support.environment import ON_GPU

ZERO = ["zero0", "zero1", "zero2", "zero3"]
FSDP = ["fsdp1", "fsdp1-flat", "fsdp2"]
ENGINES = ["ddp", *ZERO, *FSDP]

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or the first collective compiles an extension
# Trainer 4 loads an optimizer onto "cpu:0", which torch does not know.
torch.serialization.register_package(11, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None)


def let_gloo_average():
    """FSDP2 asks reduce_scatter_tensor for the mean of the gradients, and up to torch 2.8 gloo gives their sum."""
    stock = dist.reduce_scatter_tensor

    def averaging(output, input, op=dist.ReduceOp.SUM, group=None, async_op=False):
        if op != dist.ReduceOp.AVG:
            return stock(output, input, op, group, async_op)
        return stock(output, input / dist.get_world_size(group), dist.ReduceOp.SUM, group, async_op)

    dist.reduce_scatter_tensor = averaging


if not ON_GPU and not at_least("torch", "2.10"):
    let_gloo_average()


def zero_config(stage, precision="no", zero=None, **extra):
    return {
        "train_micro_batch_size_per_gpu": 1,
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": 8, "loss_scale_window": 2},
        "zero_optimization": {
            "stage": stage,
            # The default buckets cost gigabytes, and the default threshold leaves a tiny model whole.
            "reduce_bucket_size": 10_000,
            "allgather_bucket_size": 10_000,
            "stage3_prefetch_bucket_size": 1_000,
            "stage3_param_persistence_threshold": 20,
            "sub_group_size": 500,
            **(zero or {}),
        },
        **extra,
    }


def start_process_group(engine):
    """Leaves Accelerate's shared state ready for an Accelerator or a Trainer on `engine`."""
    if engine == "fsdp2" and "ignored_params" not in inspect.signature(fully_shard).parameters:
        pytest.skip("stock Accelerate cannot start FSDP2 before torch 2.7: it passes ignored_params= to fully_shard")
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE") if engine == "single" else ():
        os.environ.pop(name, None)
    if engine in ZERO:
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    if ON_GPU:
        return PartialState()
    if engine in ("single", "ddp"):
        return PartialState(cpu=True)
    if engine in ZERO:
        let_deepspeed_use_fp16()
        return PartialState(backend="gloo")
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)
    let_stock_fsdp1_save_on_cpu()
    return PartialState()


def let_deepspeed_use_fp16():
    type(get_accelerator()).is_fp16_supported = lambda _: True


def let_stock_fsdp1_save_on_cpu():
    """Its state-dict code frees memory that it believes it has copied to the CPU."""
    FlatParamHandle.to_cpu = lambda _: contextlib.nullcontext()
    stock = _optim_utils._unflatten_orig_param_states

    def on_copies(info, states, name, *args, **kwargs):
        for state in (state for state in states.values() if name in state):
            state[name] = state[name].clone()
        return stock(info, states, name, *args, **kwargs)

    _optim_utils._unflatten_orig_param_states = on_copies


def start(engine, precision="no", *, zero=None, deepspeed_config=None, fsdp=None, zero_init=False, **kwargs):
    start_process_group(engine)
    if engine in ZERO:
        config = zero_config(int(engine[-1]), precision, zero, **(deepspeed_config or {}))
        accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(config, zero3_init_flag=zero_init), **kwargs)
        if not zero_init:
            unset_hf_deepspeed_config()
        expected = [DistributedType.DEEPSPEED]
    elif engine in FSDP:
        options = {"auto_wrap_policy": "transformer_based_wrap", "cpu_ram_efficient_loading": False}
        if engine != "fsdp2":
            options |= {"use_orig_params": engine == "fsdp1", "sync_module_states": False}
            options |= {"reshard_after_forward": "FULL_SHARD"}
        plugin = FullyShardedDataParallelPlugin(fsdp_version=int(engine[4]), **options | (fsdp or {}))
        accelerator = Accelerator(fsdp_plugin=plugin, mixed_precision=precision, **kwargs)
        expected = [DistributedType.FSDP]
    else:
        accelerator = Accelerator(cpu=not ON_GPU, mixed_precision=precision, **kwargs)
        expected = (
            [DistributedType.NO] if engine == "single" else [DistributedType.MULTI_CPU, DistributedType.MULTI_GPU]
        )
    assert accelerator.distributed_type in expected
    assert accelerator.num_processes == int(os.environ.get("WORLD_SIZE", 1))
    return accelerator


def forget_accelerator():
    """Accelerate takes only one DeepSpeed plugin in a process. The process group stays."""
    AcceleratorState._reset_state()
    GradientState._reset_state()


def trainer_arguments(engine):
    """The TrainingArguments for `engine` in float32, after `start_process_group`. Stock exports a model with them."""
    found = {"accelerator_config": {"use_configured_state": True}, "bf16": False, "report_to": [], "disable_tqdm": True}
    if engine in ZERO:
        auto = {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto"}
        gather = {"stage3_gather_16bit_weights_on_model_save": True}
        return found | {"deepspeed": zero_config(int(engine[-1]), zero=gather, **auto)}
    if engine in FSDP:
        config = {"version": int(engine[4]), "cpu_ram_efficient_loading": False, "state_dict_type": "FULL_STATE_DICT"}
        return found | {"fsdp": True, "fsdp_config": config | {"sync_module_states": False}}
    return found | {"use_cpu": not ON_GPU}


def assert_wrapped(engine, model):
    if engine in ZERO:
        assert model.zero_optimization_stage() == int(engine[-1])
    elif engine in FSDP:
        assert isinstance(model, FSDPModule if engine == "fsdp2" else FullyShardedDataParallel)
    elif dist.is_initialized() and dist.get_world_size() > 1:
        assert isinstance(model, torch.nn.parallel.DistributedDataParallel)


def prepare(accelerator, engine, model, make_optimizer=None, make_scheduler=None):
    """Returns the model and optimizer, and the scheduler if there is one."""
    make_optimizer = make_optimizer or (lambda model: torch.optim.AdamW(model.parameters(), lr=0.01))
    first = engine.startswith("fsdp1")
    if first:
        model = accelerator.prepare(model)
    optimizer = make_optimizer(model)
    rest = [optimizer, make_scheduler(optimizer)] if make_scheduler else [optimizer]
    prepared = accelerator.prepare(*rest) if first else accelerator.prepare(model, *rest)
    if first:
        prepared = (model, *prepared) if make_scheduler else (model, prepared)
    assert_wrapped(engine, prepared[0])
    return prepared


def gathered(model):
    """A prepared model's weights, fetched by its engine's own means: the oracle for live values."""
    if isinstance(model, FullyShardedDataParallel):
        return {name: value.clone() for name, value in model.state_dict().items()}
    module = (
        model.module
        if isinstance(model, (deepspeed.DeepSpeedEngine, torch.nn.parallel.DistributedDataParallel))
        else model
    )
    with contextlib.ExitStack() as stack:
        # One at a time: given several, DeepSpeed 0.18 waits for the last alone, which over gloo may finish first.
        for parameter in module.parameters():
            stack.enter_context(deepspeed.zero.GatheredParameters([parameter]))
        values = module.state_dict()
        return {name: getattr(value, "full_tensor", value.detach)().clone() for name, value in values.items()}
