"""What differs between numpy 1 and 2."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import numpy
import torch

_NAMES_OF_RECONSTRUCT = ("numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct")


def arrays_of_either_release() -> AbstractContextManager[Any]:
    """Around a stock load of an RNG file, which holds an array.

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
