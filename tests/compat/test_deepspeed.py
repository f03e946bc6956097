"""The accessors of DeepSpeed, against real engines and the weights that they were given."""

from contextlib import nullcontext
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

from dist_tiedsave.compat import deepspeed as upstream
from dist_tiedsave.compat import deepspeed_optimizers as optimizers
from dist_tiedsave.compat.base import at_least
from dist_tiedsave.compat.deepspeed_parallel import pipeline_classes
from dist_tiedsave.engines import zero
from tests.support import engines
from tests.support.models import TiedNet
from tests.support.ranks import run
from tests.support.training import batch

# Each of DeepSpeed's wrappers, with a stage, a precision and further settings that select it.
WRAPPERS = {
    "DeepSpeedZeroOptimizer_Stage3": (3, "fp16", {}),
    "DeepSpeedZeroOptimizer": (2, "fp16", {}),
    "BF16_Optimizer": (1, "bf16", {"data_types": {"grad_accum_dtype": "fp32"}}),
    "FP16_Optimizer": (0, "fp16", {}),
    "FP16_UnfusedOptimizer": (0, "fp16", {}),
}
if not at_least("deepspeed", "0.19.6"):
    del WRAPPERS["BF16_Optimizer"]  # 0.18.4 never selects it: it gives these settings its fp16 wrapper


def start(model, stage=0, precision="no", settings=(), *, fused=False):
    config = engines.zero_config(stage, precision, **dict(settings))
    # Some wrappers take a step as they start, in which decay would part the masters from the weights.
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    # DeepSpeed keeps its fused wrapper for FusedAdam, which would have to be compiled.
    with mock.patch("deepspeed.runtime.engine.FusedAdam", torch.optim.AdamW) if fused else nullcontext():
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def step(engine):
    engine.backward(engine(**batch(0))["loss"])
    engine.step()


def joined(stripe, group):
    stripes = [None] * dist.get_world_size(group)
    dist.all_gather_object(stripes, stripe.detach(), group=group)
    return torch.cat(stripes)


def check_partitions(engine):
    for param, expected in zip(engine.parameters(), TiedNet().half().parameters(), strict=True):
        assert upstream.is_partitioned(param) and not upstream.is_partitioned(expected)
        assert (upstream.full_shape(param), upstream.full_numel(param)) == (expected.shape, expected.numel())
        stripe = upstream.partition(param)
        assert stripe.numel() == upstream.partition_numel(param) and not upstream.is_quantized(stripe)
        assert torch.equal(joined(stripe, upstream.partition_group(param))[: expected.numel()], expected.view(-1))


def check_gathering(engine):
    small = engine.module.mix.bias
    optimizers.release_parameters(engine.optimizer)
    assert small.numel() == 0
    optimizers.gather_persistent_parameters(engine.optimizer)
    assert small.numel() == 7
    upstream.drop_gathered_copy(small)
    assert small.numel() == 0
    small.ds_secondary_tensor = torch.ones(1)
    upstream.drop_secondary_copy(small)
    assert small.ds_secondary_tensor is None


def assert_masters_are_the_weights(optimizer, count):
    groups = optimizers.masters(optimizer)
    assert sum(len(masters.params) for masters in groups) == count
    for masters in groups:
        assert masters.group == 0 and masters.values.dtype == torch.float32
        values = masters.values if masters.ranks is None else joined(masters.values, masters.ranks)
        parts = [upstream.partition(p) if optimizers.is_stage3(optimizer) else p for p in masters.params]
        weights = torch.cat([part.flatten() for part in parts]) if masters.flat is None else masters.flat
        # ZeRO-3's padding is memory that nothing has set.
        torch.testing.assert_close(values.flatten()[: weights.numel()], weights.float(), rtol=0, atol=0, equal_nan=True)


def check_wrapper(name, stage, precision, settings):
    model = TiedNet()
    engine = start(model, stage, precision, settings, fused=name == "FP16_Optimizer")
    optimizer = engine.optimizer
    assert type(optimizer).__name__ == name, name
    assert upstream.wrapper().inside(engine) is model
    assert upstream.is_built(engine) and not upstream.is_built(model)
    assert upstream.is_stage3(engine) == optimizers.is_stage3(optimizer) == (stage == 3)
    assert optimizers.wraps_optimizer(optimizer) and not optimizers.wraps_optimizer(optimizers.inner(optimizer))
    for question in ("is_on_nvme", "is_partly_offloaded", "uses_zenflow", "uses_muon", "autocast_scaler"):
        assert not getattr(optimizers, question)(optimizer), question
    assert not zero.parallelism(engine) and not upstream.uses_zenflow(engine)
    assert_masters_are_the_weights(optimizer, 3)
    if stage == 3:
        check_partitions(engine)

    step(engine)
    assert upstream.step_counters(engine) == {"global_steps": 1, "global_samples": 2, "skipped_steps": 0}
    assert optimizers.can_refresh_masters(optimizer)
    optimizers.refresh_masters(optimizer)
    assert_masters_are_the_weights(optimizer, 3)
    assert optimizers.keeps_views_of_state(optimizer) == (stage in (1, 2))
    if stage in (1, 2):
        (state,) = optimizers.inner(optimizer).state.values()
        state["exp_avg"] = torch.full_like(state["exp_avg"], 5)
        optimizers.renew_views_of_state(optimizer, now=True)
        assert deepspeed.utils.safe_get_full_optimizer_state(model.mix.bias, "exp_avg").tolist() == [5] * 7

    scaler, counters = optimizers.dynamic_loss_scale(optimizer)
    if precision == "fp16":
        assert (counters["cur_scale"], counters["cur_iter"]) == (256, 1)
        scaler.cur_scale = 32
        saved = optimizer.state_dict()
        assert (saved["loss_scaler"].cur_scale if stage else saved["cur_scale"]) == 32
    else:
        assert (scaler, counters) == (None, {})
    if stage == 3:
        check_gathering(engine)


def check_model_parallelism():
    from deepspeed.moe.layer import MoE

    moe = MoE(4, nn.Linear(4, 4), num_experts=2, ep_size=2)
    engine = start(nn.Sequential(nn.Linear(4, 4), moe))
    assert upstream.has_experts(engine) and set(upstream.expert_group_sizes(engine)) == {2}
    assert all(upstream.is_expert(param) == ("experts" in name) for name, param in engine.named_parameters())
    assert upstream.autotp_size(engine) <= 1 and upstream.pipeline_stages(engine) == 0
    assert upstream.model_parallel_size(engine) == upstream.sequence_parallel_size(engine) == 1

    pipeline = deepspeed.PipelineModule([nn.Linear(4, 4), nn.Linear(4, 4)], num_stages=2, loss_fn=torch.dist)
    assert isinstance(pipeline, pipeline_classes()) and not isinstance(moe, pipeline_classes())
    assert upstream.pipeline_stages(start(pipeline)) == 2


def check_base_weight_sharding():
    from deepspeed.linear import LoRAConfig, OptimizedLinear

    for shards in (1, 2):
        layer = OptimizedLinear(4, 4, lora_config=LoRAConfig(lora_r=2, base_weight_sharding=shards))
        assert upstream.shards_base_weight(layer) == (shards == 2)


def test_the_accessors_of_engines_and_their_optimizers_on_two_ranks():
    def work(rank):
        assert not upstream.is_started()
        engines.start_process_group("zero0")
        assert upstream.is_started()
        for name, choice in WRAPPERS.items():
            check_wrapper(name, *choice)
        check_base_weight_sharding()
        check_model_parallelism()

    run(work)


def test_fused_adam_is_told_from_torchs():
    from deepspeed.ops.adam import FusedAdam

    assert optimizers.is_fused_adam(object.__new__(FusedAdam))  # its constructor would compile an operator
    assert not optimizers.is_fused_adam(torch.optim.Adam(nn.Linear(1, 1).parameters()))
