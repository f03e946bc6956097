"""Tiny diffusers and sentence-transformers models, and the engines around any module."""

import deepspeed
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from tests.support import engines, models

pytest.importorskip("diffusers")
pytest.importorskip("sentence_transformers")

from diffusers import DiTTransformer2DModel, UNet2DConditionModel, UNet2DModel
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import BertConfig, BertLayer, BertModel

ENGINES = ["plain", "ddp", "zero1", "zero2", "zero3", "fsdp1", "fsdp2"]
TEXTS = ["w3 w4 w5", "w6 w7", "w8 w9 w10 w11"]


def _pretrained(cls, seed, **config):
    folder = models.cached(f"{cls} {seed}", lambda to: models.randomized(cls(**config), seed).save_pretrained(to))
    return cls.from_pretrained(folder, low_cpu_mem_usage=False).train()


def unet(seed=0):
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [6]}
    sizes = {"sample_size": 4, "layers_per_block": 1, "norm_num_groups": 2, "attention_head_dim": 3}
    return _pretrained(UNet2DModel, seed, **blocks, **sizes)


def conditional(seed=0):
    """Stable Diffusion's kind of UNet, which takes adapters."""
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [6]}
    sizes = {"layers_per_block": 1, "norm_num_groups": 2, "attention_head_dim": 3, "cross_attention_dim": 5}
    return _pretrained(UNet2DConditionModel, seed, **blocks, **sizes)


def dit(seed=0):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 4, "num_layers": 1, "num_embeds_ada_norm": 5}
    return _pretrained(DiTTransformer2DModel, seed, in_channels=3, sample_size=4, **sizes)


def backbone(seed=0):
    def write(folder):
        models.save_on_this_rank(models.pretrained(BertModel, BertConfig(**models.SMALL), seed), folder)
        models.tokenizer().save_pretrained(folder)

    with models.no_engine():
        return modules.Transformer(str(models.cached(f"backbone {seed}", write)))


def sentence_model(seed=0, extra=()):
    heads = [models.randomized(head, seed) for head in (modules.Dense(20, 7), modules.LayerNorm(7), *extra)]
    parts = [backbone(seed), modules.Pooling(20), *heads, modules.Normalize()]
    return SentenceTransformer(modules=parts, device="cpu", local_files_only=True).train()


def open_sentence_model(folder, **kwargs):
    with models.no_engine():
        return SentenceTransformer(str(folder), device="cpu", local_files_only=True, **kwargs)


def open_diffusers(cls, folder, **kwargs):
    model, info = cls.from_pretrained(folder, output_loading_info=True, **kwargs)
    assert not any(info.values()), info
    return model


def loss_of(wrapped, bare):
    generator = torch.Generator().manual_seed(0)
    if isinstance(bare, SentenceTransformer):
        tokens = torch.randint(models.VOCAB, (2, 5), generator=generator)
        return wrapped({"input_ids": tokens, "attention_mask": torch.ones_like(tokens)})["sentence_embedding"].sum()
    labels = {"class_labels": torch.tensor([1, 2])} if isinstance(bare, DiTTransformer2DModel) else {}
    images = torch.randn(2, 3, 4, 4, generator=generator)
    return wrapped(images, torch.tensor([1, 2]), **labels, return_dict=False)[0].square().mean()


class Trained:
    """`bare` under an engine, as a torchrun script has it. It needs the process group of a ZeRO engine."""

    def __init__(self, engine, bare):
        self.bare, self.model = bare, bare
        if engine == "ddp":
            self.model = nn.parallel.DistributedDataParallel(bare, find_unused_parameters=True)
        elif engine == "fsdp1":
            engines.let_stock_fsdp1_save_on_cpu()
            self.model = FullyShardedDataParallel(bare, device_id=torch.device("cpu"), use_orig_params=True)
        elif engine == "fsdp2":
            mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
            for module in [*(m for m in bare.modules() if isinstance(m, BertLayer)), bare]:
                fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        if engine in engines.ZERO:
            config = engines.zero_config(int(engine[-1]))
            self.model, *_ = deepspeed.initialize(model=bare, optimizer=self.optimizer, config=config)
            self.state = {"model": self.model}

    def step(self):
        torch.manual_seed(0)
        loss = loss_of(self.model, self.bare)
        if isinstance(self.model, deepspeed.DeepSpeedEngine):
            self.model.backward(loss)
            self.model.step()
        else:
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def weights(self):
        return engines.gathered(self.model)
