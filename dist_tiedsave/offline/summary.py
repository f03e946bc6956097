"""`dist-tiedsave inspect`. For safetensors it reads headers alone, and does not import torch."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from dist_tiedsave.core.errors import DamagedError
from dist_tiedsave.core.stored import dtype_name
from dist_tiedsave.offline.detect import TITLES, WeightSource, find_sources
from dist_tiedsave.offline.shards import survey
from dist_tiedsave.offline.unchanged import unchanged
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import Folder, open_folder
from dist_tiedsave.storage.records import parse_run_state


@dataclass(frozen=True)
class Resumes:
    """These fields of the checkpoint's RunState."""

    engine: str
    ranks: int
    optimizers: int
    native: str | None


@dataclass
class Summary:
    path: str
    format: str
    written_by: str = "unknown"
    architecture: str | None = None
    config_says_tied: bool | None = None
    tensors: int = 0
    parameters: int = 0
    bytes: int = 0
    # Elements of each dtype, and bytes of each file.
    dtypes: dict[str, int] = field(default_factory=dict)
    files: dict[str, int] = field(default_factory=dict)
    ties: dict[str, str] = field(default_factory=dict)
    resumes: Resumes | None = None
    also_holds: list[str] = field(default_factory=list)

    def count(self, tensors: Iterable[tuple[str, tuple[int, ...], int]], files: Iterable[Path]) -> None:
        dtypes: Counter[str] = Counter()
        for dtype, shape, nbytes in tensors:
            dtypes[dtype] += math.prod(shape)
            self.tensors += 1
            self.bytes += nbytes
        self.dtypes, self.parameters = dict(dtypes.most_common()), dtypes.total()
        self.files = {path.name: disk.size_of(path) for path in files}


def summarize(path: Path) -> Summary:
    with unchanged(path):
        return _summarize(path)


def _summarize(path: Path) -> Summary:
    source, *others = find_sources(path)
    summary = Summary(str(path), TITLES[source.kind], also_holds=[f"{TITLES[o.kind]} in {o.path.name}" for o in others])
    if disk.exists(source.root / "config.json"):
        config = disk.read_json(source.root / "config.json")
        names, text = config.get("architectures"), config.get("text_config")
        summary.architecture = str(names[0]) if isinstance(names, list) and names else None
        flag = config.get("tie_word_embeddings", text.get("tie_word_embeddings") if isinstance(text, dict) else None)
        summary.config_says_tied = None if flag is None else bool(flag)
        if version := config.get("transformers_version"):
            summary.written_by = f"transformers {version}, by its config"
    if source.kind == "safetensors":
        _from_headers(source, summary)
    else:
        _from_pickles(source, summary)
    if disk.is_folder(path) or source.file:
        _from_manifest(open_folder(source.root), summary)
    return summary


def _from_headers(source: WeightSource, summary: Summary) -> None:
    shards = survey(source)
    listing = shards.require()
    summary.count(
        ((t.dtype, t.shape, t.nbytes) for t in listing.tensors.values()), map(shards.folder.locate, listing.files)
    )
    summary.ties = listing.ties


def _from_manifest(folder: Folder, summary: Summary) -> None:
    manifest = folder.manifest
    if manifest and any(Path(name).name in summary.files for name in manifest.files):
        by = manifest.written_by
        summary.written_by = f"dist-tiedsave {by.release} with torch {by.torch}, at {by.time}"
        with suppress(DamagedError):  # `verify` reports a damaged state. The weights are still there to describe.
            if state := parse_run_state(folder):
                summary.resumes = Resumes(state.engine, state.ranks, state.optimizers, state.native)


def _from_pickles(source: WeightSource, summary: Summary) -> None:
    from dist_tiedsave.core.ties import find_ties
    from dist_tiedsave.offline.read import read_source

    checkpoint = read_source(source)
    ties = find_ties(checkpoint.tensors.values())
    summary.count(((dtype_name(t.dtype), t.shape, t.nbytes) for t, *_ in ties), checkpoint.files)
    summary.ties = {alias.name: tie[0].name for tie in ties for alias in tie[1:]}
    summary.written_by = checkpoint.written_by
