"""`dist-tiedsave consolidate --with-optimizer`: a stock checkpoint, as one of ours."""

from __future__ import annotations

import posixpath
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from dist_tiedsave.compat.peft import INSIDE_PEFT_MODEL
from dist_tiedsave.core.errors import DamagedError, UsageError, abbreviate
from dist_tiedsave.core.names import ADAPTER, ADAPTER_CONFIG, numbered
from dist_tiedsave.core.options import Options
from dist_tiedsave.foreign.checkpoint import Checkpoint
from dist_tiedsave.foreign.stock_folder import front_end_of, kinds_in
from dist_tiedsave.foreign.stock_run import StockRun, other_files, plain_weights, read_stock_run
from dist_tiedsave.format.optimizer_record import GROUPS, is_position
from dist_tiedsave.offline.convert import ConvertReport, adapter_of, contents_of, copy_side_files
from dist_tiedsave.offline.examine import LOSSES, Examined, examine, read_config
from dist_tiedsave.offline.unchanged import unchanged
from dist_tiedsave.offline.whole_state import join_stripes
from dist_tiedsave.pipeline.save.contents import Contents
from dist_tiedsave.pipeline.save.phases import begin_save, commit, plan_files, write_tensors
from dist_tiedsave.pipeline.save.staged_save import begin_staging
from dist_tiedsave.storage import disk, local
from dist_tiedsave.storage.folder import open_folder
from dist_tiedsave.training.resume.resumable import Translated
from dist_tiedsave.training.resume.translation import translate
from dist_tiedsave.training.run import model_folders
from dist_tiedsave.training.state import stateful


def make_portable(path: Path, out: Path, options: Options, config_folder: Path | None) -> ConvertReport:
    _check_arguments(path, out, options, config_folder)
    if (folder := open_folder(path)).has_run_state:
        return join_stripes(folder, out, options)
    front_end = front_end_of(path)
    if front_end is None:
        raise UsageError(
            f"{path} is no finished checkpoint of save_state, Trainer, save_checkpoint, verl or a DCP script. "
            "Give the folder of one checkpoint, or leave out --with-optimizer."
        )
    with unchanged(path) as confirm_unchanged:
        run = read_stock_run(path, front_end, kinds_in(path)[0], lazy=False)
        folders = [*([config_folder] if config_folder else []), run.side_folder or path]
        if not run.optimizers or not run.models:
            lack = "weights under a stock name" if run.optimizers else "optimizer state"
            raise UsageError(f"{path} has no {lack}. Leave out --with-optimizer.")
        translated, optimizer_sets = translate(run, path)
        is_pefts = all(name.startswith(INSIDE_PEFT_MODEL) for saved in run.models[0].values() for name in saved.tensors)
        config = None if is_pefts or disk.exists(path / ADAPTER_CONFIG) else read_config(folders)
        contents, examined = _weights(run, path, config, options)
        contents.sets += optimizer_sets
        _add_records(contents, translated, run)

        with begin_save("consolidate", out, options, alone=True) as save:
            staged = begin_staging(save)
            for name in other_files(path, front_end):
                disk.make_folder((staged.folder / name).parent)
                disk.copy(path / name, staged.folder / name)
            copy_side_files(folders, staged.folder, config, examined, contents.sets[0])
            written = write_tensors(plan_files(staged, contents))
            confirm_unchanged()
            report = commit(written)
    notes = [*examined.notes, *run.notes]
    if any(is_position(name) for record in translated.optimizers for name in record.params):
        notes.append("The optimizer state has positions and no names. Resume it with the same parameter groups.")
    return ConvertReport(str(path), str(out), report, notes=notes)


def _check_arguments(path: Path, out: Path, options: Options, config_folder: Path | None) -> None:
    if options.dtype is not None:
        raise UsageError("A checkpoint to resume from keeps the dtypes that it was trained in. Leave out --dtype.")
    if config_folder and not disk.exists(config_folder / "config.json"):
        raise UsageError(f"{config_folder} has no config.json. Give --config the folder of the model.")
    if local.resolved(out).is_relative_to(local.resolved(path)):
        raise UsageError(f"{out} is where the source lies, and the source is never changed. Choose another folder.")


def _weights(run: StockRun, path: Path, config: dict[str, Any] | None, options: Options) -> tuple[Contents, Examined]:
    """Those of all models, and what was found of the first, which the config is of."""
    contents, all_examined = Contents(), []
    for folder, weights in zip(model_folders(len(run.models)), run.models, strict=True):
        if not folder:
            weights = _as_adapter_if_any(weights, path)
        for stem, checkpoint in weights.items():
            examined = examine(checkpoint, None if folder or posixpath.dirname(stem) else config)
            if lost := [finding for finding in examined.findings if finding.kind in LOSSES]:
                subjects = abbreviate(lost[0].subjects, 3)
                raise DamagedError(f"{path}: {lost[0].problem} ({subjects}) {lost[0].cause} {lost[0].remedy}")
            part = contents_of(examined, options, posixpath.basename(stem))
            home = posixpath.join(folder, posixpath.dirname(stem))
            for each in part.sets:
                # Only the model at the root of its folder may be read from shards.
                splittable = each.splittable and not posixpath.dirname(stem)
                contents.sets.append(replace(each, stem=posixpath.join(home, each.stem), splittable=splittable))
            contents.configs += part.configs if examined.architecture else []
            all_examined.append(examined)
    return contents, all_examined[0]


def _as_adapter_if_any(weights: dict[str, Checkpoint], path: Path) -> dict[str, Checkpoint]:
    """Beside an engine's files, Trainer saves the adapter, which tells the names that PEFT will look for."""
    beside = plain_weights(path, 0)
    if "model" in weights and beside.keys() == {ADAPTER}:
        return {ADAPTER: adapter_of(weights["model"], list(beside[ADAPTER].tensors))}
    return weights


def _add_records(contents: Contents, translated: Translated, run: StockRun) -> None:
    contents.state = state = translated.state
    for index, record in enumerate(translated.optimizers):
        contents.optimizer_records[posixpath.join(numbered("optimizer", index), GROUPS)] = record
    for index, scheduler in enumerate(translated.schedulers):
        contents.files[run.front_end.scheduler_file(index)] = stateful.pickled(scheduler)
    if run.client_state:
        client = stateful.capture(stateful.CLIENT_STATE, stateful.ClientState(run.client_state), may_pickle=False)
        contents.sets.append(stateful.tensor_set(client))
        contents.files[stateful.frame_file(client.name)] = stateful.frame_of(client, client.tensors.keys())
        contents.state = msgspec.structs.replace(state, objects=[client.name])
