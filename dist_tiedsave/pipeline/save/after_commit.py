"""What follows a commit: each node may take a copy, and old checkpoints are deleted or lose their optimizer state."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from dist_tiedsave.core.errors import BucketError, StorageError, as_ours
from dist_tiedsave.format.manifest import Manifest
from dist_tiedsave.pipeline.open.download import download
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.commit.obsolete import obsolete_files
from dist_tiedsave.storage.commit.staging import Staging, staging
from dist_tiedsave.storage.folder import Folder, Reader, open_folder, open_leniently
from dist_tiedsave.storage.pruning import (
    clear_dead_saves,
    delete_checkpoint,
    drop_older_state,
    over_the_limit,
    own_checkpoints,
)
from dist_tiedsave.storage.series import Checkpoint, Series, checkpoint_at
from dist_tiedsave.transfer.scatter import Fetcher, asking, serve
from dist_tiedsave.transfer.team import Team


@dataclass(frozen=True)
class AfterCommit:
    # It is None unless each node is to have a copy. It is then true on one rank of each node.
    leads_node: bool | None = None
    # The numbered checkpoints of which `limit` are kept, with those in `keep` among them.
    series: Series | None = None
    limit: int | None = None
    keep: Collection[Path] = ()
    # DeepSpeed's file that names the newest checkpoint, and the tag to put into it.
    latest: tuple[Path, str] | None = None
    # How many of the series keep their optimizer state.
    keep_state: int | None = None
    # Those whose step is a multiple of this stay, and do not count against the limit.
    keep_every: int | None = None
    # Old checkpoints that an earlier save has read, and that stay as they are. To read them all takes long in a bucket.
    settled: dict[Path, Checkpoint] = field(default_factory=dict, compare=False)


def copy_and_prune(team: Team, path: Path, timeout: float, after_commit: AfterCommit) -> None:
    """Does all that `after_commit` asks for. Collective."""
    if disk.traits(path).is_global:
        after_commit = replace(after_commit, leads_node=None)  # all nodes have the one copy
    if after_commit.leads_node is not None and team.size > 1:
        with _after_commit_of(path):
            _copy_to_each_node(team, path, timeout, leads_node=after_commit.leads_node)
    if after_commit.series or after_commit.latest:
        prune(team, path, timeout, after_commit)


def prune(team: Team, path: Path, timeout: float, after_commit: AfterCommit) -> None:
    """Rank 0 goes first, since the other nodes may share its disk. Collective."""

    def prune_this_node() -> None:
        with _after_commit_of(path), team.waiting_for_disk():
            _prune(team, path, timeout, after_commit)

    if team.rank == 0:
        prune_this_node()
    team.barrier()
    if team.rank > 0 and after_commit.leads_node:
        prune_this_node()
    team.barrier()


@contextmanager
def _after_commit_of(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, BucketError) as error:
        failure = StorageError(f"{path} is saved, but copying it or deleting older ones failed. {as_ours(error)}")
        failure.errno = getattr(error, "errno", None)
        raise failure from error


def _prune(team: Team, path: Path, timeout: float, after_commit: AfterCommit) -> None:
    if after_commit.latest:
        file, tag = after_commit.latest
        disk.replace_file(file, tag.encode())
    if after_commit.series is None:
        return
    settled = after_commit.settled
    settled.pop(path, None)
    clear_dead_saves(after_commit.series, path, team.tick, settled)
    current = checkpoint_at(path)
    if current is None or not current.lineage:
        return
    if not (after_commit.limit or after_commit.keep_state or current.is_non_finite):
        return
    own = own_checkpoints(after_commit.series, current.lineage, settled)
    for checkpoint in over_the_limit(own, current, after_commit.limit, after_commit.keep, after_commit.keep_every):
        if settled.pop(checkpoint.path, None) is None or checkpoint_at(checkpoint.path) == checkpoint:
            delete_checkpoint(checkpoint.path, team.tick)
        own.remove(checkpoint)
    if after_commit.keep_state and not current.is_non_finite:
        drop_older_state([c for c in own if c.path not in settled], after_commit.keep_state, timeout)
    for checkpoint in own:
        is_spared = checkpoint.is_milestone(after_commit.keep_every) and not after_commit.keep_state
        if checkpoint.is_state_dropped or is_spared:
            settled[checkpoint.path] = checkpoint


def _copy_to_each_node(team: Team, path: Path, timeout: float, *, leads_node: bool) -> None:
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
            staged.commit(replace(manifest, replaces=[]), timeout, _reconcile_on_this_node)


def _reconcile_on_this_node(manifest: Manifest, staged: Staging) -> Manifest:
    """This node's folder may hold other files than rank 0's did."""
    partial = [stem for stem in manifest.sets if Folder(staged.folder, manifest).listing(stem).partial]
    obsolete = obsolete_files(open_leniently(staged.target), manifest, partial)
    return replace(manifest, replaces=sorted(obsolete - manifest.files.keys()))
