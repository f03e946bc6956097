"""`dist-tiedsave consolidate` and `repair`: any source through the ordinary save path."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.core.errors import DamagedError, UsageError, abbreviate
from dist_tiedsave.core.options import Options
from dist_tiedsave.core.stored import dtype_name
from dist_tiedsave.core.tensors import TensorSet, TensorSpec
from dist_tiedsave.foreign.checkpoint import Checkpoint
from dist_tiedsave.foreign.detect import WeightSource, find_sources
from dist_tiedsave.foreign.findings import Finding
from dist_tiedsave.foreign.read import master_stems, our_masters, read_safetensors, read_source, wrong_checksums
from dist_tiedsave.foreign.shards import survey
from dist_tiedsave.format.text import json_bytes
from dist_tiedsave.layouts.plain import Arranged, keep_once
from dist_tiedsave.offline.examine import LOSSES, Examined, examine, read_config
from dist_tiedsave.offline.unchanged import unchanged
from dist_tiedsave.pipeline.contents import Contents, ModelConfigs, Report
from dist_tiedsave.pipeline.draft import open_draft
from dist_tiedsave.pipeline.progress import progress_bar
from dist_tiedsave.pipeline.save import begin_save, commit, plan_files, write_tensors
from dist_tiedsave.pipeline.weights import cast
from dist_tiedsave.storage import disk, local
from dist_tiedsave.storage.folder import open_folder, open_leniently
from dist_tiedsave.storage.records import parse_run_state
from dist_tiedsave.storage.stock import CONFIGS
from dist_tiedsave.transfer.team import Team

_COMES_ALONG = re.compile(r".*\.(json|txt|model|jinja|tiktoken|spm|py|md)|tokenizer.*")
_STAYS_BEHIND = re.compile(r"tiedsave.*|trainer_state\.json|zero_to_.*|.*\.index\b.*|\..*")
_ADAPTER = "adapter_model"


@dataclass
class ConvertReport:
    source: str
    output: str
    report: Report
    mended: list[Finding] = field(default_factory=list)
    lost: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # An engine's own files, which still hold what the source has lost.
    elsewhere: str = ""


def convert(
    path: Path,
    out: Path,
    options: Options,
    config_folder: Path | None = None,
    *,
    mend: bool,
    submodule: str | None = None,
) -> ConvertReport:
    """Without `mend`, anything lost is an error and nothing is written."""
    with unchanged(path) as confirm_unchanged:
        return _convert(path, out, options, config_folder, confirm_unchanged, mend=mend)


def _convert(
    path: Path,
    out: Path,
    options: Options,
    config_folder: Path | None,
    confirm_unchanged: Callable[[], None],
    *,
    mend: bool,
) -> ConvertReport:
    sources = find_sources(path)
    source = sources[0]
    # What a stock saver wrote beside the engine's files is the very thing that tends to be broken.
    if not mend and not (disk.is_folder(path) and open_folder(path).manifest and not _is_native(path)):
        source = next((other for other in sources if other.is_engines), source)
    target = local.resolved(out)
    inside = mend and target.is_relative_to(local.resolved(path))
    if inside or target in (local.resolved(source.root), local.resolved(source.path)):
        raise UsageError(f"{out} is where the source lies, and the source is never changed. Choose another folder.")
    folders = [*([config_folder] if config_folder else []), source.root]
    if config_folder and not disk.exists(config_folder / "config.json"):
        raise UsageError(f"{config_folder} has no config.json. Give --config the folder of the model.")

    wide = options.dtype is not None and options.dtype.itemsize >= torch.float32.itemsize
    checkpoint, file_findings, masters = _read(source, wide)
    _require_checksums(checkpoint, source, wide)
    is_adapter = sources[0].stem == _ADAPTER or sources[0].path.name == f"{_ADAPTER}.bin"
    if is_adapter and source is not sources[0]:
        checkpoint = _adapter_of(checkpoint, list(read_source(sources[0]).tensors))
    config = None if is_adapter else read_config(folders)
    elsewhere = next((str(other.path) for other in sources if other.is_engines and other is not source), "")
    examined = examine(checkpoint, config, elsewhere=elsewhere)
    if masters:
        examined = _with_masters(examined, masters)
    lost = [finding for finding in examined.findings if finding.kind in LOSSES]
    doubts = lost + [finding for finding in file_findings if finding.kind != "unsettled"]
    if (doubts and not mend) or not (examined.ties or examined.others):
        first = doubts[0] if doubts else Finding("", (), "It holds no tensors.", "", "")
        raise DamagedError(
            f"{source.path}: {first.problem} ({abbreviate(first.subjects, 3)}) {first.cause} {first.remedy}"
        )

    contents = contents_of(examined, options, _ADAPTER if is_adapter else "model")
    with begin_save("consolidate", out, options, alone=True) as save:
        draft = open_draft(save)
        _copy_side_files(folders, draft.folder, config, examined, contents.sets[0])
        written = write_tensors(plan_files(draft, contents))
        confirm_unchanged()
        report = commit(written)
    mended = [finding for finding in file_findings + examined.findings if finding not in lost]
    notes = examined.notes + [f"{name} is missing. The weights did not need it." for name in checkpoint.absent]
    if config is None and not is_adapter and not examined.partial:
        notes.append("from_pretrained needs a config: give one with --config.")
    return ConvertReport(str(source.path), str(out), report, mended, lost, notes, elsewhere)


def contents_of(examined: Examined, options: Options, stem: str = "model") -> Contents:
    ties = [[cast(tensor, options.dtype) for tensor in tie] for tie in examined.ties]
    if examined.architecture:
        arranged = examined.architecture.layout.arrange(ties, options, Team().lead)
    else:
        # With no class to ask, a stock loader may not restore an alias, so every name is written.
        arranged = Arranged([keep_once(ties, replace(options, ties="copy"))])
    (tensor_set,) = arranged.sets
    tensors = (*tensor_set.tensors, *(cast(tensor, options.dtype) for tensor in examined.others))
    partial = examined.partial and stem != _ADAPTER
    tensor_set = replace(tensor_set, stem=stem, tensors=tensors, splittable=stem != _ADAPTER, partial=partial)
    if partial:
        return Contents([tensor_set])
    # The configs are copied from the source, so the layout only amends them.
    return Contents([tensor_set], [ModelConfigs("", stem, Arranged([], amendments=arranged.amendments))])


def _is_native(path: Path) -> bool:
    with suppress(DamagedError):
        state = parse_run_state(open_folder(path))
        return state is not None and state.native is not None
    return False


def _read(source: WeightSource, wide: bool) -> tuple[Checkpoint, list[Finding], dict[str, TensorSpec]]:
    if source.kind != "safetensors":
        return read_source(source, masters=wide), [], {}
    shards = survey(source)
    folder, listing = shards.folder, shards.require()
    return read_safetensors(folder, listing), shards.findings, our_masters(folder) if wide else {}


def _require_checksums(checkpoint: Checkpoint, source: WeightSource, wide: bool) -> None:
    """The output gets checksums of its own, which must not vouch for damaged bytes."""
    folder = open_leniently(source.root)
    if folder.manifest is None or source.file:
        return
    stems = [source.stem, *(master_stems(folder) if wide else ())] if source.stem in folder.manifest.sets else []
    # The weights that stock code wrote into one of our checkpoints are in no set.
    others = [name for name in folder.other_files() if folder.locate(name) in checkpoint.files]
    folder.check_sizes(others)
    with progress_bar("Checksums", sum(map(disk.size_of, checkpoint.files)), None) as progress:
        if wrong := wrong_checksums(folder, stems, others, progress):
            raise DamagedError(f"{folder.path}: {wrong[0].problem} {wrong[0].remedy}")


def _with_masters(examined: Examined, masters: dict[str, TensorSpec]) -> Examined:
    """Masters have the names in memory, so they also stand in for the parts that a fused tensor was split into."""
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


def _adapter_of(checkpoint: Checkpoint, names: Sequence[str]) -> Checkpoint:
    """An engine's tensors under the names of the adapter file beside them, which may hold only placeholders."""
    by_name = {re.sub(r"(\.modules_to_save)?\.default\b", "", name): t for name, t in checkpoint.tensors.items()}
    if absent := [name for name in names if name not in by_name]:
        raise DamagedError(f"The engine's files lack {abbreviate(absent)}. Give the path of the adapter's own file.")
    return replace(checkpoint, tensors={name: replace(by_name[name], name=name) for name in names}, partial=False)


def _copy_side_files(
    folders: Sequence[Path], out: Path, config: dict[str, Any] | None, examined: Examined, weights: TensorSet
) -> None:
    for folder in reversed(folders):
        opened = open_folder(folder)
        listed = opened.manifest.files if opened.manifest else {}
        for name in {*disk.names_in(folder), *listed}:
            path = opened.locate(name)
            if (
                "/" not in name
                and _COMES_ALONG.fullmatch(name)
                and not _STAYS_BEHIND.fullmatch(name)
                and disk.is_file(path)
            ):
                disk.copy(path, out / name)
                if name.endswith(".json") and disk.read_bytes(path).startswith(b"\xef\xbb\xbf"):
                    # transformers cannot read a byte-order mark.
                    disk.write_bytes(out / name, disk.read_bytes(path)[3:])
    if weights.partial:
        # With a config beside it, from_pretrained would fill the frozen weights with noise and carry on.
        for name in CONFIGS["model"]:
            disk.delete(out / name)
    if config is None or weights.partial:
        return
    config = disk.read_json(out / "config.json")
    if examined.architecture:
        config["architectures"] = [examined.architecture.name]
    floats = [
        t for t in weights.tensors if t.kind == "parameter" and t.dtype.is_floating_point and t.dtype.itemsize > 1
    ]
    if floats and not config.get("quantization_config"):
        _set_dtype(config, dtype_name(max(floats, key=lambda tensor: tensor.numel).dtype), top=True)
    disk.write_bytes(out / "config.json", json_bytes(config))


def _set_dtype(config: dict[str, Any], dtype: str, *, top: bool = False) -> None:
    for key in ("dtype", "torch_dtype"):
        if config.get(key) or (top and key == "dtype"):
            config[key] = dtype
    for value in config.values():
        if isinstance(value, dict) and "model_type" in value:
            _set_dtype(value, dtype)
