"""After a commit: a copy for each node under save_on_each_node, and then pruning and thinning old checkpoints."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from dist_tiedsave.core.errors import BucketError, StorageError, as_ours
from dist_tiedsave.format.manifest import Manifest
from dist_tiedsave.pipeline.download import download
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.commit import Staging, staging
from dist_tiedsave.storage.folder import Folder, Reader, open_folder, open_leniently
from dist_tiedsave.storage.obsolete import obsolete_files
from dist_tiedsave.storage.pruning import clear_dead_saves, delete_checkpoint, over_the_limit, own_checkpoints
from dist_tiedsave.storage.series import Series, checkpoint_at
from dist_tiedsave.storage.thinning import thin_older
from dist_tiedsave.transfer.scatter import Fetcher, asking, serve
from dist_tiedsave.transfer.team import Team

LATEST = "latest"


@dataclass(frozen=True)
class Aftercare:
    # None unless each node is to have a copy. It is then true on one rank of each node.
    leads_node: bool | None = None
    # The numbered checkpoints of which `limit` are kept, with those in `keep` among them.
    series: Series | None = None
    limit: int | None = None
    keep: Collection[Path] = ()
    # DeepSpeed's file that names the newest checkpoint, and the tag to put into it.
    latest: tuple[Path, str] | None = None
    # How many of the series keep their optimizer state.
    keep_state: int | None = None


def copy_and_prune(team: Team, path: Path, timeout: float, aftercare: Aftercare) -> None:
    """Collective."""
    if disk.in_bucket(path):
        aftercare = replace(aftercare, leads_node=None)  # all nodes have the one copy
    if aftercare.leads_node is not None and team.size > 1:
        with _after_commit_of(path):
            _mirror(team, path, timeout, leads_node=aftercare.leads_node)
    if aftercare.series or aftercare.latest:
        prune(team, path, timeout, aftercare)


def prune(team: Team, path: Path, timeout: float, aftercare: Aftercare) -> None:
    """Rank 0 goes first, since the other nodes may share its disk. Collective."""

    def take_turn(*, is_mine: bool) -> None:
        if is_mine:
            with _after_commit_of(path), team.waiting_for_disk():
                _tidy(team, path, timeout, aftercare)
        team.barrier()

    take_turn(is_mine=team.rank == 0)
    take_turn(is_mine=team.rank > 0 and bool(aftercare.leads_node))


@contextmanager
def _after_commit_of(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, BucketError) as error:
        failure = StorageError(f"{path} is saved, but copying it or deleting older ones failed. {as_ours(error)}")
        failure.errno = getattr(error, "errno", None)
        raise failure from error


def _tidy(team: Team, path: Path, timeout: float, aftercare: Aftercare) -> None:
    if aftercare.latest:
        file, tag = aftercare.latest
        disk.replace_file(file, tag.encode())
    if aftercare.series is None:
        return
    clear_dead_saves(aftercare.series, path, team.tick)
    current = checkpoint_at(path)
    if not (current and current.lineage and (aftercare.limit or aftercare.keep_state or current.is_non_finite)):
        return
    own = own_checkpoints(aftercare.series, current.lineage)
    for checkpoint in over_the_limit(own, current, aftercare.limit, aftercare.keep):
        delete_checkpoint(checkpoint.path, team.tick)
        own.remove(checkpoint)
    if aftercare.keep_state and not current.is_non_finite:
        thin_older(own, aftercare.keep_state, timeout)


def _mirror(team: Team, path: Path, timeout: float, *, leads_node: bool) -> None:
    """Nodes go one at a time, since some may share a disk and the second then has nothing to do. Collective."""

    def survey() -> tuple[Folder, list[tuple[str, int]]]:
        folder = open_folder(path)
        assert folder.manifest
        return folder, [(name, disk.size_of(folder.locate(name))) for name in folder.manifest.files]

    source, files = team.lead(survey)
    manifest = source.manifest
    assert manifest
    leaders = team.decide(leads_node, lambda leads: [rank for rank, leading in enumerate(leads) if leading and rank])
    team.connect(leaders if team.rank == 0 else ())
    for rank in leaders:
        if team.rank == 0:
            serve(team, [rank], lambda: Reader(source))
        elif team.rank == rank:
            with asking(team, 0) as fetcher:
                if open_leniently(path).id != manifest.id:
                    _copy_here(team, fetcher, path, files, manifest, timeout)
        team.barrier()


def _copy_here(
    team: Team, fetcher: Fetcher, path: Path, files: list[tuple[str, int]], manifest: Manifest, timeout: float
) -> None:
    with ExitStack() as stack:
        with team.waiting_for_disk():
            staged = stack.enter_context(staging(path, timeout, manifest.id))
        download(fetcher, files, staged.folder)
        for name, _ in files:
            with team.waiting_for_disk():
                disk.sync(staged.folder / name)
        with team.waiting_for_disk():
            staged.commit(replace(manifest, replaces=[]), timeout, _over_this_nodes_files)


def _over_this_nodes_files(manifest: Manifest, staged: Staging) -> Manifest:
    """This node's folder may hold other files than rank 0's did."""
    partial = [stem for stem in manifest.sets if Folder(staged.folder, manifest).listing(stem).partial]
    obsolete = obsolete_files(open_leniently(staged.target), manifest, None, partial)
    return replace(manifest, replaces=sorted(obsolete - manifest.files.keys()))
