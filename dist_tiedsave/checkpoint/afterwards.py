"""After a commit: a copy for each node under save_on_each_node, and then the pruning of old checkpoints."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dist_tiedsave.checkpoint.contents import Contents
from dist_tiedsave.checkpoint.draft import download
from dist_tiedsave.checkpoint.record import over_earlier
from dist_tiedsave.core.errors import DamagedError, TiedSaveError, as_ours
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.commit import staging
from dist_tiedsave.storage.folder import Folder, Reader, open_folder
from dist_tiedsave.storage.series import Series
from dist_tiedsave.transfer.scatter import asking, serve
from dist_tiedsave.transfer.team import Team


def copy_and_prune(
    team: Team,
    path: Path,
    timeout: float,
    leads_node: bool | None,
    series: Series | None = None,
    limit: int | None = None,
    spare: Collection[Path] = (),
) -> None:
    """`leads_node` is None unless each node is to have a copy. Collective."""
    try:
        if leads_node is not None and team.size > 1:
            _mirror(team, path, timeout, leads_node=leads_node)
        # Rank 0 goes first, since the others may share its disk.
        for is_turn in (team.rank == 0, team.rank > 0 and leads_node) if series else ():
            if series and is_turn:
                series.prune(path, limit, spare, team.tick)
            team.barrier()
    except OSError as error:
        raise TiedSaveError(
            f"{path} is saved, but copying it or deleting older ones failed. {as_ours(error)}"
        ) from error


def _mirror(team: Team, path: Path, timeout: float, *, leads_node: bool) -> None:
    """Nodes go one at a time, since some may share a disk and the second then has nothing to do. Collective."""

    def survey() -> tuple[Folder, list[tuple[str, int]]]:
        folder = open_folder(path)
        assert folder.manifest
        return folder, [(name, folder.locate(name).stat().st_size) for name in folder.manifest.files]

    source, files = team.lead(survey)
    manifest = source.manifest
    assert manifest
    leaders = team.decide(leads_node, lambda leads: [rank for rank, leading in enumerate(leads) if leading and rank])
    for rank in leaders:
        if team.rank == 0:
            serve(team, [rank], lambda: Reader(source))
        elif team.rank == rank:
            with asking(team, 0) as fetcher:
                if not _has(path, manifest.id):
                    with staging(path, timeout) as staged:
                        download(fetcher, files, staged.folder)
                        for name, _ in files:
                            disk.sync(staged.folder / name)
                        replaces = over_earlier(manifest, Contents(), path).replaces
                        staged.commit(replace(manifest, replaces=replaces))
        team.barrier()


def _has(path: Path, checkpoint_id: str) -> bool:
    with suppress(DamagedError):
        manifest = open_folder(path).manifest
        return manifest is not None and manifest.id == checkpoint_id
    return False
