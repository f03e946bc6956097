"""A checkpoint in a bucket, opened by a team. Each rank downloads its share, and the ranks serve one another."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from dist_tiedsave.core.stored import Listing
from dist_tiedsave.pipeline.open.reader import CheckpointReader
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.checksums import Extent
from dist_tiedsave.storage.folder import Check, Folder, Reader
from dist_tiedsave.storage.spool import Spool
from dist_tiedsave.storage.watch import Watch
from dist_tiedsave.transfer.exchange import Held, exchanging
from dist_tiedsave.transfer.scatter import Fetcher
from dist_tiedsave.transfer.team import Team


@dataclass(frozen=True, kw_only=True)
class BucketReader(CheckpointReader):
    """Files that are in no spool, such as those of a stock checkpoint, are read by the rank that needs them."""

    spool: Spool

    @contextmanager
    def fetcher(self, team: Team) -> Iterator[Fetcher]:
        spool = self.spool

        def locate(file: str, offset: int, nbytes: int) -> Iterable[Held]:
            return spool.stretches(file, offset, nbytes) if file in spool.sizes else [(team.rank, file, offset, nbytes)]

        with Reader(self.source) as from_bucket:

            def read_own(file: str, offset: int, into: memoryview) -> None:
                (spool.read_into if file in spool.sizes else from_bucket)(file, offset, into)

            with exchanging(team, locate, read_own) as fetcher:
                yield fetcher

    def checksums(self, team: Team, extents: Sequence[Extent]) -> list[int]:
        if all(extent.file in self.spool.sizes for extent in extents):
            return team.xor(self.spool.sums(extents, team.tick))
        return super().checksums(team, extents)

    def release(self) -> None:
        self.spool.close()


def spooled(
    team: Team,
    folder: Folder,
    listings: dict[str, Listing],
    files: Sequence[str],
    checks: Sequence[Check],
    watch: Watch | None,
) -> BucketReader:
    """Downloads `files`. Collective."""

    def sizes() -> dict[str, int]:
        with disk.cached_listing(folder.path):
            # One that has no checksum may be absent.
            return {name: found.size for name in files if (found := disk.version(folder.locate(name)))}

    spool = Spool(team.lead(sizes), team.rank, team.size)
    spool.download(folder, team.tick)
    return BucketReader(folder, listings, folder, tuple(range(team.size)), (), tuple(checks), watch, spool=spool)
