"""Imported once by the fork server, so that starting a rank costs a fork and not ten seconds of imports."""

from tests.support import environment  # noqa: F401

# isort: split
import gc

import peft  # noqa: F401
import pytest  # noqa: F401
from transformers import Trainer  # noqa: F401

import dist_tiedsave.hooks.register  # noqa: F401
from tests.support import engines, models, training  # noqa: F401

gc.collect()
gc.freeze()
