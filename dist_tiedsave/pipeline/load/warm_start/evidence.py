"""Whether a script has called `to_empty()` on a model, and which tensors it has written to since."""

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
from dist_tiedsave.engines import uninitialized
from dist_tiedsave.engines.load_hooks import Site
from dist_tiedsave.engines.memory import NewMemory
from dist_tiedsave.engines.model import DescribedModel, describe_value
from dist_tiedsave.engines.stand_ins import held_by
from dist_tiedsave.layouts import is_transformers
from dist_tiedsave.transfer.team import Team

# Every load asks, so it reads only this many elements of each buffer, and of this many matrices.
_SAMPLE_SIZE, _SAMPLED_MATRICES = 4096, 16
# The modules that a load has been through. They still show how they were built, but they have their values now.
_loaded: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Emptied(enum.IntEnum):
    NO = 0
    # Its values look so, as they also do after a run has diverged.
    MAYBE = 1
    # It was built on the meta device, and has memory that no load gave it.
    SURELY = 2


class Evidence:
    """Make it before the model is filled: the weights tell of `to_empty()` only until then."""

    def __init__(self, model: DescribedModel, memory: NewMemory) -> None:
        self._model, self.memory = model, memory
        self.held = held_by(model, Site("", model.given))
        self._is_under_ddp = any(isinstance(m, nn.parallel.DistributedDataParallel) for m in model.given.modules())
        if self._has_emptied_transformers():
            self.emptied = Emptied.SURELY
        elif self._has_junk_buffers() or self._has_empty_matrices():
            self.emptied = Emptied.MAYBE
        else:
            self.emptied = Emptied.NO

    def agree(self, team: Team) -> None:
        """Each rank has other garbage, and one's may look like values. Collective."""
        self.emptied = team.decide(self.emptied, max)

    def close(self) -> None:
        """A later load of other parts of the model must not take what this one has loaded for garbage."""
        _loaded.update(self._model.modules.values())

    @staticmethod
    def was_loaded(module: nn.Module) -> bool:
        return module in _loaded

    def is_written(self, live: object) -> bool:
        """Whether the script has written to it in place. DDP and FSDP1 write rank 0's values, garbage or not."""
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

    def _has_junk_buffers(self) -> bool:
        buffers = (buffer for m in self._model.modules.values() for buffer in non_persistent_buffers_of(m).values())
        tensors = (describe_value(b) for b in buffers if not self.memory.is_untouched(b) and not self.is_written(b))
        return any(uninitialized.has_junk(_sample(tensor)) for tensor in tensors if can_be_read(tensor))

    def _has_empty_matrices(self) -> bool:
        params = [place for place in self.held if place.tensor.kind == "parameter" and can_be_read(place.tensor)]
        matrices = [p for p in params if len(p.tensor.shape) > 1 and not self.memory.is_untouched(p.live)]
        matrices = matrices[:: len(matrices) // _SAMPLED_MATRICES + 1]
        samples = [_sample(place.tensor) for place in matrices if not self.is_written(place.live)]
        if any(map(uninitialized.is_wild, samples)):
            return True
        # One matrix of zeros may be so by design.
        return len(samples) == len(matrices) > 1 and all(map(uninitialized.is_blank, samples))


def can_be_read(tensor: TensorSpec) -> bool:
    """Whether this rank has some of it in memory, as numbers. What is offloaded has come from a checkpoint."""
    in_memory = bool(tensor.pieces) and all(isinstance(piece.source, torch.Tensor) for piece in tensor.pieces)
    dtype = dtype_name(tensor.dtype)
    return in_memory and not tensor.problem and tensor.kind != "packed" and dtype in DTYPES and dtype != FP4


def own_values(tensor: TensorSpec, step: int = CHUNK // 8) -> Iterator[torch.Tensor]:
    """This rank's elements in order, as flat host copies of at most `step`."""
    for piece in tensor.pieces:
        for low in range(0, piece.span.size, step):
            values = torch.empty(min(step, piece.span.size - low), dtype=piece.data.dtype, device="cpu")
            copy_out(piece.data, low, values)
            yield values


def _sample(tensor: TensorSpec) -> torch.Tensor:
    return next(own_values(tensor, _SAMPLE_SIZE), torch.empty(0, device="cpu"))
