"""What pickles of numpy's data name, beyond what torch.load allows with weights_only=True. numpy 1 and 2 differ."""

from __future__ import annotations

import random
import sys
from contextlib import AbstractContextManager
from typing import Any

import numpy
import torch

_NAMES_OF_RECONSTRUCT = ("numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct")
_GENERATORS = ("Generator", "RandomState", "SeedSequence", "MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
# The private functions with which numpy unpickles those, by module.
_GENERATOR_FUNCTIONS = {
    "numpy.random._pickle": ("__bit_generator_ctor", "__generator_ctor", "__randomstate_ctor"),
    "numpy.random.bit_generator": ("__pyx_unpickle_SeedSequence",),
}


def arrays_of_either_release() -> AbstractContextManager[Any]:
    """Wraps a stock load of an RNG file, which holds an array.

    numpy 2 renamed the function that unpickles one, and the stock loaders allow only the installed release's name.
    On the other's file Trainer raises, and Accelerate goes on in silence with the generators as they were.
    """
    reconstruct: Any = numpy.empty(0).__reduce__()[0]
    return torch.serialization.safe_globals([(reconstruct, name) for name in _NAMES_OF_RECONSTRUCT])


def number_globals() -> dict[str, Any]:
    """What a pickle of one of numpy's numbers names. A schedule that calls numpy.cos has them as its rates."""
    scalar = numpy.float64().__reduce__()[0]
    found = {
        "numpy.core.multiarray.scalar": scalar,
        "numpy._core.multiarray.scalar": scalar,
        "numpy.dtype": numpy.dtype,
    }
    kinds = [type(numpy.dtype(name)) for name in ("float32", "float64", "int32", "int64")]
    return found | {f"{kind.__module__}.{kind.__name__}": kind for kind in kinds}


def harmless_globals() -> dict[str, Any]:
    """Arrays, numbers, random number generators and built-in types, by their names in a pickle."""
    kinds: list[type] = [bytes, dict, float, frozenset, int, list, str, tuple, random.Random, numpy.ndarray]
    kinds += [type(numpy.dtype(code)) for code in "?bhilqBHILQefdFDSU"]
    kinds += [getattr(numpy.random, name) for name in _GENERATORS]
    found = number_globals() | {f"{kind.__module__}.{kind.__qualname__}": kind for kind in kinds}
    for module, names in _GENERATOR_FUNCTIONS.items():
        functions = vars(sys.modules[module]) if module in sys.modules else {}
        found |= {f"{module}.{name}": functions[name] for name in names if name in functions}
    return found | dict.fromkeys(_NAMES_OF_RECONSTRUCT, numpy.empty(0).__reduce__()[0])
