"""The plan: which tensor goes where in which file. It is a pure function of the descriptions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from dist_tiedsave.core.conversions import join_chains, without_conversion
from dist_tiedsave.core.errors import UnsupportedError
from dist_tiedsave.core.names import natural, shard_files
from dist_tiedsave.core.placement import Replicated, Sharded, Share, Unrecognised
from dist_tiedsave.core.spans import Span, tiling_fault
from dist_tiedsave.core.stored import DTYPES, FP4, dtype_name
from dist_tiedsave.core.tensors import Conversion, TensorSet, TensorSpec


@dataclass(frozen=True, eq=False)
class Entry:
    tensor: TensorSpec
    offset: int


@dataclass(frozen=True, eq=False)
class File:
    name: str
    entries: tuple[Entry, ...]
    set: TensorSet

    @property
    def nbytes(self) -> int:
        return self.entries[-1].offset + self.entries[-1].tensor.nbytes if self.entries else 0


@dataclass(frozen=True)
class Plan:
    sets: tuple[TensorSet, ...]
    files: tuple[File, ...]

    @property
    def nbytes(self) -> int:
        return sum(file.nbytes for file in self.files)

    def sources(self) -> Iterator[TensorSpec]:
        """The live tensors that are read: those written as they are, and the inputs of conversions."""
        seen = set()
        for file in self.files:
            for entry in file.entries:
                conversion = entry.tensor.conversion
                if conversion is None:
                    yield entry.tensor
                elif conversion not in seen:
                    seen.add(conversion)
                    yield from conversion.inputs.values()

    @functools.cached_property
    def groups(self) -> dict[Hashable, int | None]:
        """This rank's part in each group of ranks, in an order that is the same on all ranks."""
        return dict(sharded.index for tensor in self.sources() if (sharded := tensor.sharded))

    def outline(self) -> dict[str, str]:
        """What must be equal on all ranks, in words that can go into a message."""
        number = {group: index for index, group in enumerate(self.groups)}
        lines = {f"{s.stem}: {alias}": f"an alias of {kept}" for s in self.sets for alias, kept in s.ties.items()}
        for file in self.files:
            for tensor in (entry.tensor for entry in file.entries):
                lines[f"{file.set.stem}: {tensor.name}"] = f"{dtype_name(tensor.dtype)} {tensor.shape}"
        for tensor in self.sources():
            fact = f"the parts of {tensor.name}"
            sharded = tensor.sharded
            parts = f"{sharded.sharding} in group {number[sharded.index.group]}" if sharded else "whole"
            lines[fact] = f"{lines[fact]}, {parts}" if fact in lines else parts  # several models may share a name
        return lines

    def with_sources(self, change: Callable[[TensorSpec], TensorSpec]) -> Plan:
        """The same plan, reading from other memory."""
        # What is one object here stays one, since suppliers are told by the object.
        once = functools.cache(change)

        @functools.cache
        def converted(old: Conversion[TensorSpec]) -> Conversion[TensorSpec]:
            return Conversion({name: once(source) for name, source in old.inputs.items()}, old.run)

        def moved(tensor: TensorSpec) -> TensorSpec:
            return tensor.but(conversion=converted(tensor.conversion)) if tensor.conversion else once(tensor)

        files = (replace(f, entries=tuple(Entry(moved(e.tensor), e.offset) for e in f.entries)) for f in self.files)
        return Plan(self.sets, tuple(files))


def make_plan(sets: Sequence[TensorSet], max_shard_size: int) -> Plan:
    files = []
    for tensor_set in sets:
        tensors = list(map(without_conversion, _ordered(join_chains(tensor_set.tensors))))
        shards = _split(tensors, max_shard_size if tensor_set.splittable else None)
        for name, shard in zip(shard_files(tensor_set.stem, len(shards)), shards, strict=True):
            files.append(File(name, lay_out(shard), tensor_set))
    plan = Plan(tuple(sets), tuple(files))
    for tensor in plan.sources():
        assert not tensor.share, "the ranks have not joined their shares"
        check(tensor)
    return plan


def lay_out(tensors: Iterable[TensorSpec]) -> tuple[Entry, ...]:
    """Packs tensors with no holes. The widest elements go first, which leaves every tensor aligned."""
    entries, offset = [], 0
    for tensor in sorted(tensors, key=lambda tensor: -tensor.dtype.itemsize):
        entries.append(Entry(tensor, offset))
        offset += tensor.nbytes
    return tuple(entries)


def check(tensor: TensorSpec) -> None:
    """Refuses a tensor unless its pieces, over all ranks, cover it exactly once."""
    placement, name = tensor.placement, tensor.name
    if isinstance(placement, Unrecognised):
        placement.refuse(name)
    if dtype_name(tensor.dtype) not in DTYPES:
        raise UnsupportedError(f"{name} is {tensor.dtype}, which safetensors cannot hold.", remedy="Cast it first.")
    if dtype_name(tensor.dtype) == FP4 and not tensor.shape:
        raise UnsupportedError(
            f"{name} is an fp4 scalar, which safetensors cannot hold.", remedy="Give it a dimension."
        )
    if name == "__metadata__":
        raise UnsupportedError("safetensors reserves the name __metadata__.", remedy="Give the tensor another.")
    spans = [piece.span for piece in tensor.pieces]
    if isinstance(placement, Share):
        return
    if isinstance(placement, Replicated):
        fault = tiling_fault(spans, tensor.numel)
    else:
        fault = _sharding_fault(placement, spans)
    if fault:
        raise UnsupportedError(f"{name} with shape {tensor.shape} cannot be put together: {fault}.")


def _sharding_fault(placement: Sharded, spans: list[Span]) -> str | None:
    """The formula must cover the tensor, and this rank's `spans` must be those that the formula gives it."""
    if fault := placement.sharding.fault():
        return fault
    part = placement.index.part
    expected = [] if part is None else list(placement.sharding.spans(part))
    return None if spans == expected else f"this rank holds {spans}, not {expected}"


def find_holders(plan: Plan, parts_by_rank: Sequence[Sequence[int | None]]) -> list[dict[int, int]]:
    """For each of `plan.groups`, the rank that supplies each part: the lowest of those that hold it."""
    holders: list[dict[int, int]] = [{} for _ in parts_by_rank[0]]
    for rank, parts in enumerate(parts_by_rank):
        for holder, part in zip(holders, parts, strict=True):
            if part is not None:
                holder.setdefault(part, rank)
    by_group = dict(zip(plan.groups, holders, strict=True))
    for tensor in plan.sources():
        sharded = tensor.sharded
        if sharded is None:
            continue
        needed, held = sharded.sharding.parts, len(by_group[sharded.index.group])
        if held != needed:
            raise UnsupportedError(
                f"{tensor.name} has {needed} parts, but the ranks hold {held}.",
                remedy="Every rank must wrap the model in the same way.",
            )
    return holders


def _ordered(tensors: Iterable[TensorSpec]) -> list[TensorSpec]:
    """By name, since engines keep parameters in different orders. A conversion's outputs stay together."""
    groups: dict[object, list[TensorSpec]] = {}
    for tensor in sorted(tensors, key=lambda tensor: natural(tensor.name)):
        groups.setdefault(tensor.conversion or tensor, []).append(tensor)
    return [tensor for group in groups.values() for tensor in group]


def _split(tensors: list[TensorSpec], limit: int | None) -> list[list[TensorSpec]]:
    shards: list[list[TensorSpec]] = [[]]
    size = 0
    for tensor in tensors:
        if limit is not None and shards[-1] and size + tensor.nbytes > limit:
            shards.append([])
            size = 0
        shards[-1].append(tensor)
        size += tensor.nbytes
    return shards
