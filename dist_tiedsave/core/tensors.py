"""A tensor as the pipeline sees it: a name, a dtype, a full shape and this rank's pieces."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, TypeVar

import torch

from dist_tiedsave.core.errors import UnsupportedError
from dist_tiedsave.core.placement import REPLICATED, Placement, Sharded, Share, Unrecognised
from dist_tiedsave.core.sharding import ShardIndex, Sharding, Striped
from dist_tiedsave.core.slices import all_of
from dist_tiedsave.core.spans import Span
from dist_tiedsave.core.stored import Stored, dtype_name

Input = TypeVar("Input")
Values = dict[str, torch.Tensor]


@dataclass(frozen=True, eq=False)
class Piece:
    """The elements of `span`, in order: a view of live memory, or a function that fetches them."""

    span: Span
    source: torch.Tensor | Callable[[], torch.Tensor]

    @property
    def data(self) -> torch.Tensor:
        return self.source if isinstance(self.source, torch.Tensor) else self.source()


@dataclass(frozen=True, eq=False)
class Conversion(Generic[Input]):
    """Tensors that a layout splits or fuses, and so needs whole and together."""

    inputs: Mapping[str, Input]
    run: Callable[[Values], Values]
    # Given where it only cuts its inputs apart, and need not run: each output's input, and its first element there.
    ranges: Mapping[str, tuple[str, int]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class TensorSpec:
    """A tensor of the whole model, with this rank's pieces. They are cast to `dtype` on their way to a file."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: tuple[Piece, ...] = ()
    placement: Placement = REPLICATED
    # Equal for the names of one live parameter or buffer.
    key: Hashable = field(default_factory=object)
    # "derived" is made by state_dict() or get_extra_state(); "packed" is a quantized parameter, never cast.
    kind: Literal["parameter", "packed", "buffer", "derived"] = "parameter"
    trainable: bool = False
    conversion: Conversion[TensorSpec] | None = None
    # Its name among the conversion's results, for a tensor that may be renamed on its way to a file.
    output: str | None = None

    @property
    def name_in_conversion(self) -> str:
        return self.output or self.name

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def is_parameter(self) -> bool:
        return self.kind in ("parameter", "packed")

    @property
    def is_extra_state(self) -> bool:
        return self.name.rpartition(".")[2] == "_extra_state"

    @property
    def problem(self) -> Unrecognised | None:
        """Why the values are out of reach, if they are."""
        return self.placement if isinstance(self.placement, Unrecognised) else None

    @property
    def sharded(self) -> Sharded | None:
        """How the ranks share it, if they are known to. None does not mean replicated: only `placement` says that."""
        placement = self.placement
        if isinstance(placement, Sharded):
            return placement
        return placement.within if isinstance(placement, Unrecognised) else None

    @property
    def share(self) -> Share | None:
        return self.placement if isinstance(self.placement, Share) else None

    @property
    def is_elsewhere(self) -> bool:
        """Whether only other ranks have it."""
        return isinstance(self.placement, Share) and not self.placement.slices

    @property
    def is_in_parts(self) -> bool:
        """Whether the ranks that have it need one another to see it whole."""
        if not isinstance(self.placement, Share):
            return self.sharding is not None
        return any(held.sharding or held.blocks != all_of(self.numel) for held, _ in self.placement.slices)

    @property
    def sharding(self) -> Sharding | None:
        sharded = self.sharded
        return sharded.sharding if sharded else None

    @property
    def shard_index(self) -> ShardIndex | None:
        sharded = self.sharded
        return sharded.index if sharded else None

    @property
    def strided(self) -> bool:
        sharding = self.sharding
        return sharding.strided if sharding else any(piece.span.runs > 1 for piece in self.pieces)

    def but(self, **changes: Any) -> TensorSpec:
        """Does what `dataclasses.replace` does at a tenth of its cost, for code that runs on every tensor."""
        copy = object.__new__(TensorSpec)
        object.__setattr__(copy, "__dict__", self.__dict__ | changes)
        return copy

    def on_meta(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def with_values_of(self, other: TensorSpec) -> TensorSpec:
        """The same tensor, read from where `other` lies. One that was refused stays refused."""
        moved = replace(self, pieces=other.pieces, placement=other.placement)
        return moved.refused(self.problem.cause, self.problem.remedy) if self.problem else moved

    def refused(self, cause: str, remedy: str | None) -> TensorSpec:
        """The same tensor, as one that can be neither written nor filled."""
        return replace(self, placement=Unrecognised(cause, remedy, within=self.sharded))


@dataclass(frozen=True)
class TensorSet:
    """What goes into one file, or one indexed series of files. `ties` maps aliases to kept names."""

    stem: str
    tensors: tuple[TensorSpec, ...]
    ties: Mapping[str, str] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=lambda: {"format": "pt"})
    splittable: bool = True
    # Frozen parameters were left out on purpose.
    partial: bool = False
    # No other library reads it, so each rank may write its own stripes, and none has to join them.
    may_stay_in_stripes: bool = False


@dataclass(frozen=True)
class Converted:
    """A live tensor's values, as one output of a conversion of stored tensors."""

    conversion: Conversion[Stored]
    name: str
    dtype: str
    shape: tuple[int, ...]
    # Given where it is stored tensors laid end to end, so that the conversion need not run: each, and where it starts.
    ranges: tuple[tuple[Stored, int], ...] = ()


Source = Stored | Converted


def whole(name: str, data: torch.Tensor) -> TensorSpec:
    pieces = (Piece(Span(0, data.numel()), data),) if data.numel() else ()
    return TensorSpec(name, data.dtype, tuple(data.shape), pieces, REPLICATED)


def as_stored(tensors: Mapping[str, TensorSpec]) -> dict[str, Stored]:
    """What a header would list for these tensors, for a layout to match. They lie in no file."""
    return {name: Stored(name, dtype_name(t.dtype), t.shape, "", 0) for name, t in tensors.items()}


def cast(tensor: TensorSpec, dtype: torch.dtype | None) -> TensorSpec:
    """Casts only floating-point parameters. 8-bit and packed ones would no longer fit their scales."""
    is_plain = tensor.kind == "parameter" and tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1
    return replace(tensor, dtype=dtype) if dtype and is_plain else tensor


def widen(tensor: TensorSpec, dtype: torch.dtype | None) -> TensorSpec:
    """As `cast`, but only to a dtype with more bits."""
    return cast(tensor, dtype) if dtype and dtype.itemsize > tensor.dtype.itemsize else tensor


def in_stripe(
    shape: tuple[int, ...], stripe: torch.Tensor, offset: int, parts: int, shard_index: ShardIndex
) -> TensorSpec:
    """Describes the tensor at `offset` of a flat buffer that is cut into `parts` stripes. This rank has `stripe`."""
    assert shard_index.part is not None
    sharding = Striped(math.prod(shape), parts, stripe.numel(), offset)
    shift = offset - shard_index.part * sharding.size
    flat = stripe.detach().view(-1)
    pieces = tuple(
        Piece(span, flat if span.length == sharding.size else flat.narrow(0, span.start + shift, span.length))
        for span in sharding.spans(shard_index.part)
    )
    placement = REPLICATED if parts == 1 else Sharded(sharding, shard_index)
    return TensorSpec("", stripe.dtype, shape, pieces, placement)


def torch_dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedError(
            f"torch {torch.__version__} has no dtype {name}.", remedy="Upgrade torch to read these tensors."
        )
    return dtype
