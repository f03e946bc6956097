"""Makes the manifest of a save: what it holds, and what of the checkpoint before it goes or stays."""

from __future__ import annotations

import functools
import importlib.metadata
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

from dist_tiedsave.core.errors import DamagedError, UsageError
from dist_tiedsave.core.log import logger, warn_once
from dist_tiedsave.core.names import ADAPTER
from dist_tiedsave.foreign.stock_folder import front_end_of, kinds_in
from dist_tiedsave.format.manifest import Manifest, Provenance
from dist_tiedsave.format.run_state import PLAIN, RunState, StateKind
from dist_tiedsave.pipeline.save.contents import Contents
from dist_tiedsave.storage import disk, stock
from dist_tiedsave.storage.commit.obsolete import obsolete_files
from dist_tiedsave.storage.commit.staging import Staging
from dist_tiedsave.storage.folder import Folder, open_leniently, parse_run_state
from dist_tiedsave.storage.resume_copy import RESUME_COPY, files_of, first_models_stems, set_aside
from dist_tiedsave.storage.series import check_intact, checkpoint_at

_EDITABLE = (".json", ".md", ".txt", ".jinja", ".py", ".yaml", ".yml", ".model", ".jsonl", ".log", ".csv", ".tsv")
_OURS = ("groups.json", ".stripes.json")


def is_editable(name: str) -> bool:
    """People edit configs and tokenizers, and scripts append to logs, so those have no checksum."""
    return name.endswith(_EDITABLE) and not name.endswith(_OURS)


def provenance(ranks: int) -> Provenance:
    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    return Provenance(now, ranks, _version_of("dist-tiedsave"), _version_of("torch"))


@functools.cache
def _version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def reconcile(contents: Contents, is_non_finite: bool, new: Manifest, staging: Staging) -> Manifest | None:
    """Completes `new` with what it replaces in the target and what it carries over, or returns None to drop it.

    new is                          the target holds     and that
    training state                  training state       is replaced whole
    training state, not finite      finite weights       stays as it is, and `new` is dropped
    training state that keeps it    an export            is carried over
    an export of the same weights   training state       is carried over
    an export of other weights      training state       is carried over, with its own weights set aside

    For example, the target holds training state with its weights in two shards, and `new` exports one
    model.safetensors. The result `replaces` both shards and their index, and has the optimizer's set, the RNG files and
    the earlier `state`. If a tensor has another checksum than it had, it also has both shards as the copy for resuming.
    """
    target = staging.target
    if contents.amends:
        return _joined(contents.amends, new, state=contents.amends.state)
    earlier = open_leniently(target)
    if is_non_finite and staging.may_replace_files and _would_lose_finite(earlier, contents):
        return None
    if contents.keeps_export:
        new = _with_export(new, earlier)
    partial = [tensor_set.stem for tensor_set in contents.sets if tensor_set.partial]
    obsolete = obsolete_files(earlier, new, partial) - new.files.keys()
    _refuse_obstacles(new, target, obsolete)
    _warn_of_other_weights(new, target, obsolete)
    if earlier.manifest and new.state is None:
        new = _with_earlier_files(new, earlier, obsolete, staging)
    return replace(new, replaces=sorted(obsolete - new.files.keys()))


def export_in(folder: Folder) -> list[str]:
    """The files of the export that a folder holds, beside training state or alone, if it holds one."""
    if not disk.is_folder(folder.path):
        return []
    if folder.manifest and folder.has_run_state:
        return [name for name in folder.manifest.export if disk.exists(folder.locate(name))]
    front_end = front_end_of(folder.path)
    if front_end and front_end.has_stock_save and kinds_in(folder.path)[0] == "plain":
        return []  # the weights are those of a stock checkpoint
    names = disk.names_in(folder.path)
    weights = [name for name in names if any(stock.holds_weights_of(stem, name) for stem in stock.CONFIGS)]
    listed = [name for name in folder.manifest.files if disk.exists(folder.locate(name))] if folder.manifest else []
    return sorted({*weights, *listed})


def _would_lose_finite(earlier: Folder, contents: Contents) -> bool:
    checkpoint = checkpoint_at(earlier.path)
    if checkpoint is None:
        return bool(export_in(earlier)) and not contents.keeps_export
    with suppress(DamagedError):
        check_intact(earlier)
        return not checkpoint.is_non_finite
    return False


def _with_export(new: Manifest, earlier: Folder) -> Manifest:
    """Weights that a hook has just written at the root take the place of the export's."""
    rewritten = stock.stems_of(new)
    names = [name for name in export_in(earlier) if not any(stock.holds_weights_of(s, name) for s in rewritten)]
    old = earlier.manifest or Manifest("", {}, {})
    export = replace(old, files={name: old.files.get(name) for name in names if name not in new.files})
    return replace(_joined(export, new, state=new.state), export=list(export.files))


def _with_earlier_files(export: Manifest, earlier: Folder, obsolete: Collection[str], staging: Staging) -> Manifest:
    """Carries over what the export does not replace. The last two rows of `reconcile`'s table are here."""
    old, exported = earlier.manifest, list(export.files)
    assert old
    state = None
    with suppress(DamagedError):
        state = parse_run_state(earlier)
    needed = files_of(old, first_models_stems(old, state)) if state else []
    is_overwritten = any(name in obsolete or name in export.files for name in needed)
    if not _has_same_weights(old, export):
        if state is None:
            return export
        if is_overwritten:
            try:
                earlier.check_sizes(needed)
            except DamagedError:
                return export  # the checkpoint had lost its weights already
            old = set_aside(earlier, state, staging.folder)
        elif not _has_weights_elsewhere(state):
            logger.warning("%s held a checkpoint of other weights. It can no longer be resumed from.", earlier.path)
            return export
    gone = {name for name in old.files if name in obsolete or not disk.exists(earlier.path / name)}
    gone -= {name for name in old.files if disk.exists(staging.folder / name) and name.startswith(RESUME_COPY)}
    kept = replace(old, files={name: record for name, record in old.files.items() if name not in gone})
    if old.state is None:
        return _joined(kept, export, state=None)
    exported += [name for name in old.export if name in kept.files and name not in exported]
    return replace(_joined(kept, export, state=old.state), export=exported)


def _has_weights_elsewhere(state: RunState) -> bool:
    """Whether a resume does without those at the root. An engine's own files hold them too."""
    return state.models[:1] not in ([""], [None]) or (state.kind is not StateKind.PORTABLE and state.engine != PLAIN)


def _joined(old: Manifest, new: Manifest, state: object | None) -> Manifest:
    """Adds to `new` the files of `old`, and those of its sets that have all of theirs."""
    sets = {stem: record for stem, record in old.sets.items() if set(record.files) <= old.files.keys()}
    return replace(new, sets={**sets, **new.sets}, files={**old.files, **new.files}, state=state)


def _has_same_weights(old: Manifest, new: Manifest) -> bool:
    """Weights that stock code wrote have no checksum for each tensor, so they never count as the same."""
    in_both = {stem: stem for stem in stock.stems_of(old) & stock.stems_of(new)} | stock.twins(old, new)
    return all(a in old.sets and b in new.sets and old.sets[a].crc32 == new.sets[b].crc32 for a, b in in_both.items())


def _refuse_obstacles(new: Manifest, target: Path, obsolete: Collection[str]) -> None:
    """After the commit there is no way back, and a file cannot be moved to where a folder is, nor into a file."""
    obstacles = [name for name in new.files if disk.is_folder(target / name) and not disk.is_link(target / name)]
    for folder in {parent.as_posix() for name in new.files for parent in Path(name).parents}:
        if disk.exists(target / folder) and not disk.is_folder(target / folder) and folder not in obsolete:
            obstacles.append(folder)
    if obstacles:
        raise UsageError(
            f"{target / obstacles[0]} is in the way: this checkpoint needs that name. Nothing was saved. "
            "Rename it, or save to another folder."
        )


def _warn_of_other_weights(new: Manifest, target: Path, obsolete: Collection[str]) -> None:
    """People keep an adapter beside its base, or a model in two formats, on purpose. So these are never deleted."""
    stems = stock.stems_of(new) & stock.CONFIGS.keys()
    if not stems:
        return
    left = sorted(name for name in disk.names_in(target) if name not in obsolete and name not in new.files)
    for stem in stock.CONFIGS:
        name = next((name for name in left if stock.holds_weights_of(stem, name)), None)
        if name and (stem in stems or ADAPTER not in {stem, *stems}):
            warn_once(
                f"{target / name} is from an earlier save, and is kept. Delete it if its weights are out of date."
            )
        elif name:
            warn_once(
                f"{target} now holds both a model and an adapter, and from_pretrained applies the one to the other. "
                f"If that is not wanted, delete the earlier {name} and {stock.CONFIGS[stem][0]}."
            )
