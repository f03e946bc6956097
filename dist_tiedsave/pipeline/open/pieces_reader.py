"""Another tool's checkpoint, opened as if it were ours, so that it goes through the one load path.

Each tensor is presented as a file of its own. Reading a range of that reads only the pieces that overlap the range.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

import torch

from dist_tiedsave.core import views
from dist_tiedsave.core.errors import TiedSaveError
from dist_tiedsave.core.plan import check
from dist_tiedsave.core.stored import Listing, Stored, dtype_name
from dist_tiedsave.core.tensors import TensorSet, TensorSpec
from dist_tiedsave.core.ties import find_ties
from dist_tiedsave.foreign.checkpoint import Checkpoint
from dist_tiedsave.pipeline.open.reader import CheckpointReader, Unusable
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import Reader, open_leniently
from dist_tiedsave.storage.watch import Watch, fingerprint
from dist_tiedsave.transfer.scatter import ReadInto
from dist_tiedsave.transfer.team import Team

T = TypeVar("T")


@dataclass(frozen=True)
class Pieces(Generic[T]):
    """What one rank has made of the files."""

    sets: Sequence[TensorSet]
    files: Sequence[Path]
    # Whatever else all ranks need to know. It is pickled.
    facts: T


@dataclass(frozen=True)
class PiecesReader(CheckpointReader):
    # By the name of the file that each is presented as. It is empty on a rank that cannot see the folder.
    tensors: Mapping[str, TensorSpec] = field(default_factory=dict)

    @contextmanager
    def open_reader(self) -> Iterator[ReadInto]:
        assert self.folder
        with Reader(self.folder) as read_file:

            def read_into(name: str, offset: int, into: memoryview) -> None:
                if name in self.tensors:
                    _read_bytes(self.tensors[name], offset, into)
                else:
                    read_file(name, offset, into)

            yield read_into


def tensor_set(stem: str, checkpoint: Checkpoint) -> TensorSet:
    ties = find_ties(checkpoint.tensors.values())
    aliases = {tensor.name: tie[0].name for tie in ties for tensor in tie[1:]}
    return TensorSet(stem, tuple(tie[0] for tie in ties), aliases, partial=checkpoint.partial)


def open_pieces(
    team: Team, root: Path, read: Callable[[], Pieces[T]]
) -> tuple[PiecesReader, T] | Unusable[TiedSaveError]:
    """`read` runs on rank 0, and then on each rank that sees the very same files. Collective."""
    own: list[Pieces[T]] = []

    def survey() -> tuple[dict[str, Listing], list[str], T] | Unusable[TiedSaveError]:
        try:
            with team.foreign_reads():
                own.append(read())
            names = sorted({str(path.relative_to(root)) for path in own[0].files})
            return {each.stem: _listing(each, names) for each in own[0].sets}, names, own[0].facts
        except TiedSaveError as error:
            return Unusable(error)

    surveyed = team.lead(survey)
    if isinstance(surveyed, Unusable):
        return surveyed
    listings, names, facts = surveyed
    source = team.lead(lambda: open_leniently(root))
    watch = Watch(source, names) if team.rank == 0 else None
    # From a remote store, each rank that read the files would download all of them.
    copy = team.rank if disk.traits(root).is_remote else _fingerprint(root, names)
    peers: tuple[int, ...] = team.decide(copy, lambda all_: tuple(r for r, c in enumerate(all_) if c == all_[0]))
    served = tuple(rank for rank in range(team.size) if rank not in peers)
    if team.rank not in peers:
        team.barrier()
        return PiecesReader(source, listings, None, (), served), facts

    with team.foreign_reads():
        pieces = own[0] if own else read()
    tensors = {_file_name(each, tensor): tensor for each in pieces.sets for tensor in each.tensors}
    # A piece that is looked up late may turn out to be malformed, which must show before anything is loaded.
    for piece in [piece for t in tensors.values() for piece in t.pieces][peers.index(team.rank) :: len(peers)]:
        piece.data  # noqa: B018
        team.tick()
    team.barrier()
    return PiecesReader(source, listings, source, peers, served, watch=watch, tensors=tensors), facts


def _file_name(owner: TensorSet, tensor: TensorSpec) -> str:
    return f"{owner.stem}:{tensor.name}"


def _listing(owner: TensorSet, files: Sequence[str]) -> Listing:
    for tensor in owner.tensors:
        check(tensor)
    stored = {
        t.name: Stored(t.name, dtype_name(t.dtype), tuple(t.shape), _file_name(owner, t), 0) for t in owner.tensors
    }
    return Listing(stored, dict(owner.ties), tuple(files), owner.partial)


def _fingerprint(root: Path, names: Sequence[str]) -> object:
    """Something that is equal on ranks that see the very same files."""
    if not all(disk.is_file(root / name) for name in names) or not disk.is_folder(root):
        return None
    return fingerprint(root, [root / name for name in names])


def _read_bytes(tensor: TensorSpec, offset: int, into: memoryview) -> None:
    size = tensor.dtype.itemsize
    low, before = divmod(offset, size)
    data = views.read(tensor, low, -(-(offset + len(into)) // size)).view(torch.uint8)
    into[:] = views.memory(data)[before : before + len(into)]
