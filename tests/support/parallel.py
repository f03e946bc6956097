"""Real DeepSpeed engines under each kind of model parallelism, and the same models with none.

A set-up is written as `kind:degree:stage`, such as "autotp:2:3", or as `kind:engine`, such as "autotp:fsdp2".
"""

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from torch import nn
from torch.distributed.fsdp import fully_shard
from transformers import MixtralConfig, MixtralForCausalLM

import dist_tiedsave as dts
from dist_tiedsave.compat.base import at_least
from tests.support import engines, models, scripts
from tests.support.models import VOCAB, randomized
from tests.support.ranks import run
from tests.support.training import GLOBAL_BATCH, batch, linear_decay

WIDTH, BLOCKS, EXPERTS = 12, 4, 4
needs_maps = pytest.mark.skipif(not at_least("deepspeed", "0.20.3"), reason="DeepSpeed has no affine maps yet")


def llama(seed, **config):
    """Its 6 heads, its MLP and its vocabulary do not divide by 4."""
    sizes = {"hidden_size": 24, "num_attention_heads": 6, "intermediate_size": 26, "attention_bias": True}
    return models.llama(seed, **sizes | config)


def mixtral(seed, **config):
    sizes = models.SMALL | {"intermediate_size": 28, "num_key_value_heads": 2, "num_local_experts": EXPERTS}
    return models.pretrained(MixtralForCausalLM, MixtralConfig(**sizes | config, tie_word_embeddings=True), seed)


def cross_entropy(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


class Block(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, hidden):
        return hidden + super().forward(hidden).tanh()


def head(embedding, hidden):
    return hidden @ embedding.weight.T


class Unsplit(nn.Module):
    """The pipeline's model in plain torch, under the same names."""

    def __init__(self, seed):
        super().__init__()
        self.tied_modules = nn.ModuleDict({"words": nn.Embedding(VOCAB, WIDTH)})
        for number in range(1, BLOCKS + 1):
            self.add_module(str(number), Block())
        randomized(self, seed)

    def forward(self, input_ids, labels):
        words, *blocks = self.tied_modules["words"], *list(self.children())[1:]
        hidden = words(input_ids)
        for block in blocks:
            hidden = block(hidden)
        return {"loss": cross_entropy(head(words, hidden), labels)}


def pipeline(seed, stages):
    tied = ("words", nn.Embedding, VOCAB, WIDTH)
    layers = [TiedLayerSpec(*tied), *[LayerSpec(Block)] * BLOCKS, TiedLayerSpec(*tied, forward_fn=head)]
    model = PipelineModule(layers, stages, loss_fn=cross_entropy, partition_method="uniform")
    model.load_state_dict(Unsplit(seed).state_dict(), strict=False)
    return model


class WithExperts(nn.Module):
    def __init__(self, seed, ranks):
        super().__init__()
        self.words = nn.Embedding(VOCAB, WIDTH)
        self.moe = MoE(WIDTH, Block(), EXPERTS, ranks, drop_tokens=False, use_rts=False)
        randomized(nn.ModuleList([self.words, self.moe.deepspeed_moe.gate]), seed)
        own = self.moe.deepspeed_moe.experts.deepspeed_experts
        for number, expert in enumerate(own, dist.get_rank() % ranks * len(own)):
            randomized(expert, 100 * seed + number)

    def forward(self, input_ids, labels):
        return {"loss": cross_entropy(head(self.words, self.moe(self.words(input_ids))[0]), labels)}


def whole_model(kind, seed):
    return {"autotp": llama, "autoep": mixtral, "pipeline": Unsplit}[kind](seed)


def config_of(kind, degree):
    experts = {"enabled": True, "autoep_size": degree, "preset_model": "mixtral", "use_grouped_mm": False}
    return {"autotp": {"tensor_parallel": {"autotp_size": degree}}, "autoep": {"expert_parallel": experts}}.get(
        kind, {}
    )


class Parallel(scripts.Script):
    def train(self, steps):
        engine, losses = self.model, []
        group = engine.data_parallel_group
        for step in steps:
            inputs = batch(step, dist.get_rank(group), dist.get_world_size(group))
            if isinstance(engine.module, PipelineModule):
                loss = engine.train_batch(iter([(inputs["input_ids"], inputs["labels"])]))
            else:
                loss = engine(**inputs)["loss"]
                engine.backward(loss)
                engine.step()
            losses.append(scripts.mean_over_ranks(loss))
        return losses


def start(setup, seed=0, *, precision="no", model=None, **config):
    kind, *rest = setup.split(":")
    if len(rest) == 1:
        return _unsplit(kind, rest[0], seed)
    degree, stage = map(int, rest)
    if (kind, stage) == ("pipeline", 0) and not at_least("deepspeed", "0.19"):
        pytest.skip("this DeepSpeed cannot train a pipeline under ZeRO-0")
    deepspeed.init_distributed("gloo")
    engines.let_deepspeed_use_fp16()
    # DeepSpeed hangs if the ranks of a tensor-parallel group have different numbers of sub-groups.
    zero = {"sub_group_size": 10**9} if kind == "autotp" else None
    config = engines.zero_config(stage, precision, zero, **config_of(kind, degree) | config)
    if kind == "pipeline":
        live = pipeline(seed, degree)
        config["train_micro_batch_size_per_gpu"] = GLOBAL_BATCH * degree // dist.get_world_size()
    else:
        live = model or (WithExperts(seed, degree) if kind == "moe" else whole_model(kind, seed))

    def optimizer_of(params):
        groups = [{"params": list(params), "name": "all"}]
        if kind in ("moe", "autoep"):
            groups = split_params_into_different_moe_groups_for_optimizer(groups)
        return torch.optim.AdamW(groups, lr=0.01, weight_decay=0.0)

    engine, optimizer, _, scheduler = deepspeed.initialize(
        model=live,
        optimizer=optimizer_of,
        lr_scheduler=linear_decay(scripts.LENGTH),
        config=config,
    )
    return Parallel(engine, optimizer, scheduler)


def _unsplit(kind, engine, seed):
    if (kind, engine) != ("pipeline", "fsdp2"):
        return scripts.script(engine, model=lambda seed: whole_model(kind, seed), seed=seed)
    dist.init_process_group("gloo")
    scripts.give_cpu_streams_events()
    model = fully_shard(Unsplit(seed))
    optimizer = scripts.adamw(model)
    return scripts.Script(model, optimizer, linear_decay(scripts.LENGTH)(optimizer))


def export_whole(kind, seed, folder, **options):
    """On this process alone, or for `deepspeed.moe` on one rank."""
    if kind == "moe":
        return run(lambda rank: dts.save_model(start("moe:1:0", seed).model, folder, **options), 1)[0]
    return dts.save_model(whole_model(kind, seed), folder, **options)
