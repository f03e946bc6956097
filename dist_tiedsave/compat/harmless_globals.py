"""What pickles of numpy's and Python's plain data name, beyond what torch.load allows with weights_only=True."""

from __future__ import annotations

import random
import sys
from typing import Any

import numpy

from dist_tiedsave.compat.numpy import number_globals

_GENERATORS = ("Generator", "RandomState", "SeedSequence", "MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
# The private functions with which numpy unpickles those, by module.
_GENERATOR_FUNCTIONS = {
    "numpy.random._pickle": ("__bit_generator_ctor", "__generator_ctor", "__randomstate_ctor"),
    "numpy.random.bit_generator": ("__pyx_unpickle_SeedSequence",),
}


def harmless_globals() -> dict[str, Any]:
    """Arrays, numbers, random number generators and built-in types, by their names in a pickle."""
    kinds: list[type] = [bytes, dict, float, frozenset, int, list, str, tuple, random.Random, numpy.ndarray]
    kinds += [type(numpy.dtype(code)) for code in "?bhilqBHILQefdFDSU"]
    kinds += [getattr(numpy.random, name) for name in _GENERATORS]
    found = number_globals() | {f"{kind.__module__}.{kind.__qualname__}": kind for kind in kinds}
    for module, names in _GENERATOR_FUNCTIONS.items():
        functions = vars(sys.modules[module]) if module in sys.modules else {}
        found |= {f"{module}.{name}": functions[name] for name in names if name in functions}
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):  # numpy 2 renamed it
        found[f"{module}._reconstruct"] = numpy.empty(0).__reduce__()[0]
    return found
