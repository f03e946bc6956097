"""A source of `consolidate` or `repair`: opened, checked against its checksums, and given its master weights."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dist_tiedsave.core.errors import DamagedError
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.foreign.adapters import Adapter
from dist_tiedsave.foreign.checkpoint import Checkpoint
from dist_tiedsave.foreign.detect import WeightSource
from dist_tiedsave.foreign.findings import Finding
from dist_tiedsave.foreign.read import master_stems, our_masters, read_safetensors, read_source, wrong_checksums
from dist_tiedsave.foreign.shards import survey
from dist_tiedsave.offline.examine import Examined, examine
from dist_tiedsave.pipeline.progress import progress_bar
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import Folder, open_folder, open_leniently


@dataclass(frozen=True)
class OpenSource:
    """One source, opened and checked against its checksums."""

    source: WeightSource
    checkpoint: Checkpoint
    findings: list[Finding]
    masters: dict[str, TensorSpec]
    # An engine's own files beside it.
    elsewhere: str = ""


@dataclass(frozen=True)
class Output:
    """One model to write: the only one, or a module of a sentence-transformers model."""

    # Where it goes in the output, and where its configs and tokenizer are.
    folder: str
    side_folders: list[Path]
    config: dict[str, Any] | None
    examined: Examined
    stem: str
    # sentence-transformers' own modules read a single file.
    splittable: bool = True
    # Set for an adapter that had no file of its own.
    adapter: Adapter | None = None


def open_source(source: WeightSource, wide: bool) -> OpenSource:
    """With `wide`, the output is in fp32 or more, so the master weights are read too."""
    if source.kind == "safetensors":
        shards = survey(source)
        folder, listing = shards.folder, shards.require()
        read = OpenSource(
            source, read_safetensors(folder, listing), shards.findings, our_masters(folder) if wide else {}
        )
    else:
        read = OpenSource(source, read_source(source, masters=wide), [], {})
    _require_checksums(read.checkpoint, source, wide)
    return read


def files_at_root(folder: Path, is_wanted: Callable[[str], object]) -> dict[str, Path]:
    """Where each wanted file lies, by its name. Those of an interrupted commit may still be in its staging folder."""
    opened = open_folder(folder)
    names = {*disk.names_in(folder), *(opened.manifest.files if opened.manifest else ())}
    paths = {name: opened.locate(name) for name in names if "/" not in name and is_wanted(name)}
    return {name: path for name, path in paths.items() if disk.is_file(path)}


def examine_part(
    read: OpenSource,
    checkpoint: Checkpoint,
    config: dict[str, Any] | None,
    masters: dict[str, TensorSpec],
    never_built: Sequence[str] = (),
) -> Examined:
    examined = examine(checkpoint, config, elsewhere=read.elsewhere, never_built=never_built)
    return _with_masters(examined, masters) if masters else examined


def require_checksums_inside(root: Path, subfolder: str, checkpoint: Checkpoint) -> None:
    """Checks the weights in a subfolder, which the manifest at the root lists."""
    folder = open_leniently(root)
    if folder.manifest:
        _require_intact(folder, [s for s in folder.manifest.sets if posixpath.dirname(s) == subfolder], checkpoint)


def _require_checksums(checkpoint: Checkpoint, source: WeightSource, wide: bool) -> None:
    """The output gets checksums of its own, which must not vouch for damaged bytes."""
    folder = open_leniently(source.root)
    if folder.manifest is None or source.file:
        return
    stems = [source.stem, *(master_stems(folder) if wide else ())] if source.stem in folder.manifest.sets else []
    _require_intact(folder, stems, checkpoint)


def _require_intact(folder: Folder, stems: list[str], checkpoint: Checkpoint) -> None:
    # The weights that stock code wrote into one of our checkpoints are in no set.
    others = [name for name in folder.other_files() if folder.locate(name) in checkpoint.files]
    folder.check_sizes(others)
    with progress_bar("Checksums", sum(map(disk.size_of, checkpoint.files)), None) as progress:
        if wrong := wrong_checksums(folder, stems, others, progress):
            raise DamagedError(f"{folder.path}: {wrong[0].problem} {wrong[0].remedy}")


def _with_masters(examined: Examined, masters: dict[str, TensorSpec]) -> Examined:
    """Puts in the master weights. They have the names in memory, so one may replace the parts of a fused tensor."""
    ties, others = [], examined.others
    for tie in examined.ties:
        master = next((masters[tensor.name] for tensor in tie if tensor.name in masters), None)
        ties.append([replace(tensor, pieces=master.pieces) for tensor in tie] if master else tie)
    if examined.architecture:
        sources, _ = examined.architecture.sources({tensor.name: tensor for tensor in others})
        fused = {name: source for name, source in sources.items() if name in masters and hasattr(source, "conversion")}
        ties += [[replace(masters[name], name=name)] for name in fused]
        parts = {part for source in fused.values() for part in source.conversion.inputs}
        others = [tensor for tensor in others if tensor.name not in parts]
    return replace(examined, ties=ties, others=others)
