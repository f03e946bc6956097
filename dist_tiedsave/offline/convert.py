"""`dist-tiedsave consolidate` and `repair`: read any source, and write it through the ordinary save path."""

from __future__ import annotations

import codecs
import copy
import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.compat.peft import adapter_of_matrix
from dist_tiedsave.core.errors import DamagedError, UsageError, abbreviate
from dist_tiedsave.core.names import ADAPTER, ADAPTER_CONFIG, DIFFUSION
from dist_tiedsave.core.options import Options
from dist_tiedsave.core.stored import dtype_name
from dist_tiedsave.core.tensors import TensorSet, cast
from dist_tiedsave.foreign.adapters import Adapter, adapter_in, name_in_file
from dist_tiedsave.foreign.checkpoint import Checkpoint
from dist_tiedsave.foreign.detect import WeightSource, find_sources
from dist_tiedsave.foreign.findings import Finding
from dist_tiedsave.foreign.read import read_source
from dist_tiedsave.foreign.subfolders import (
    MODULES,
    SentenceModule,
    inside_folder,
    main_weights,
    sentence_modules,
    variants_beside,
)
from dist_tiedsave.format.run_state import StateKind
from dist_tiedsave.format.text import json_bytes
from dist_tiedsave.hosts import progress_files
from dist_tiedsave.layouts.plain import Arranged, keep_once
from dist_tiedsave.offline import submodules
from dist_tiedsave.offline.examine import LOSSES, Examined, read_config
from dist_tiedsave.offline.sentence import has_all_modules, sentence_outputs
from dist_tiedsave.offline.sources import OpenSource, Output, examine_part, files_at_root, open_source
from dist_tiedsave.offline.unchanged import unchanged
from dist_tiedsave.pipeline.export.beside_adapter import refuse_model_beside_adapter
from dist_tiedsave.pipeline.save.contents import Contents, ModelConfigs, Report
from dist_tiedsave.pipeline.save.phases import begin_save, commit, plan_files, write_tensors
from dist_tiedsave.pipeline.save.staged_save import begin_staging
from dist_tiedsave.storage import disk, local
from dist_tiedsave.storage.folder import open_folder, parse_run_state
from dist_tiedsave.storage.stock import CONFIGS
from dist_tiedsave.transfer.team import Team

_COMES_ALONG = re.compile(r".*\.(json|txt|model|jinja|tiktoken|spm|py|md)|tokenizer.*")
_STAYS_BEHIND = re.compile(r"tiedsave.*|zero_to_.*|.*\.index\b.*|\..*")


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
    repair: bool,
    submodule: str | None = None,
) -> ConvertReport:
    """Writes the weights at `path` to `out`. Without `repair`, a finding of lost values is an error."""
    with unchanged(path) as confirm_unchanged:
        sources = find_sources(path)
        source = sources[0] if repair else _most_reliable(path, sources)
        _check_folders(path, source, out, config_folder, repair=repair)
        wide = options.dtype is not None and options.dtype.itemsize >= torch.float32.itemsize
        elsewhere = next((str(other.path) for other in sources if other.is_engines and other is not source), "")
        read = open_source(source, wide)
        read = replace(read, checkpoint=read.checkpoint.with_branch(submodule), elsewhere=elsewhere)

        folders = [*([config_folder] if config_folder else []), source.side_folder]
        # One file is taken by itself, whatever lies beside it.
        may_have_modules = submodule is None and (config_folder is not None or disk.is_folder(path))
        modules = sentence_modules(folders[0]) if may_have_modules else []
        if modules and (folders[0] == source.root or has_all_modules(read, modules)):
            models = list(sentence_outputs(read, sources[0], folders, modules))
        else:
            models, modules = [_one_model(read, sources[0], folders, submodule)], []
        findings = read.findings + [inside_folder(found, m.folder) for m in models for found in m.examined.findings]
        lost = [finding for finding in findings if finding.kind in LOSSES]
        _check_worth_writing(read, models, lost, repair=repair)
        if any(model.stem == "model" and model.config and not model.folder for model in models):
            refuse_model_beside_adapter(out)

        with begin_save("consolidate", out, options, alone=True) as save:
            staged = begin_staging(save)
            _copy_module_files(folders[0], staged.folder, modules)
            contents = _stage_models(staged.folder, models, options)
            if submodule is not None:
                _remove_files_of_the_whole(staged.folder, models[0])
            elif not modules:
                disk.delete(staged.folder / MODULES)  # it would list modules that are not here
            written = write_tensors(plan_files(staged, contents))
            confirm_unchanged()
            report = commit(written)
    repaired = [finding for finding in findings if finding not in lost]
    return ConvertReport(str(source.path), str(out), report, repaired, lost, _notes(read, models, modules), elsewhere)


def _most_reliable(path: Path, sources: list[WeightSource]) -> WeightSource:
    """Prefers an engine's own files, since the weights that a stock saver wrote beside them are often broken."""
    is_ours = disk.is_folder(path) and open_folder(path).manifest is not None
    if is_ours and not _is_native(path):
        return sources[0]
    return next((source for source in sources if source.is_engines), sources[0])


def _check_worth_writing(read: OpenSource, models: Sequence[Output], lost: list[Finding], *, repair: bool) -> None:
    doubts = lost + [finding for finding in read.findings if finding.kind != "unsettled"]
    has_tensors = any(model.examined.ties or model.examined.others for model in models)
    if has_tensors and (repair or not doubts):
        return
    first = doubts[0] if doubts else Finding("", (), "It holds no tensors.", "", "")
    subjects = abbreviate(first.subjects, 3)
    raise DamagedError(f"{read.source.path}: {first.problem} ({subjects}) {first.cause} {first.remedy}")


def _stage_models(folder: Path, models: Sequence[Output], options: Options) -> Contents:
    """Copies each model's configs and tokenizer into `folder`, and returns the tensors that are still to write."""
    contents = Contents()
    for model in models:
        own = _contents_in_folder(model, options)
        copy_side_files(model.side_folders, folder / model.folder, model.config, model.examined, own.sets[0])
        if model.adapter:
            _complete_adapter(folder, model.adapter, model.examined)
        contents.add(own)
    return contents


def _complete_adapter(folder: Path, adapter: Adapter, examined: Examined) -> None:
    """Beside a config.json, from_pretrained would look for the base's weights in this folder."""
    disk.delete(folder / "config.json")
    if disk.exists(folder / ADAPTER_CONFIG):
        return
    if adapter.config:
        disk.write_bytes(folder / ADAPTER_CONFIG, json_bytes(adapter.config))
    else:
        examined.notes.append(f"PEFT needs an {ADAPTER_CONFIG}, which the shards lack: give its folder with --config.")


def _check_folders(path: Path, source: WeightSource, out: Path, config_folder: Path | None, *, repair: bool) -> None:
    target = local.resolved(out)
    inside = repair and target.is_relative_to(local.resolved(path))
    if inside or target in (local.resolved(source.root), local.resolved(source.path)):
        raise UsageError(f"{out} is where the source lies, and the source is never changed. Choose another folder.")
    if config_folder and not any(
        disk.exists(config_folder / name) for name in ("config.json", ADAPTER_CONFIG, MODULES)
    ):
        raise UsageError(f"{config_folder} has no config.json. Give --config the folder of the model.")


def _one_model(read: OpenSource, stock: WeightSource, folders: list[Path], submodule: str | None) -> Output:
    """`stock` is what from_pretrained would read, which may be beside what is `read`."""
    checkpoint = read.checkpoint
    if submodule is not None:
        return _submodule(read, folders, submodules.prefix_of(submodule, checkpoint))
    if stock.is_adapter:
        if read.source is not stock:
            checkpoint = adapter_of(checkpoint, list(read_source(stock).tensors))
        return Output("", folders, None, examine_part(read, checkpoint, None, read.masters), ADAPTER)
    if adapter := adapter_in(read.source, checkpoint):
        return Output("", folders, None, examine_part(read, adapter.checkpoint, None, {}), ADAPTER, adapter=adapter)

    config = read_config(folders)
    examined = examine_part(read, checkpoint, config, read.masters)
    if any(finding.kind == "missing" for finding in examined.findings) and (prefix := _only_prefix(checkpoint, config)):
        return _under_prefix(read, folders, prefix, submodules.OwnConfig(config))
    examined.is_diffusers |= stock.is_diffusers
    return Output("", folders, config, examined, "model")


def _submodule(read: OpenSource, folders: list[Path], prefix: str) -> Output:
    """Its config comes from --config, or else from a subfolder of its name, or else from the whole model's config."""
    if len(folders) == 1:
        own_folder = read.source.root / prefix.rstrip(".")
        if not disk.is_file(own_folder / "config.json"):
            own = submodules.config_of_submodule(read.checkpoint, prefix, read_config(folders))
            return _under_prefix(read, folders, prefix, own)
        folders = [own_folder]
    return _under_prefix(read, folders, prefix, submodules.OwnConfig(read_config(folders)))


def _under_prefix(read: OpenSource, folders: list[Path], prefix: str, own: submodules.OwnConfig) -> Output:
    checkpoint, masters = submodules.take(read.checkpoint, prefix), submodules.under(prefix, read.masters)
    examined = examine_part(read, checkpoint, own.config, masters, own.never_built)
    notes = [f"The model was taken from under {prefix.rstrip('.')}."]
    if outside := submodules.names_outside(read.checkpoint, prefix):
        notes.append(f"{len(outside)} tensors outside it are left out: {abbreviate(outside, 3)}.")
    if own.never_built:
        notes.append(f"It was built without {abbreviate(own.never_built, 3)}, which from_pretrained will make anew.")
    examined.notes[:0] = notes
    return Output("", folders, own.config, examined, "model")


def _only_prefix(checkpoint: Checkpoint, config: dict[str, Any] | None) -> str:
    """The prefix under which the config's model is, or "" where the names prove none."""
    prefixes = submodules.find_prefixes(checkpoint, config)
    if len(prefixes) > 1:
        raise UsageError(
            f"The config's model is there {len(prefixes)} times: as {abbreviate(p.rstrip('.') for p in prefixes)}. "
            "Choose one with `dist-tiedsave consolidate --submodule NAME`."
        )
    return prefixes[0] if prefixes else ""


def _notes(read: OpenSource, models: Sequence[Output], modules: Sequence[SentenceModule]) -> list[str]:
    notes = [note for model in models for note in model.examined.notes]
    notes += [f"{name} is missing. The weights did not need it." for name in read.checkpoint.absent]
    notes += read.checkpoint.note_of_beside()
    first = models[0]
    is_whole_model = first.stem != ADAPTER and not first.examined.partial
    if is_whole_model and first.config is None and not modules:
        notes.append("from_pretrained needs a config: give one with --config.")
    if read.source.stem and (variants := variants_beside(read.source)):
        notes.append(f"These variants were not copied: {abbreviate(variants)}. Give the file or the index of each.")
    return notes


def contents_of(examined: Examined, options: Options, stem: str = "model") -> Contents:
    ties = [[cast(tensor, options.dtype) for tensor in tie] for tie in examined.ties]
    if examined.architecture:
        arranged = examined.architecture.layout.arrange(ties, options, Team().lead)
    else:
        # With no class to ask, a stock loader may not restore an alias, so every name is written.
        arranged = Arranged([keep_once(ties, replace(options, ties="copy"))])
    (tensor_set,) = arranged.sets
    if examined.is_diffusers and stem == "model":
        stem = DIFFUSION
    tensors = (*tensor_set.tensors, *(cast(tensor, options.dtype) for tensor in examined.others))
    partial = examined.partial and stem != ADAPTER
    tensor_set = replace(tensor_set, stem=stem, tensors=tensors, splittable=stem != ADAPTER, partial=partial)
    if partial:
        return Contents([tensor_set])
    # The configs are copied from the source, so the layout only amends them.
    return Contents([tensor_set], [ModelConfigs("", stem, Arranged([], amendments=arranged.amendments))])


def _contents_in_folder(model: Output, options: Options) -> Contents:
    contents = contents_of(model.examined, options, model.stem)
    (weights,) = contents.sets
    stem = posixpath.join(model.folder, weights.stem)
    weights = replace(weights, stem=stem, splittable=weights.splittable and model.splittable)
    return Contents([weights], [replace(configs, folder=model.folder, stem=stem) for configs in contents.configs])


def _is_native(path: Path) -> bool:
    with suppress(DamagedError):
        state = parse_run_state(open_folder(path))
        return state is not None and state.kind is not StateKind.PORTABLE
    return False


def adapter_of(checkpoint: Checkpoint, names: Sequence[str]) -> Checkpoint:
    """An engine's tensors under the names of the adapter file beside them, which may hold only placeholders.

    Under ZeRO-3 that file may even hold nothing. A LoRA adapter is then all that was trained.
    """
    if not names:
        if "default" not in map(adapter_of_matrix, checkpoint.trained):
            raise DamagedError(
                "The adapter's file is empty, so the names that PEFT would give its tensors are not known.",
                remedy="Resume the run with this package, and save it again.",
            )
        names = [name_in_file(name) for name in checkpoint.trained]
    by_name = {name_in_file(name): tensor for name, tensor in checkpoint.tensors.items()}
    if absent := [name for name in names if name not in by_name]:
        raise DamagedError(f"The engine's files lack {abbreviate(absent)}. Give the path of the adapter's own file.")
    return replace(checkpoint, tensors={name: replace(by_name[name], name=name) for name in names}, partial=False)


def _copy_small_files(folder: Path, out: Path) -> None:
    for name, path in files_at_root(folder, _comes_along).items():
        if name.endswith(".json"):
            # transformers cannot read a byte-order mark.
            disk.write_bytes(out / name, disk.read_bytes(path).removeprefix(codecs.BOM_UTF8))
        else:
            disk.copy(path, out / name)


def _comes_along(name: str) -> bool:
    return bool(_COMES_ALONG.fullmatch(name)) and not _STAYS_BEHIND.fullmatch(name) and name not in progress_files()


def copy_side_files(
    folders: Sequence[Path], out: Path, config: dict[str, Any] | None, examined: Examined, weights: TensorSet
) -> None:
    for folder in filter(disk.is_folder, reversed(folders)):
        _copy_small_files(folder, out)
    if weights.partial:
        # With a config beside it, from_pretrained would fill the frozen weights with noise and carry on.
        for name in CONFIGS["model"]:
            disk.delete(out / name)
    if config is None or weights.partial:
        return
    config = copy.deepcopy(config)
    if examined.is_diffusers:
        # Its config has no dtype. A save under FSDP2 has put a prefix before the name of its class.
        if examined.architecture:
            config["_class_name"] = examined.architecture.name
        disk.write_bytes(out / "config.json", json_bytes(config))
        return
    if examined.architecture:
        config["architectures"] = [examined.architecture.name]
    floats = [
        t for t in weights.tensors if t.kind == "parameter" and t.dtype.is_floating_point and t.dtype.itemsize > 1
    ]
    if floats and not config.get("quantization_config"):
        _set_dtype(config, dtype_name(max(floats, key=lambda tensor: tensor.numel).dtype), top=True)
    disk.write_bytes(out / "config.json", json_bytes(config))


def _copy_module_files(root: Path, out: Path, modules: Sequence[SentenceModule]) -> None:
    """The small files of each module, and all files of one that may keep weights in a format of its own."""
    for module in modules:
        home = root / module.folder
        disk.make_folder(out / module.folder)
        if module.folder and disk.is_folder(home) and main_weights(home) is None:
            for name in (name for name in disk.names_in(home) if disk.is_file(home / name)):
                disk.copy(home / name, out / module.folder / name)
        elif disk.is_folder(home):
            _copy_small_files(home, out / module.folder)
    if modules:
        _copy_small_files(root, out)


def _remove_files_of_the_whole(out: Path, model: Output) -> None:
    """These would have a loader take a submodule for the model that it was part of."""
    stale = [MODULES, "config_sentence_transformers.json", *CONFIGS[ADAPTER]]
    if not model.config:
        stale += CONFIGS["model"]
    for name in stale:
        disk.delete(out / name)


def _set_dtype(config: dict[str, Any], dtype: str, *, top: bool = False) -> None:
    for key in ("dtype", "torch_dtype"):
        if config.get(key) or (top and key == "dtype"):
            config[key] = dtype
    for value in config.values():
        if isinstance(value, dict) and "model_type" in value:
            _set_dtype(value, dtype)
