"""Finds NaN and infinity in bytes that are on their way to a file."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import numpy as np

from dist_tiedsave.core.stored import dtype_name

if TYPE_CHECKING:
    import torch

NonFinite = Literal["NaN", "infinity"]

# The bytes of one number, and the bits of infinity. Without its sign, any higher pattern is a NaN.
_INFINITY = {
    "float8_e5m2": (1, 0x7C),
    "float16": (2, 0x7C00),
    "bfloat16": (2, 0x7F80),
    "float32": (4, 0x7F80_0000),
    "complex64": (4, 0x7F80_0000),
    "float64": (8, 0x7FF0_0000_0000_0000),
}


def non_finite_in(data: memoryview, dtype: torch.dtype) -> NonFinite | None:
    """Says NaN if there are both. It works on the bits, since numpy has no bfloat16, and it allocates nothing."""
    width, infinity = _INFINITY.get(dtype_name(dtype), (0, 0))
    if not width or not data:
        return None
    unsigned = np.frombuffer(data, f"u{width}")
    # One pass settles most tensors: numbers below 2 leave the exponent's highest bit unset.
    if int(np.bitwise_or.reduce(unsigned)) & infinity != infinity:
        return None
    sign = 1 << (8 * width - 1)
    largest = max(int(unsigned.view(f"i{width}").max()), int(unsigned.max()) - sign)
    if largest < infinity:
        return None
    return "infinity" if largest == infinity else "NaN"
