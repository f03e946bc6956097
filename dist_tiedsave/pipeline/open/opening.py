"""Opens the weights at a path, for one model."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dist_tiedsave.core.errors import DamagedError, TiedSaveError
from dist_tiedsave.core.names import stem_of_file
from dist_tiedsave.foreign.detect import WeightSource, find_sources
from dist_tiedsave.foreign.read import read_source
from dist_tiedsave.foreign.stock_run import ADAPTER
from dist_tiedsave.layouts.plain import Layout
from dist_tiedsave.pipeline.export.weights import UNLISTED
from dist_tiedsave.pipeline.load.load_plan import stems_in
from dist_tiedsave.pipeline.open.formats import refuse_file, refuse_folder
from dist_tiedsave.pipeline.open.pieces_reader import Pieces, PiecesReader, open_pieces, tensor_set
from dist_tiedsave.pipeline.open.reader import CheckpointReader
from dist_tiedsave.pipeline.open.stored_sets import stems_to_open
from dist_tiedsave.pipeline.open.verifying import open_checkpoint
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import Folder, open_folder
from dist_tiedsave.transfer.team import Team


def open_weights(team: Team, source: Path, layout: Layout) -> CheckpointReader:
    """Safetensors where there are any, and otherwise any format that the command line reads. Collective."""
    wanted = stems_in("", layout)
    is_file = team.lead(lambda: disk.is_file(source))
    if other := team.lead(lambda: _in_another_format(source, layout)):
        return _open_other(team, other)
    # An index stands for its shards, and so picks one variant among several.
    named = (source.stem if source.suffix == ".safetensors" else stem_of_file(source.name)) or ""
    if is_file and (not named or len(wanted) > 1):
        refuse_file(source)

    def present(folder: Folder) -> list[str]:
        stems = [named] if is_file else stems_to_open(folder, layout)
        if absent := [stem for stem in stems if not folder.has_set(stem)]:
            refuse_folder(folder, absent[0])
        if folder.manifest and UNLISTED in folder.manifest.sets and not is_file:
            return [*stems, UNLISTED]
        return stems

    opened = open_checkpoint(team, source.parent if is_file else source, present)
    if is_file:
        return replace(opened, listings={wanted[0]: opened.listings[named]})
    return opened


def open_engines_copy(team: Team, source: Path, opened: CheckpointReader) -> CheckpointReader | None:
    """An engine's own files beside the weights that stock code saved, which are the ones that tend to be broken.

    None if there are none that can be read. Collective.
    """
    if opened.manifest:
        return None
    others = team.lead(lambda: [found for found in _sources_at(source) if found.kind != "safetensors"])
    unopened = others[1:] if isinstance(opened, PiecesReader) else others
    other = next((found for found in unopened if found.is_engines), None)
    result = other and open_pieces(team, other.root, lambda: _read(other))
    return result[0] if isinstance(result, tuple) else None


def _in_another_format(path: Path, layout: Layout) -> WeightSource | None:
    if disk.is_folder(path):
        folder = open_folder(path)
        if all(map(folder.has_set, stems_to_open(folder, layout))):
            return None
    return next((found for found in _sources_at(path) if found.kind != "safetensors"), None)


def _sources_at(path: Path) -> list[WeightSource]:
    """Where there are none, the caller can say better than the command line what this model needs."""
    with suppress(TiedSaveError):
        return find_sources(path)
    return []


def _open_other(team: Team, source: WeightSource) -> CheckpointReader:
    result = open_pieces(team, source.root, lambda: _read(source))
    if isinstance(result, TiedSaveError):
        raise result
    reader = result[0]
    # On the lower rungs, stock code's files are part of one of our checkpoints.
    if reader.manifest:
        read = {name for listing in reader.listings.values() for name in listing.files}
        checks = reader.source.checks({}, sorted(read))
        for check, crc in zip(checks, reader.checksums(team, [check.extent for check in checks]), strict=True):
            if crc != check.crc32:
                raise DamagedError(check.failure(reader.source))
    return reader


def _read(source: WeightSource) -> Pieces[None]:
    """The files do not say whether their names are those of a state dict or of an adapter's file."""
    checkpoint = read_source(source, lazy=True)
    return Pieces([tensor_set(stem, checkpoint) for stem in ("model", ADAPTER)], checkpoint.files, None)
