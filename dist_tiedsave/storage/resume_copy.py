"""The first model's weights in a folder of their own, where the root of a checkpoint holds something else.

That is an export, or whatever a subclass of Trainer or a callback has written. The folder lies two levels down and has
no config, because Trainer and its kin take any subfolder with an adapter's file for a further adapter.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import msgspec

from dist_tiedsave.format.manifest import Manifest, SetRecord
from dist_tiedsave.format.run_state import RunState
from dist_tiedsave.storage import disk, local
from dist_tiedsave.storage.folder import Folder

RESUME_COPY = "resume/weights"
_OTHER_SETS = re.compile(r"(optimizer(_\d+)?|objects|model_\d+)/.*")


def first_models_stems(manifest: Manifest, state: RunState) -> list[str]:
    """There are none if other code wrote its weights."""
    folder = state.models[0] if state.models else None
    if folder is None:
        return []
    if folder:
        return [stem for stem in manifest.sets if stem.startswith(f"{folder}/")]
    return [stem for stem in manifest.sets if not _OTHER_SETS.fullmatch(stem)]


def files_of(manifest: Manifest, stems: Collection[str]) -> list[str]:
    return [name for stem in stems for name in manifest.sets[stem].files]


def with_first_model_in(folder: str, state: RunState) -> dict[str, object]:
    return msgspec.structs.replace(state, models=[folder, *state.models[1:]]).to_json()


def set_aside(checkpoint: Folder, state: RunState, staged: Path) -> Manifest:
    """Stages the weights at the root as the copy for resuming. Returns the manifest that has them there."""
    manifest = checkpoint.manifest
    assert manifest
    stems = first_models_stems(manifest, state)
    moved = {name: posixpath.join(RESUME_COPY, name) for name in files_of(manifest, stems)}
    for name, new_name in moved.items():
        disk.make_folder((staged / new_name).parent)
        if not local.share(staged / new_name, of=checkpoint.locate(name)):
            disk.copy(checkpoint.locate(name), staged / new_name)
            disk.sync(staged / new_name)
    sets: dict[str, SetRecord] = {}
    for stem, record in manifest.sets.items():
        if stem in stems:
            sets[posixpath.join(RESUME_COPY, stem)] = replace(record, files=[moved[name] for name in record.files])
        else:
            sets[stem] = record
    files = {moved.get(name, name): record for name, record in manifest.files.items()}
    return replace(manifest, sets=sets, files=files, state=with_first_model_in(RESUME_COPY, state))
