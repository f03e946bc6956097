"""`dist-tiedsave inspect`. For safetensors it reads headers alone, and does not import torch."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from dist_tiedsave.core.errors import DamagedError, TiedSaveError
from dist_tiedsave.core.names import numbered
from dist_tiedsave.core.stored import dtype_name
from dist_tiedsave.foreign.detect import TITLES, WeightSource, find_sources
from dist_tiedsave.foreign.shards import survey
from dist_tiedsave.foreign.subfolders import MODULES, all_weights, title_of
from dist_tiedsave.format.optimizer_record import GROUPS
from dist_tiedsave.format.run_state import RunState
from dist_tiedsave.hosts import is_optimizer_file
from dist_tiedsave.offline.unchanged import unchanged
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import Folder, open_folder, open_leniently, parse_run_state
from dist_tiedsave.storage.records import read_optimizer_record
from dist_tiedsave.storage.series import optimizer_was_deleted


@dataclass(frozen=True)
class Resumes:
    """What a resume would get. A count is None where the checkpoint does not record it."""

    engine: str
    ranks: int
    optimizers: int
    native: str | None
    step: int | None
    epoch: int | None
    samples: int | None
    # The class of each optimizer whose state is portable, and the bytes of all optimizer state.
    optimizer_classes: list[str]
    optimizer_bytes: int
    # Why a resume gets only the weights, if it does.
    weights_only: str | None
    # The run that wrote it, and the name of the checkpoint from which that run was resumed.
    run: str | None
    resumed_from: str | None
    # The first few tensors that hold NaN or infinity, for which a search passes over it.
    non_finite: list[str]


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
    # Variants, and the weights in subfolders. They are not counted above.
    other_weights: list[str] = field(default_factory=list)

    def count(self, tensors: Iterable[tuple[str, tuple[int, ...], int]], files: Iterable[Path]) -> None:
        dtypes: Counter[str] = Counter()
        for dtype, shape, nbytes in tensors:
            dtypes[dtype] += math.prod(shape)
            self.tensors += 1
            self.bytes += nbytes
        self.dtypes, self.parameters = dict(dtypes.most_common()), dtypes.total()
        self.files = {path.name: disk.size_of(path) for path in files}


def summarize(path: Path) -> Summary:
    try:
        sources = find_sources(path)
    except TiedSaveError:
        # A pipeline and a Router have no weights at the root, and the hooks of diffusers' scripts leave none there.
        lists_parts = any(disk.is_file(path / name) for name in ("model_index.json", MODULES))
        inner = next(all_weights(path), None) if lists_parts or open_leniently(path).has_run_state else None
        if inner is None:
            raise
        return _summarize(path, inner, [])
    with unchanged(path):
        return _summarize(path, sources[0], sources[1:])


def _summarize(path: Path, source: WeightSource, others: list[WeightSource]) -> Summary:
    summary = Summary(str(path), TITLES[source.kind], also_holds=[f"{TITLES[o.kind]} in {o.path.name}" for o in others])
    if disk.exists(source.side_folder / "config.json"):
        config = disk.read_json(source.side_folder / "config.json")
        names, text = config.get("architectures"), config.get("text_config")
        summary.architecture = str(names[0]) if isinstance(names, list) and names else None
        flag = config.get("tie_word_embeddings", text.get("tie_word_embeddings") if isinstance(text, dict) else None)
        summary.config_says_tied = None if flag is None else bool(flag)
        if version := config.get("transformers_version"):
            summary.written_by = f"transformers {version}, by its config"
        if "_class_name" in config and summary.architecture is None:
            summary.architecture = str(config["_class_name"])
        if version := config.get("_diffusers_version"):
            summary.written_by = f"diffusers {version}, by its config"
    if source.kind == "safetensors":
        _from_headers(source, summary)
    else:
        _from_pickles(source, summary)
    if disk.is_folder(path):
        summary.other_weights = [title_of(other, path) for other in all_weights(path) if other != source]
    if disk.is_folder(path) or source.kind == "safetensors":
        is_inside = source.root.is_relative_to(path)
        _from_manifest(open_folder(path if is_inside else source.root), summary)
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
                summary.resumes = _resumes(folder, state)


def _resumes(folder: Folder, state: RunState) -> Resumes:
    assert folder.manifest
    present = [name for name in folder.manifest.files if disk.is_file(folder.locate(name))]
    names = [name for name in present if is_optimizer_file(name)]
    groups = [f"{numbered('optimizer', index)}/{GROUPS}" for index in range(state.optimizers)]
    classes = [read_optimizer_record(folder.locate(name)).class_name for name in groups if name in names]
    weights_only = None
    if state.thinned:
        weights_only = "keep_state took out the optimizer state"
    elif state.only_model:
        weights_only = "it was saved with save_only_model"
    elif optimizer_was_deleted(folder):
        weights_only = "the optimizer state was deleted"
    data = state.training_data
    return Resumes(
        state.engine,
        state.ranks,
        state.optimizers,
        state.native,
        step=state.global_step,
        epoch=data.epoch if data else None,
        samples=data.samples if data else None,
        optimizer_classes=classes,
        optimizer_bytes=sum(disk.size_of(folder.locate(name)) for name in names),
        weights_only=weights_only,
        run=state.lineage.run if state.lineage else None,
        resumed_from=state.lineage.resumed_from if state.lineage else None,
        non_finite=state.non_finite,
    )


def _from_pickles(source: WeightSource, summary: Summary) -> None:
    from dist_tiedsave.core.ties import find_ties
    from dist_tiedsave.foreign.read import read_source

    checkpoint = read_source(source)
    ties = find_ties(checkpoint.tensors.values())
    summary.count(((dtype_name(t.dtype), t.shape, t.nbytes) for t, *_ in ties), checkpoint.files)
    summary.ties = {alias.name: tie[0].name for tie in ties for alias in tie[1:]}
    summary.written_by = checkpoint.written_by
