"""A tiny model for every method in PEFT's own table."""

import copy
import dataclasses

import peft
import torch

from tests.support import models

METHODS = sorted(method.value.lower() for method in peft.PEFT_TYPE_TO_CONFIG_MAPPING)
HIDDEN = models.SMALL["hidden_size"]

# A config gets each of these that it has a field for, so a method that is new to PEFT is tried with them.
_COMMON = {"task_type": "CAUSAL_LM", "r": 2, "target_modules": ["q_proj", "v_proj"], "num_virtual_tokens": 3}
_OWN = {
    "adalora": {"r": 8, "init_r": 4, "target_r": 2, "total_step": 100},
    "adamss": {"r": 8, "num_subspaces": 2},
    "adaption_prompt": {"target_modules": None, "adapter_len": 3, "adapter_layers": 1},
    "c3a": {"block_size": 4},
    "cpt": {"cpt_token_ids": [3, 4, 5], "cpt_mask": [1, 1, 1], "cpt_tokens_type_mask": [1, 2, 4]},
    "fourierft": {"n_frequency": 23},
    "frod": {"progressbar": False, "sparse_rate": 0.1},
    "ia3": {"target_modules": None},
    "ln_tuning": {"target_modules": None},
    "multitask_prompt_tuning": {"num_tasks": 2},
    "oft": {"r": 0, "oft_block_size": 4},
    "p_tuning": {"encoder_hidden_size": 5},
    "road": {"group_size": 4},
    "shadow": {"target_modules": None},
    "supertuning": {"sparsity": 0.9},
    "tinylora": {"u": 7},
    "trainable_tokens": {"target_modules": ["embed_tokens"], "token_indices": list(range(3, 30, 2))},
    "unilora": {"theta_d_length": 23},
    "vblora": {"num_vectors": 7, "vector_length": 5},
    "waveft": {"n_frequency": 23},
    "xlora": {"hidden_size": HIDDEN, "xlora_size": 7},
}


def config(method):
    cls = peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(method.upper())]
    fields = {field.name for field in dataclasses.fields(cls)}
    options = {name: value for name, value in _COMMON.items() if name in fields} | _OWN.get(method, {})
    if method == "xlora":
        options["adapters"] = {str(seed): str(_expert(seed)) for seed in (0, 1)}
    return cls(**copy.deepcopy(options))  # PEFT changes the lists that it is given


def _expert(seed):
    """The folder of a LoRA adapter, for X-LoRA to mix."""
    return models.cached(f"expert {seed}", lambda folder: build("lora", seed).save_pretrained(folder))


def build(method, seed=0, base=None, *, frozen_seed=0):
    """The method on a pretrained base, in train mode.

    Only the trainable values depend on `seed`. What the method draws for itself, such as a frozen projection or a
    mask, depends on `frozen_seed`.
    """
    adapter, base = config(method), base or models.llama()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(frozen_seed)
        model = peft.get_peft_model(base, adapter)
    # Most adapters start as the identity, and a model that had lost one would give the same logits.
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for param in model.parameters():
            if param.requires_grad:
                param.add_((torch.randint(-32, 32, param.shape, generator=generator) + 0.5) / 512)  # never 0
    return model.train()


def extra_inputs(method, rows):
    """What the method's forward needs beside `rows` rows of token ids."""
    return {"task_ids": torch.zeros(rows, dtype=torch.long)} if method in ("poly", "multitask_prompt_tuning") else {}


@torch.no_grad()
def logits(method, model):
    ids = torch.arange(3, 11)[None]
    model.eval()  # a DeepSpeed engine's returns nothing
    labels = {"labels": ids} if method == "cpt" else {}  # CPT needs them, and a loaded AdaLoRA fails on them
    return model(input_ids=ids, **labels, **extra_inputs(method, 1)).logits
