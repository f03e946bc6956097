"""Imported once by the fork server, so that starting a rank costs a fork and not ten seconds of imports."""

from tests.support import environment  # noqa: F401

# isort: split
import gc
import threading

import peft  # noqa: F401
import pytest  # noqa: F401
import tqdm
from transformers import Trainer  # noqa: F401

import dist_tiedsave.hooks.register  # noqa: F401
from tests.support import engines, models, training  # noqa: F401

# Ranks are killed when they are done, and the lock that tqdm would make for each would be reported as leaked.
tqdm.tqdm.set_lock(threading.RLock())
gc.collect()
gc.freeze()
