"""Checks a stateful object's frame against the tensors beside it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.core.errors import abbreviate
from dist_tiedsave.core.stored import Listing
from dist_tiedsave.core.tensors import torch_dtype
from dist_tiedsave.format.malformed import decoding, require

_REFERENCE, _INLINE_ARRAY = "tiedsave.tensor", "tiedsave.array"
_KINDS = ("tensor", "dtensor", "parameter", "array")


def check_frame(frame: Any, live: Any, listing: Listing, path: Path, *, is_rank_0s: bool) -> None:
    """Rank 0's frame refers to every stored tensor. Another rank's may hold some of its own in their place."""
    stored, referred = listing.by_any_name(), set()
    # An object's state_dict() may change it, so it is called only where the frame is in doubt.
    is_of_another_kind = not isinstance(frame, dict) and isinstance(live.state_dict(), dict)
    with decoding(path):
        require(not is_of_another_kind, "the object's state", frame, "a dict")
        for mark in _marks_in(frame):
            if mark[0] == _INLINE_ARRAY:
                require(len(mark) == 2 and isinstance(mark[1], torch.Tensor), "an array", mark, "a tensor")
                mark[1].numpy()  # raises for a dtype that numpy lacks
                continue
            is_whole = len(mark) == 3 and isinstance(mark[1], str) and mark[2] in _KINDS
            require(is_whole, "a reference to a tensor", mark, f"a name and one of {', '.join(_KINDS)}")
            require(mark[1] in stored, "a reference to a tensor", mark, "to one in the object's tensor files")
            if mark[2] == "array":
                torch.empty(0, dtype=torch_dtype(stored[mark[1]].dtype), device="cpu").numpy()
            referred.add(mark[1])
        if is_rank_0s and (unused := sorted(stored.keys() - referred)):
            raise ValueError(f"it has no place for {abbreviate(unused, 3)}, which the object's tensor files have")


def _marks_in(value: Any) -> Iterator[tuple[Any, ...]]:
    if type(value) is tuple and value and isinstance(value[0], str) and value[0] in (_REFERENCE, _INLINE_ARRAY):
        yield value
    elif isinstance(value, dict) or type(value) in (list, tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _marks_in(item)
