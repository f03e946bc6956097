"""Tells uninitialized memory from values that the script meant, in a model that may have been through `to_empty()`.

`to_empty()` leaves no mark on a tensor. It gives zeros, or whatever the memory held before: old values, and the
allocator's pointers, which read as subnormal, huge or NaN. So this module weighs evidence, and the warm start warns of
whatever stays in doubt.
"""

from __future__ import annotations

import enum
import weakref
from collections.abc import Iterator

import torch
from torch import nn

from dist_tiedsave.compat import fsdp1
from dist_tiedsave.compat.initializers import was_built_on_meta
from dist_tiedsave.compat.modules import non_persistent_buffers_of
from dist_tiedsave.compat.tensors import count_writes
from dist_tiedsave.core.stored import CHUNK, DTYPES, FP4, dtype_name
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.core.views import copy_out
from dist_tiedsave.engines.load_hooks import Site
from dist_tiedsave.engines.memory import NewMemory
from dist_tiedsave.engines.model import DescribedModel, describe_value
from dist_tiedsave.engines.stand_ins import held_by
from dist_tiedsave.layouts import is_transformers
from dist_tiedsave.transfer.team import Team

_SUBNORMAL = torch.finfo(torch.float32).tiny
_HUGE_FLOAT = 1e15
_HUGE_INTEGER = 2**31
# Enough for a table that went through bfloat16, or was computed on another device.
_ROUNDING = 2**-6
# Fewer steps up or down than this agree with a pattern by chance.
_FEWEST_STEPS = 3
# Every load looks for evidence, so it reads only this many elements of each buffer, and of this many matrices.
_SAMPLE_SIZE, _SAMPLED_MATRICES = 4096, 16
# The modules that a load has been through. They still show how they were built, but they have their values now.
_loaded: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Emptied(enum.IntEnum):
    """Whether the script has called `to_empty()` on a model."""

    NO = 0
    # Its values look so, as they also do after a run has diverged.
    MAYBE = 1
    # It was built on the meta device, and has memory that no load gave it.
    SURELY = 2


class Evidence:
    """Whether a model was emptied, and what the script has written since. Make it before the model is filled."""

    def __init__(self, model: DescribedModel, memory: NewMemory) -> None:
        self._model, self.memory = model, memory
        self.held = held_by(model, Site("", model.given))
        self._is_under_ddp = any(isinstance(m, nn.parallel.DistributedDataParallel) for m in model.given.modules())
        if self._has_emptied_transformers():
            self.emptied = Emptied.SURELY
        elif self._has_uninitialized_buffers() or self._has_empty_matrices():
            self.emptied = Emptied.MAYBE
        else:
            self.emptied = Emptied.NO

    def agree(self, team: Team) -> None:
        """Takes the ranks' strongest evidence, since one rank's stale bytes may look like values. Collective."""
        self.emptied = team.decide(self.emptied, max)

    def close(self) -> None:
        """Marks the modules as loaded, so that a later load of other parts does not take them for uninitialized."""
        _loaded.update(self._model.modules.values())

    @staticmethod
    def was_loaded(module: nn.Module) -> bool:
        return module in _loaded

    def is_written(self, live: object) -> bool:
        """Whether the script has written to it in place. The broadcasts of DDP and FSDP1 hide that, so they mean no."""
        if not isinstance(live, torch.Tensor) or self._is_under_ddp or fsdp1.was_broadcast(live):
            return False
        return count_writes(live) > 0

    def _has_emptied_transformers(self) -> bool:
        if self.memory.has_parameters():
            return False  # they were still on the meta device, so a buffer that has memory got it from the script
        outermost: list[str] = []
        for name, module in self._model.modules.items():
            if is_transformers(module) and not name.startswith(tuple(outermost)):
                outermost.append(f"{name}." if name else "")
                if not self.was_loaded(module) and was_built_on_meta(module):
                    return True
        return False

    def _has_uninitialized_buffers(self) -> bool:
        buffers = (buffer for m in self._model.modules.values() for buffer in non_persistent_buffers_of(m).values())
        tensors = (describe_value(b) for b in buffers if not self.memory.is_untouched(b) and not self.is_written(b))
        return any(looks_uninitialized(_sample(tensor)) for tensor in tensors if can_be_read(tensor))

    def _has_empty_matrices(self) -> bool:
        params = [place for place in self.held if place.tensor.kind == "parameter" and can_be_read(place.tensor)]
        matrices = [p for p in params if len(p.tensor.shape) > 1 and not self.memory.is_untouched(p.live)]
        matrices = matrices[:: len(matrices) // _SAMPLED_MATRICES + 1]
        samples = [_sample(place.tensor) for place in matrices if not self.is_written(place.live)]
        if any(map(has_invalid_values, samples)):
            return True
        # One matrix of zeros may be so by design.
        return len(samples) == len(matrices) > 1 and all(map(is_all_zero, samples))


def can_be_read(tensor: TensorSpec) -> bool:
    """Whether this rank has some of it in memory, as numbers. What is offloaded has come from a checkpoint."""
    if tensor.problem or tensor.kind == "packed" or not tensor.pieces:
        return False
    dtype = dtype_name(tensor.dtype)
    return dtype in DTYPES and dtype != FP4 and all(isinstance(piece.source, torch.Tensor) for piece in tensor.pieces)


def own_values(tensor: TensorSpec, step: int = CHUNK // 8) -> Iterator[torch.Tensor]:
    """This rank's elements in order, as flat CPU copies of at most `step`."""
    for piece in tensor.pieces:
        for low in range(0, piece.span.size, step):
            values = torch.empty(min(step, piece.span.size - low), dtype=piece.data.dtype, device="cpu")
            copy_out(piece.data, low, values)
            yield values


def _sample(tensor: TensorSpec) -> torch.Tensor:
    return next(own_values(tensor, _SAMPLE_SIZE), torch.empty(0, device="cpu"))


class Verdict(enum.Enum):
    """What a live buffer holds, beside what its module's code gives."""

    # The same values, but for rounding.
    SAME = enum.auto()
    # Values that no computation leaves, such as NaN.
    INVALID = enum.auto()
    # Zeros that the script did not write.
    ZEROS = enum.auto()
    # The script wrote to it, or it rises and falls as the module's own does: rotary frequencies of another base.
    INTENDED = enum.auto()
    # Ordinary numbers with no such likeness.
    UNCLEAR = enum.auto()


def judge(live: torch.Tensor, initial: torch.Tensor, *, is_written: bool) -> Verdict:
    """Compares a live buffer with what its module's code gives. Both are flat and on the CPU."""
    initial = initial.to(live.dtype)
    ours, theirs = _as_numbers(live), _as_numbers(initial)
    if torch.allclose(ours, theirs, rtol=_ROUNDING if _is_inexact(live) else 0, atol=0, equal_nan=True):
        return Verdict.SAME
    if is_written:
        return Verdict.INTENDED
    if looks_uninitialized(live) and not looks_uninitialized(initial):
        return Verdict.INVALID
    if not ours.any():
        return Verdict.ZEROS
    return Verdict.INTENDED if _has_pattern_of(ours, theirs, is_mask=live.dtype == torch.bool) else Verdict.UNCLEAR


def looks_uninitialized(buffer: torch.Tensor) -> bool:
    """Whether it has values that no computation of a buffer leaves."""
    numbers = _as_numbers(buffer).abs()
    if buffer.dtype == torch.bool:
        return bool((numbers > 1).any())
    if _is_inexact(buffer):
        return bool((numbers.isnan() | ((numbers > 0) & (numbers < _SUBNORMAL))).any())
    return bool((numbers >= _HUGE_INTEGER).any())


def has_invalid_values(weights: torch.Tensor) -> bool:
    """Whether no model could run on them. Trained weights do have subnormals, and a mask has its dtype's extremes."""
    if not weights.is_floating_point():
        return False
    numbers = _as_numbers(weights).abs()
    return bool((numbers.isnan() | ((numbers > _HUGE_FLOAT) & (numbers < torch.finfo(weights.dtype).max))).any())


def is_all_zero(weights: torch.Tensor) -> bool:
    return not (_as_numbers(weights).abs() >= _SUBNORMAL).any()


def _has_pattern_of(ours: torch.Tensor, theirs: torch.Tensor, *, is_mask: bool) -> bool:
    if is_mask:
        return True  # old memory is hardly ever made of the bytes 0 and 1 alone
    steps = theirs.diff().sign()
    agreement = ours.diff().sign() * steps
    return not (agreement < 0).any() and int((agreement > 0).sum()) >= _FEWEST_STEPS


def _is_inexact(values: torch.Tensor) -> bool:
    return values.is_floating_point() or values.is_complex()


def _as_numbers(values: torch.Tensor) -> torch.Tensor:
    """In a dtype that has every operation, and that shows a bool's whole byte."""
    if values.dtype == torch.bool:
        return values.view(torch.uint8).float()
    if values.is_complex():
        return torch.view_as_real(values).reshape(-1)
    return values.float() if values.is_floating_point() and values.dtype.itemsize <= 4 else values.double()
