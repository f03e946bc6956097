"""Keeps a checkpoint resumable after other code has rewritten its weights, as to split off a value head.

That code's files stay as it left them. The live weights, which are still of that step, become the copy for resuming.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from dist_tiedsave.core.errors import DamagedError
from dist_tiedsave.foreign.read import wrong_checksums
from dist_tiedsave.format.manifest import MANIFEST, Manifest
from dist_tiedsave.format.run_state import RunState
from dist_tiedsave.hosts import is_training_file
from dist_tiedsave.pipeline.save.after_commit import AfterCommit
from dist_tiedsave.pipeline.save.contents import Contents
from dist_tiedsave.pipeline.save.phases import finish, plan_files
from dist_tiedsave.pipeline.save.staged_save import Save, begin_staging
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import Folder, open_leniently
from dist_tiedsave.storage.resume_copy import RESUME_COPY, files_of, first_models_stems, with_first_model_in
from dist_tiedsave.storage.stores.protocol import Version
from dist_tiedsave.training.save.fallback import DescribedRun, choose_format


@dataclass(frozen=True)
class AsCommitted:
    manifest: Manifest
    versions: dict[str, Version | None]

    @classmethod
    def of(cls, path: Path) -> AsCommitted | None:
        manifest = open_leniently(path).manifest
        if manifest is None:
            return None
        return cls(manifest, {name: disk.version(path / name) for name in manifest.files})


@dataclass(frozen=True)
class Repair:
    # The checkpoint's manifest, without the checksums of what was rewritten.
    manifest: Manifest
    needs_weights: bool


def repair_for(path: Path, committed: AsCommitted) -> Repair | None:
    """None if nothing was rewritten, or if the folder is gone. Training state that has changed stays damaged."""
    current = open_leniently(path)
    folder = current if current.has_run_state else Folder(path, committed.manifest)
    manifest = folder.manifest
    assert manifest
    if not any(disk.exists(path / name) for name in manifest.files):
        return None
    touched = [name for name in manifest.files if disk.version(path / name) != committed.versions.get(name)]
    rewritten = [name for name in touched if not is_training_file(name) and not _is_intact(folder, name)]
    state = manifest.run_state(path / MANIFEST)
    assert state
    has_lost_weights = _has_lost_weights(manifest, state, committed.manifest, path)
    if not rewritten and current.has_run_state and not has_lost_weights:
        return None
    stems = [] if has_lost_weights else first_models_stems(manifest, state)
    if not state.has_our_weights or state.models == [None]:
        return None  # we have no weights of our own to add
    needs_weights = has_lost_weights or any(name in rewritten for name in files_of(manifest, stems))
    dropped = {stem for stem, record in manifest.sets.items() if set(record.files) & set(rewritten)}
    dropped.update(stems if needs_weights else ())
    unchecked = {*rewritten, *files_of(manifest, dropped)}
    files = {n: r for n, r in manifest.files.items() if n not in unchecked}
    files |= {name: None for name in sorted(unchecked) if disk.is_file(path / name)}
    sets = {stem: record for stem, record in manifest.sets.items() if stem not in dropped}
    values = with_first_model_in(RESUME_COPY, state) if needs_weights else manifest.state
    return Repair(replace(manifest, sets=sets, files=files, state=values), needs_weights)


def _has_lost_weights(manifest: Manifest, state: RunState, committed: Manifest, path: Path) -> bool:
    """As where a callback deletes them, and then exports something else, which writes a manifest without them."""
    before = committed.run_state(path / MANIFEST)
    assert before
    return state.models == before.models and not set(first_models_stems(committed, before)) <= manifest.sets.keys()


def apply_repair(save: Save, repair: Repair, described: DescribedRun, leads_node: bool | None) -> None:
    """Collective."""
    contents = Contents(amends=repair.manifest)
    if repair.needs_weights:
        contents.sets += choose_format(save.team, described).weights[0].contents(RESUME_COPY).sets
    finish(plan_files(begin_staging(save), contents), AfterCommit(leads_node))


def _is_intact(folder: Folder, name: str) -> bool:
    assert folder.manifest
    if folder.manifest.files[name] is None:
        return True
    stems = [stem for stem, record in folder.manifest.sets.items() if name in record.files]
    try:
        folder.check_sizes([name])
        return not wrong_checksums(folder, stems, [] if stems else [name], lambda nbytes: None)
    except DamagedError:
        return False
