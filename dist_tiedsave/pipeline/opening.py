"""Opens the weights at a path, for one model."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from dist_tiedsave.layouts.plain import Layout
from dist_tiedsave.pipeline.formats import refuse_file, refuse_folder
from dist_tiedsave.pipeline.load import stems_in
from dist_tiedsave.pipeline.reader import CheckpointReader, open_checkpoint
from dist_tiedsave.pipeline.weights import UNLISTED
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import Folder
from dist_tiedsave.transfer.team import Team


def open_weights(team: Team, source: Path, layout: Layout) -> CheckpointReader:
    """Collective."""
    wanted = stems_in("", layout)
    is_file = team.lead(lambda: disk.is_file(source))
    if is_file and (source.suffix != ".safetensors" or len(wanted) > 1):
        refuse_file(source)
    stems = [source.stem] if is_file else wanted

    def present(folder: Folder) -> list[str]:
        if absent := [stem for stem in stems if not folder.has_set(stem)]:
            refuse_folder(folder, absent[0])
        if folder.manifest and UNLISTED in folder.manifest.sets and not is_file:
            return [*stems, UNLISTED]
        return stems

    opened = open_checkpoint(team, source.parent if is_file else source, present)
    if is_file:
        return replace(opened, listings={wanted[0]: opened.listings[source.stem]})
    return opened
