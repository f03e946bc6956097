"""Imported once by the fork server, so that starting a rank costs a fork and not ten seconds of imports."""

from tests.support import environment  # noqa: F401

# isort: split
import gc
import threading

import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401  (every ZeRO engine does, and it imports torch's compiler)
import peft  # noqa: F401
import pytest  # noqa: F401
import tqdm
from transformers import Trainer  # noqa: F401

import dist_tiedsave.hooks.register  # noqa: F401
from dist_tiedsave.layouts.conversions import rules_of
from tests.support import engines, models, training  # noqa: F401

rules_of(models.llama()).to_disk([])  # transformers compiles a thousand patterns at the first use
# Ranks are killed when they are done, and the lock that tqdm would make for each would be reported as leaked.
tqdm.tqdm.set_lock(threading.RLock())
gc.collect()
gc.freeze()
