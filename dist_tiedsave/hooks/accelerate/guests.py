"""Under DDP rank 0 saves alone. The other ranks, if they call save_state, add what only they have."""

from __future__ import annotations

import hashlib
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from dist_tiedsave.compat.accelerate import held
from dist_tiedsave.core.errors import TiedSaveError, as_ours
from dist_tiedsave.core.log import warn_once
from dist_tiedsave.core.ties import find_ties
from dist_tiedsave.format.manifest import MANIFEST
from dist_tiedsave.hooks.accelerate import rank_files
from dist_tiedsave.hooks.accelerate.live import users_hooks
from dist_tiedsave.hooks.accelerate.stock import ALL_STATE, call_stock, weights_for_hooks
from dist_tiedsave.pipeline.save.staged_save import StagedSave
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.commit.staging import Staging
from dist_tiedsave.storage.stores import local
from dist_tiedsave.storage.stores.retry_deadline import PATIENCE
from dist_tiedsave.training.data import saved_places
from dist_tiedsave.training.run import Run
from dist_tiedsave.training.save.fallback import DescribedRun
from dist_tiedsave.training.state import stateful
from dist_tiedsave.transfer.arrival.guests import ANY_TEAM, TOGETHER, Invitation, Occasion, find_invitation
from dist_tiedsave.transfer.team import meet

# What a rank that cannot see the draft may send through the job's store, which refuses a value of 8 MiB.
_LARGEST_FRAME = 1 << 20
# Begins what rank 0 sends in place of a welcome if it has nothing to save.
_FAILED = b"failed: "


class _Welcome(msgspec.Struct, frozen=True):
    """What rank 0 tells its guests."""

    # The fields of its Staging.
    target: str
    save_id: str
    name: str
    can_rename: bool
    outside: str | None
    objects: dict[str, stateful.Summary]


def signature(accelerator: Any, path: Path, described: DescribedRun, *, in_background: bool) -> str | None:
    """A digest of all that a team would have to agree on. Ranks that differ in any of it can still be guests.

    Hooks and the lower rungs run other people's code, which may count on rank 0's being alone.
    """
    if users_hooks(accelerator, "save_hooks") or described.native or described.stock_weights:
        return None
    run = described.run
    models = [
        [
            (tie[0].dtype, tie[0].shape, [(t.name, t.trainable) for t in tie])
            for tie in find_ties(model.tensors.values())
        ]
        for model in described.models
    ]
    optimizers = [(optimizer.groups, optimizer.states) for optimizer in described.optimizers]
    facts = str(path), described.options, in_background, models, optimizers, len(run.schedules or ()), list(run.objects)
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def admit(invitation: Invitation, staged: StagedSave, described: DescribedRun) -> None:
    summaries = {captured.name: stateful.summarize(captured) for captured in described.objects}
    staging = staged.staging
    welcome = _Welcome(str(staging.target), staging.id, staging.name, staging.can_rename, staging.outside, summaries)
    invitation.admit(msgspec.msgpack.encode(welcome))


def take_parcels(invitation: Invitation, staged: StagedSave) -> int:
    """Puts the guests' files into the draft. Returns how many came in time."""
    parcels = invitation.close()
    if parcels:
        staged.take_in_guests_files()
    for parcel in parcels.values():
        for name, data in msgspec.msgpack.decode(parcel, type=dict[str, bytes]).items():
            staged.write(name, data)
    return len(parcels)


def visit(accelerator: Any, path: Path, described: DescribedRun, occasion: Occasion) -> bool:
    """Adds this rank's RNG and loader state, its objects' state where that differs, and what its hooks write.

    Returns False, having added nothing, if the ranks are to save together.
    """
    rank = accelerator.process_index
    PATIENCE.begin(described.options.timeout)
    with tempfile.TemporaryDirectory() as scratch:
        call_stock(accelerator, Path(scratch), ALL_STATE, {})
        rng_state = disk.read_bytes(Path(scratch, rank_files.rng_file(rank)))
    guest = find_invitation(occasion, described.options.timeout)
    welcome = guest.enter() if guest else None
    if welcome == TOGETHER:
        return False
    if welcome and welcome.startswith(_FAILED):
        raise TiedSaveError(f"On rank 0: {welcome.removeprefix(_FAILED).decode()}")
    if guest and welcome:
        try:
            parcel = _add_on_time(accelerator, path, described, msgspec.msgpack.decode(welcome, type=_Welcome))
        except BaseException as error:
            guest.fail(str(as_ours(error)))
            raise
        guest.leave(msgspec.msgpack.encode({**parcel, rank_files.rng_file(rank): rng_state}))
        return True
    # A checkpoint that is there and is not this save's must stay as it is.
    may_add = guest.was_committed() if guest else not disk.exists(path / MANIFEST)
    if may_add:
        rank_files.add(rng_state, path, rank, occasion.stamp)
        _run_hooks(accelerator, described, path)
    return True


def share_failure(error: TiedSaveError, accelerator: Any, path: Path, run: Run, timeout: float) -> bool:
    """For a rank that could not describe its state. The others raise its error, or at least do not wait for it.

    Returns False, having told nobody, if the ranks are to meet as one team.
    """
    occasion = Occasion.now(path.name, rank_files.stamp(run), ANY_TEAM)
    if accelerator.is_main_process:
        Invitation(occasion, timeout).admit(_FAILED + str(error).encode())
        return True
    guest = find_invitation(occasion, timeout)
    welcome = guest.enter() if guest else None
    if guest and welcome and welcome != TOGETHER:
        guest.fail(str(error))
    return welcome != TOGETHER


def _add_on_time(accelerator: Any, path: Path, described: DescribedRun, welcome: _Welcome) -> dict[str, bytes]:
    """Returns the files that have to go through rank 0."""
    told = Staging(
        disk.as_path(welcome.target), welcome.save_id, welcome.name, welcome.can_rename, False, welcome.outside
    )
    seen = told.as_seen_from(path)
    folder = seen.folder if seen else None
    # On a disk of its own, the files of this rank's hooks stay on its node, as in stock.
    _run_hooks(accelerator, described, folder or path)
    parcel = saved_places.rank_files(described.places, described.run)
    for captured in (captured for captured in described.objects if captured.name in welcome.objects):
        name = stateful.frame_file(captured.name, accelerator.process_index)
        frame = stateful.own_frame(captured, welcome.objects[captured.name])
        if frame is None:
            continue
        if folder:
            disk.make_folder((folder / name).parent)
            disk.write_bytes(folder / name, frame)
        elif len(frame) <= _LARGEST_FRAME:
            parcel[name] = frame
        else:
            warn_once(
                f"The state of object {captured.name} from register_for_checkpointing differs from rank 0's, and this "
                "node cannot see the folder, so only rank 0's is kept. Turn on save_on_each_node."
            )
    return parcel


def _run_hooks(accelerator: Any, described: DescribedRun, folder: Path) -> None:
    hooks = users_hooks(accelerator, "save_hooks").values()
    if not hooks:
        return
    weights = weights_for_hooks(accelerator, described.run)
    with (
        meet("save_state", folder.name, described.options.timeout, alone=True) as team,
        local.writing_into(folder) as real_path,
        team.ticking_while(lambda: disk.size_under(real_path)),
    ):
        for hook in hooks:
            hook(held(accelerator, "models"), weights, str(real_path))
