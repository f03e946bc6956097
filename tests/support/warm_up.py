"""What the fork server does under pytest, after `preload`. The benchmarks go without, to see these costs.

A run of the suite starts thousands of ranks, so whatever each would import or cache at first use is done here once.
"""

import contextlib
import functools
import importlib
import importlib.metadata
import os
import pkgutil

import peft
import torch
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

import dist_tiedsave
from dist_tiedsave.compat import check_installed
from tests.support import heap, models, training

# What the libraries import only once they run. Not every release has each.
IMPORTED_LATE = [
    "deepspeed.comm.mori",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.determinism",
    "deepspeed.runtime.quantization.config",
    "deepspeed.runtime.superoffload.superoffload_stage3",
    "deepspeed.utils.pin_memory",
    "encodings.idna",
    "peft.utils.transformers_weight_conversion",
    "torch._subclasses.schema_check_mode",
    "torch.profiler._cupti_monitor",
    "torch.utils.serialization",
    "torchdata.stateful_dataloader",
]


def import_ahead():
    for name in IMPORTED_LATE:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    for module in pkgutil.walk_packages(dist_tiedsave.__path__, "dist_tiedsave."):
        # The buckets' clients are left out, since their threads do not survive a fork.
        # Each plugin imports its stack.
        if not any(part in module.name for part in ("__main__", ".buckets.", ".plugins.")):
            importlib.import_module(module.name)
    for name in os.environ.pop("TIEDSAVE_TEST_MODULES", "").split():
        importlib.import_module(name)


def fill_caches():
    check_installed()
    # Accelerate parses a package's metadata again for each comparison of versions.
    importlib.metadata.version = functools.cache(importlib.metadata.version)
    importlib.metadata.metadata = functools.cache(importlib.metadata.metadata)
    for name in ("torch", "accelerate", "deepspeed", "transformers", "peft"):
        importlib.metadata.version(name)
        importlib.metadata.metadata(name)
    for model in (models.llama(), peft.get_peft_model(models.llama(), peft.LoraConfig())):
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(2):
            model(**training.batch(step)).loss.backward()
            optimizer.step()


def skip_unread_messages():
    # ZeRO-3 formats every parameter for a message that it does not print, which takes a third of its start.
    briefly = torch._tensor_str.printoptions(threshold=8, edgeitems=1)
    DeepSpeedZeroOptimizer_Stage3.__init__ = briefly(DeepSpeedZeroOptimizer_Stage3.__init__)
    # manual_seed() formats the stack for a GPU that may start later, and so reads the source of every frame.
    torch.cuda.random._lazy_call = torch.xpu.random._lazy_call = lambda *_, **__: None


with heap.hiding_new_objects():
    import_ahead()
    fill_caches()
    skip_unread_messages()
