"""What one save has planned, kept for the next.

It holds names and numbers, and no tensor. Each save describes the live tensors anew, so memory that has moved is never
read, and memory that training has freed is not kept alive. That description's fingerprint says if the plan still holds.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from dist_tiedsave.core.conversions import join_chains, without_conversion
from dist_tiedsave.core.placement import Sharded
from dist_tiedsave.core.plan import Entry, File, Plan, make_plan
from dist_tiedsave.core.tensors import Conversion, TensorSet, TensorSpec
from dist_tiedsave.format.header import encode_header
from dist_tiedsave.transfer.team import Team


class _KeptFile(NamedTuple):
    name: str
    set_number: int
    # Each tensor's offset by its name, in the order of the file.
    offsets: dict[str, int]


class Headers:
    """The headers of one plan's files. Each is encoded once."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._by_name: dict[str, bytes] = {}

    def of(self, file: File) -> bytes:
        if file.name not in self._names:
            return encode_header(file)
        if file.name not in self._by_name:
            self._by_name[file.name] = encode_header(file)
        return self._by_name[file.name]


class _Kept(NamedTuple):
    fingerprint: list[object]
    files: list[_KeptFile]
    # The digest of the plan's outline.
    digest: str
    headers: Headers


class KeptPlan:
    def __init__(self) -> None:
        self._last: _Kept | None = None

    def agreed(self, team: Team, sets: Sequence[TensorSet], max_shard_size: int) -> tuple[Plan, Headers]:
        """The plan for `sets`, which is the same on all ranks. Collective."""
        fingerprint, kept = _Fingerprint(max_shard_size), self._last
        tensors = [fingerprint.add(tensor_set) for tensor_set in sets]
        if kept and kept.fingerprint == fingerprint.facts:
            plan = Plan(tuple(sets), tuple(_filled(file, sets, tensors) for file in kept.files))
        else:
            plan = make_plan(sets, max_shard_size)
            kept = self._last = _keep(plan, fingerprint.facts)
        if not team.same(kept.digest):
            team.agree(plan.outline())
        return plan, kept.headers


def _keep(plan: Plan, fingerprint: list[object]) -> _Kept:
    numbers = {id(tensor_set): number for number, tensor_set in enumerate(plan.sets)}
    files = [
        _KeptFile(file.name, numbers[id(file.set)], {entry.tensor.name: entry.offset for entry in file.entries})
        for file in plan.files
    ]
    digest = hashlib.sha256(json.dumps(plan.outline(), sort_keys=True).encode()).hexdigest()
    return _Kept(fingerprint, files, digest, Headers({file.name for file in files}))


def _filled(file: _KeptFile, sets: Sequence[TensorSet], tensors: Sequence[dict[str, TensorSpec]]) -> File:
    by_name = tensors[file.set_number]
    entries = tuple(Entry(by_name[name], offset) for name, offset in file.offsets.items())
    return File(file.name, entries, sets[file.set_number])


class _Fingerprint:
    """All that `make_plan`, its checks and the headers depend on. It is compared whole, and not hashed."""

    def __init__(self, max_shard_size: int) -> None:
        self.facts: list[object] = [max_shard_size]
        # Groups of ranks and conversions are new objects each time, so they count by the order in which they come.
        self._numbers: dict[Hashable, int] = {}

    def add(self, tensor_set: TensorSet) -> dict[str, TensorSpec]:
        """Returns its tensors as a plan has them, by name."""
        options = dict(tensor_set.metadata), tensor_set.splittable, tensor_set.partial
        self.facts.append((tensor_set.stem, dict(tensor_set.ties), options))
        planned = {}
        for given in join_chains(tensor_set.tensors):
            tensor = planned[given.name] = without_conversion(given)
            self._add_tensor(tensor)
            if given.conversion:
                self._add_conversion(given.conversion, is_run=tensor.conversion is not None)
        return planned

    def _add_tensor(self, tensor: TensorSpec) -> None:
        placement: object = tensor.placement
        if isinstance(placement, Sharded):
            placement = placement.sharding, self._number(placement.index.group), placement.index.part
        self.facts.append(
            (tensor.name, tensor.dtype, tensor.shape, placement, *[piece.span for piece in tensor.pieces])
        )

    def _add_conversion(self, conversion: Conversion[TensorSpec], *, is_run: bool) -> None:
        is_new = conversion not in self._numbers
        self.facts.append((self._number(conversion), is_run))
        if is_new:
            for tensor in conversion.inputs.values():
                self._add_tensor(tensor)

    def _number(self, thing: Hashable) -> int:
        return self._numbers.setdefault(thing, len(self._numbers))
