"""Takes the training state out of a run's older checkpoints, and leaves their weights."""

from __future__ import annotations

import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from dist_tiedsave.core.errors import TiedSaveError
from dist_tiedsave.core.log import logger
from dist_tiedsave.hosts import is_training_file
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.commit.recovery import taking_turn
from dist_tiedsave.storage.commit.staging import staging
from dist_tiedsave.storage.folder import open_folder, parse_run_state
from dist_tiedsave.storage.series import Checkpoint


def drop_older_state(own: list[Checkpoint], keep_state: int, timeout: float) -> None:
    """`own` is a run's checkpoints, newest first. Of those that can resume, only `keep_state` keep their state."""
    for checkpoint in own:
        if checkpoint.is_state_dropped:
            _finish_dropping(checkpoint.path, timeout)
    whole = [checkpoint.path for checkpoint in own if _can_resume(checkpoint)]
    for path in whole[keep_state:]:
        _drop_state(path, timeout)


def _can_resume(checkpoint: Checkpoint) -> bool:
    if checkpoint.state is None or checkpoint.is_non_finite:
        return False
    if checkpoint.has_only_weights or checkpoint.is_state_dropped:
        return False
    with suppress(TiedSaveError):
        open_folder(checkpoint.path).check_sizes()
        return not disk.is_link(checkpoint.path)
    return False


def _finish_dropping(path: Path, timeout: float) -> None:
    """A job that was killed after the commit has left the files, and nothing else would ever delete them."""
    with suppress(TiedSaveError):
        if not disk.is_link(path) and open_folder(path).staged:
            with taking_turn(path, timeout):
                pass


def _drop_state(path: Path, timeout: float) -> None:
    """It is a commit like any other: of a manifest without those files, which says to delete them."""
    folder = open_folder(path)
    manifest, state = folder.manifest, parse_run_state(folder)
    assert manifest and state
    if None in state.models:
        return  # the weights are in the engine's or a hook's own files
    gone = {name for name in manifest.files if is_training_file(name)}
    state = msgspec.structs.replace(
        state, thinned=True, optimizers=0, schedulers=[], native=None, per_rank=False, stamp=None
    )
    without_state = replace(
        manifest,
        id=uuid.uuid5(uuid.NAMESPACE_OID, manifest.id).hex,  # the same on each node that has a copy
        sets={stem: record for stem, record in manifest.sets.items() if gone.isdisjoint(record.files)},
        files={name: record for name, record in manifest.files.items() if name not in gone},
        replaces=sorted(gone),
        state=state.to_json(),
    )
    logger.info("Taking the optimizer state out of %s.", path)
    with staging(path, timeout, without_state.id) as staged:
        staged.commit(without_state, timeout)
