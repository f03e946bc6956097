"""Under DDP rank 0 may save alone. The other ranks, if they call save_state, add the files that only they have."""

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
from dist_tiedsave.hosts.accelerate import rng_file
from dist_tiedsave.pipeline.save.staged_save import StagedSave
from dist_tiedsave.storage import disk, local
from dist_tiedsave.storage.commit.staging import StagingFolder
from dist_tiedsave.storage.stores.retry_deadline import RETRY_DEADLINE
from dist_tiedsave.training.data import saved_places
from dist_tiedsave.training.save.fallback import DescribedRun
from dist_tiedsave.training.state import stateful
from dist_tiedsave.transfer.arrival import Collector, Contributor, Status
from dist_tiedsave.transfer.team import meet

# What a rank that cannot see the staging folder may send through the job's store, which refuses a value of 8 MiB.
_LARGEST_FRAME = 1 << 20


class _Instructions(msgspec.Struct, frozen=True):
    """What rank 0 tells the ranks that add files."""

    # The fields of its StagingFolder.
    target: str
    save_id: str
    name: str
    outside: str | None
    objects: dict[str, stateful.Summary]


def signature(accelerator: Any, path: Path, described: DescribedRun, *, in_background: bool) -> str | None:
    """A digest of all that a team would have to agree on. Ranks that differ in any of it can still add their files.

    Hooks and the fallback formats run other people's code, which may count on rank 0's being alone.
    """
    if users_hooks(accelerator, "save_hooks") or described.why_not_portable or described.why_stock_weights:
        return None
    run = described.run
    models = [
        [
            (tie[0].dtype, tie[0].shape, [(t.name, t.trainable) for t in tie])
            for tie in find_ties(model.tensors.values())
        ]
        for model in described.models
    ]
    # Under ZeroRedundancyOptimizer, each rank has the state of other parameters.
    optimizers = [(each.groups, bool(each.optimizer.redundancy) or each.states) for each in described.optimizers]
    facts = str(path), described.options, in_background, models, optimizers, len(run.schedules or ()), list(run.objects)
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def request_files(collector: Collector, staged: StagedSave, described: DescribedRun) -> None:
    summaries = {captured.name: stateful.summarize(captured) for captured in described.objects}
    staging = staged.staging
    instructions = _Instructions(str(staging.target), staging.id, staging.name, staging.outside, summaries)
    collector.request_files(msgspec.msgpack.encode(instructions))


def collect_files(collector: Collector, staged: StagedSave) -> int:
    """Puts the other ranks' files into the staging folder. Returns how many ranks came in time."""
    deliveries = collector.collect()
    if deliveries:
        staged.take_in_other_ranks_files()
    for delivery in deliveries:
        for name, data in msgspec.msgpack.decode(delivery, type=dict[str, bytes]).items():
            staged.write(name, data)
    return len(deliveries)


def rng_state(accelerator: Any, timeout: float) -> bytes:
    """This rank's RNG file, as stock writes it."""
    RETRY_DEADLINE.begin(timeout)
    with tempfile.TemporaryDirectory() as scratch:
        call_stock(accelerator, Path(scratch), ALL_STATE, {})
        return disk.read_bytes(Path(scratch, rng_file(accelerator.process_index)))


def contribute(
    contributor: Contributor, accelerator: Any, path: Path, described: DescribedRun, rng: bytes, stamp: int
) -> None:
    """Adds this rank's RNG and loader state, its objects' state where that differs, and what its hooks write."""
    rank = accelerator.process_index
    if contributor.status is Status.RANK_0_FAILED:
        raise TiedSaveError(f"On rank 0: {contributor.message.decode()}")
    if contributor.status is Status.ON_TIME:
        try:
            instructions = msgspec.msgpack.decode(contributor.message, type=_Instructions)
            files = _add_on_time(accelerator, path, described, instructions)
        except BaseException as error:
            contributor.fail(str(as_ours(error)))
            raise
        contributor.deliver(msgspec.msgpack.encode({**files, rng_file(rank): rng}))
        return
    # A checkpoint that is there and is not this save's must stay as it is.
    may_add = contributor.was_committed() if contributor.status is Status.LATE else not disk.exists(path / MANIFEST)
    if may_add:
        rank_files.add(rng, path, rank, stamp)
        _run_hooks(accelerator, described, path)


def _add_on_time(
    accelerator: Any, path: Path, described: DescribedRun, instructions: _Instructions
) -> dict[str, bytes]:
    """Writes what it can into the staging folder, and returns the files that have to go through rank 0."""
    told = StagingFolder(
        disk.as_path(instructions.target),
        instructions.save_id,
        instructions.name,
        instructions.outside,
    )
    seen = told.as_seen_from(path)
    folder = seen.folder if seen else None
    # On a disk of its own, the files of this rank's hooks stay on its node, as in stock.
    _run_hooks(accelerator, described, folder or path)
    files = saved_places.rank_files(described.places, described.run)
    for captured in (captured for captured in described.objects if captured.name in instructions.objects):
        name = stateful.frame_file(captured.name, accelerator.process_index)
        frame = stateful.own_frame(captured, instructions.objects[captured.name])
        if frame is None:
            continue
        if folder:
            disk.make_folder((folder / name).parent)
            disk.write_bytes(folder / name, frame)
        elif len(frame) <= _LARGEST_FRAME:
            files[name] = frame
        else:
            files[name] = stateful.lost_frame()
            warn_once(
                f"The state of object {captured.name} from register_for_checkpointing differs from rank 0's, and this "
                "node cannot see the folder, so only rank 0's is kept, and a resume needs strict=False. "
                "Turn on save_on_each_node."
            )
    return files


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
