"""`dist-tiedsave consolidate --merge`: an adapter's folder and its base model's, through the merging export."""

from __future__ import annotations

import functools
import importlib.util
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dist_tiedsave.compat.peft import pinned_revision
from dist_tiedsave.core.errors import DamagedError, UnsupportedError, UsageError, abbreviate
from dist_tiedsave.core.names import ADAPTER, ADAPTER_CONFIG
from dist_tiedsave.core.options import Options
from dist_tiedsave.foreign.checkpoint import Checkpoint
from dist_tiedsave.foreign.detect import find_sources
from dist_tiedsave.layouts.four_bit import dequantized, require_dtype
from dist_tiedsave.offline.convert import ConvertReport
from dist_tiedsave.offline.examine import Examined, examine, read_config
from dist_tiedsave.offline.sources import files_at_root, open_source
from dist_tiedsave.offline.unchanged import unchanged
from dist_tiedsave.pipeline.export.beside_adapter import refuse_model_beside_adapter
from dist_tiedsave.pipeline.open.hub import local_folder
from dist_tiedsave.pipeline.save.contents import Contents, ModelConfigs
from dist_tiedsave.pipeline.save.phases import begin_save, commit, plan_files, write_tensors
from dist_tiedsave.pipeline.save.staged_save import begin_staging
from dist_tiedsave.storage import disk, local

_TOKENIZER = re.compile(
    r"tokenizer.*|(special_tokens_map|added_tokens)\.json|vocab.*\.(json|txt)|merges\.txt|.*\.(model|tiktoken|spm)"
)
_SETTINGS = re.compile(r"generation_config\.json|.*processor_config\.json|chat_template\.(json|jinja)")


def merge(source: Path, out: Path, base: str, options: Options, config_folder: Path | None = None) -> ConvertReport:
    """`base` is a folder, or the hub id of a model that is already in the cache, at the adapter's revision."""
    for library in ("transformers", "peft"):
        if importlib.util.find_spec(library) is None:
            raise UnsupportedError(f"--merge needs {library}, which is not installed.", remedy="Install it.")
    from dist_tiedsave.offline import adapted
    from dist_tiedsave.pipeline.export.merging import MergedLayout

    if not disk.exists(source):
        raise UsageError(f"{source} does not exist. Check the path.")
    if not disk.is_file(source / ADAPTER_CONFIG):
        raise UsageError(f"{source} has no {ADAPTER_CONFIG}. Give the adapter's folder first, and its base to --merge.")
    base_folder = _folder_of(base, pinned_revision(adapted.read_adapter_config(source), base))
    if local.resolved(out) in (local.resolved(source), local.resolved(base_folder)):
        raise UsageError(f"{out} is where a source lies, and a source is never changed. Choose another folder.")
    refuse_model_beside_adapter(out)
    config = read_config([config_folder or base_folder])
    if config is None:
        raise UsageError(f"{config_folder or base_folder} has no config.json. Give --config the folder of the model.")

    with unchanged(source) as confirm_adapter, unchanged(base_folder) as confirm_base:
        adapter_config = adapted.read_adapter_config(source)
        examined = _examine_base(base_folder, adapted.config_for(config, adapter_config), options)
        adapter = _read(source, ADAPTER)
        skeleton, ties = adapted.describe_adapted(examined, adapter_config, adapter.tensors, options.dtype)
        with begin_save("consolidate", out, options, alone=True) as save:
            arranged = MergedLayout(skeleton, {}).arrange(ties, options, save.team.lead)
            folders = [base_folder, *([config_folder] if config_folder else []), source]
            write_files = functools.partial(_write_files, arranged.write_files, folders)
            configs = ModelConfigs("", arranged.sets[0].stem, replace(arranged, write_files=write_files))
            written = write_tensors(plan_files(begin_staging(save), Contents(arranged.sets, [configs])))
            confirm_adapter()
            confirm_base()
            report = commit(written)
    return ConvertReport(str(source), str(out), report, notes=[f"It is merged into {base_folder}.", *examined.notes])


def _folder_of(base: str, revision: str | None) -> Path:
    if folder := local_folder(base, revision):
        return folder
    if revision:
        raise UsageError(
            f"The adapter was trained on revision {revision} of {base}, which is not in the hub's cache, and this "
            f"command downloads nothing. Fetch it first with `hf download {base} --revision {revision}`, or give "
            "--merge the base model's folder."
        )
    raise UsageError(
        f"{base} is neither a folder nor a model in the hub's cache, and this command downloads nothing. "
        "Give --merge the base model's folder, or fetch the model first with `hf download`."
    )


def _read(folder: Path, stem: str) -> Checkpoint:
    source = find_sources(folder)[0]
    if source.is_adapter != (stem == ADAPTER):
        held, wanted = ("an adapter", "a base model") if source.is_adapter else ("a whole model", "an adapter")
        raise UsageError(f"{folder} holds {held}, where {wanted} is needed. Give each a folder of its own.")
    read = open_source(source, wide=False)
    checkpoint, findings = read.checkpoint, read.findings
    # With the files of two saves in one folder, the adapter could go into the wrong weights.
    if doubts := [finding for finding in findings if finding.kind != "unsettled"]:
        raise DamagedError(f"{folder}: {doubts[0].problem} {doubts[0].cause} {doubts[0].remedy}")
    if empty := [name for name, tensor in checkpoint.tensors.items() if tensor.shape == (0,)]:
        raise DamagedError(
            f"{folder} has ZeRO-3 placeholders for {abbreviate(empty, 3)}.",
            remedy="Rebuild it first with `dist-tiedsave consolidate`, from the engine's own checkpoint.",
        )
    return checkpoint


def _examine_base(folder: Path, config: dict[str, Any], options: Options) -> Examined:
    quantization = config.pop("quantization_config", None)
    if quantization and not quantization.get("load_in_4bit"):
        raise UnsupportedError(
            f"{folder} is quantized, and only bitsandbytes' 4-bit weights are dequantized.",
            remedy="Give --merge the unquantized base model.",
        )
    if quantization:
        require_dtype(options.dtype)
    checkpoint = _read(folder, "model")
    examined = examine(replace(checkpoint, tensors=dequantized(checkpoint.tensors, options.dtype)), config)
    if examined.architecture is None:
        raise UnsupportedError(
            f"The model in {folder} cannot be built. {examined.notes[0]}",
            remedy="Load it and its adapter with PEFT, and call save_model(model, out, merge=True).",
        )
    return examined


def _write_files(write_configs: Callable[[Path], object], folders: Sequence[Path], out: Path) -> None:
    """A later folder's file wins. A tokenizer comes whole from one folder: an older file would undo its new tokens."""
    write_configs(out)
    tokenizer: dict[str, Path] = {}
    settings: dict[str, Path] = {}
    for folder in folders:
        tokenizer = files_at_root(folder, _TOKENIZER.fullmatch) or tokenizer
        settings |= files_at_root(folder, _SETTINGS.fullmatch)
    for name, path in (tokenizer | settings).items():
        disk.write_bytes(out / name, disk.read_bytes(path))
