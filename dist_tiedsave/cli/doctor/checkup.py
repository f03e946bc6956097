"""The doctor's steps, in order."""

from __future__ import annotations

import dataclasses
import functools
import os
import socket
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from dist_tiedsave.cli.doctor import process, versions
from dist_tiedsave.cli.doctor.diagnosis import Diagnosis, FileSystem, RankInfo, Speed
from dist_tiedsave.cli.doctor.scratch import Scratch, scratch_in
from dist_tiedsave.cli.doctor.steps import StepFailedError, Steps, is_launched
from dist_tiedsave.core.errors import StorageError, UsageError
from dist_tiedsave.storage.stores.retry_deadline import RETRY_DEADLINE

_DEVICES = "Check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES on every node."
_NETWORK = (
    "Start one rank for each GPU. Between nodes, set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to the network "
    "interface that joins them. NCCL_DEBUG=INFO says more."
)
_LIBRARIES = "torch and Accelerate fail here before anything is saved. Check their versions, and that the GPU is free."
_FOLDER = "Give a folder in which rank 0 may write, on a disk that has room."
_SAVE = f"{_FOLDER} If this is one, report the failure with the output of --json."
_RESUME = (
    "Do not rely on checkpoints made here. Upgrade any library that the notes call too old, or try another folder. "
    "If neither helps, report the failure with the output of --json."
)
_SPEED = "Free some space, or give a smaller --size."
_CLEAN_UP = "Delete it by hand. A save has to be able to delete files in its folder."


@contextmanager
def diagnose(folder: Path, nbytes: int, timeout: float) -> Iterator[Diagnosis]:
    """Print the diagnosis inside the block, whose end waits until all ranks have done so. Collective."""
    steps = Steps(timeout)
    RETRY_DEADLINE.begin(timeout)
    found = Diagnosis(str(folder), steps.rank, versions.installed())
    found.notes += versions.below_floors(found.versions)
    with process.own_settings(), process.stdout_to_stderr(), process.exit_on_sigterm(), process.noting(found.notes):
        try:
            steps.meet()
            _Checkup(steps, found, timeout).run(folder, nbytes)
        except StepFailedError as error:
            found.failure = error.failure
    try:
        yield found
    finally:
        steps.leave()
    # After a failure a collective may be under way, and this would wait for it.
    if found.backend and not found.failure:
        dist.destroy_process_group()


class _Checkup:
    def __init__(self, steps: Steps, found: Diagnosis, timeout: float) -> None:
        self._steps, self._found, self._timeout = steps, found, timeout

    def run(self, folder: Path, nbytes: int) -> None:
        found = self._found
        found.ranks = [RankInfo(**rank) for rank in self._step("devices", _DEVICES, self._describe_rank)]
        found.notes += versions.differences(found.ranks)
        if is_launched():
            self._step("network", _NETWORK, self._connect)
        self._step("train", _LIBRARIES, self._train)
        name = self._steps.run("name", _FOLDER, lambda: f".tiedsave-doctor-{uuid.uuid4().hex}")[0]
        scratch = scratch_in(folder, name)
        try:
            self._try_folder(scratch, nbytes)
            self._step("clean up", _CLEAN_UP, lambda: self._clean_up(scratch))
        except StepFailedError:
            # Rank 0 goes first: the parent folders that it made are not empty while another rank is still deleting.
            with suppress(StepFailedError):
                self._steps.run("clean up after a failure", _CLEAN_UP, lambda: self._clean_up(scratch), brief=True)
            raise
        finally:
            scratch.remove()

    def _step(self, step: str, remedy: str, work: Callable[[], Any]) -> list[Any]:
        results = self._steps.run(step, remedy, work)
        self._found.passed.append(step)
        return results

    def _describe_rank(self) -> dict[str, Any]:
        device, name = torch.device("cpu"), None
        if torch.cuda.is_available() and not process.launcher_asks_for_cpu():
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
            torch.cuda.set_device(device)
            name = torch.cuda.get_device_name(device)
        self._device = device
        return dataclasses.asdict(RankInfo(socket.gethostname(), str(device), name, self._found.versions))

    def _connect(self) -> None:
        steps, ranks = self._steps, self._found.ranks
        on_cpu = sorted({rank.host for rank in ranks if rank.device == "cpu"})
        if on_cpu and any(rank.device != "cpu" for rank in ranks):
            raise UsageError(f"Some ranks have a GPU, but torch finds none on {', '.join(on_cpu)}. {_DEVICES}")
        self._found.backend = "gloo" if on_cpu else "nccl"
        store, timeout = steps.store_for_job(), timedelta(seconds=self._timeout)
        dist.init_process_group(
            self._found.backend, store=store, rank=steps.rank, world_size=steps.size, timeout=timeout
        )
        # NCCL connects at the first collective.
        count = torch.ones(1, device=self._device)
        dist.all_reduce(count)
        count.item()

    def _train(self) -> None:
        # Imported in a step, so that an Accelerate that cannot be imported is reported with the versions.
        from dist_tiedsave.cli.doctor.trial import Trial

        self._trial = Trial(self._device, self._timeout)

    def _try_folder(self, scratch: Scratch, nbytes: int) -> None:
        found, trial = self._found, self._trial
        probed = self._step("folder", _FOLDER, lambda: self._open(scratch))[0]
        found.file_system = probed and FileSystem(**probed)
        sees = self._steps.run("look for the folder", _FOLDER, scratch.is_there)
        found.ranks_that_see_folder = [rank for rank, seeing in enumerate(sees) if seeing]
        found.notes += _limits(found.file_system, all(sees))
        for kind, background in (("foreground", False), ("background", True)):
            folder = scratch.path / kind
            self._step(f"{kind} save", _SAVE, functools.partial(trial.save, folder, background=background))
            self._step(f"{kind} resume", _RESUME, functools.partial(trial.resume, folder))
        speeds = self._step("speed", _SPEED, lambda: vars(trial.write_speed(scratch.path / "speed", nbytes)))
        found.write_speed = Speed(**speeds[0])

    def _open(self, scratch: Scratch) -> dict[str, Any] | None:
        if self._steps.rank != 0:
            return None
        scratch.make()
        file_system = scratch.file_system()
        return dataclasses.asdict(file_system) if file_system else None

    def _clean_up(self, scratch: Scratch) -> None:
        if self._steps.rank == 0:
            scratch.remove()
            if scratch.is_there():
                raise StorageError(f"{scratch.path} could not be deleted.")


def _limits(file_system: FileSystem | None, all_ranks_see_it: bool) -> Iterator[str]:
    if not all_ranks_see_it:
        yield "Ranks that do not see rank 0's folder send their share over the network. Resume with rank 0 on its node."
    if file_system and not file_system.rename:
        yield "Without rename, a save over an earlier one copies its files into place, which writes them twice."
    if file_system and not file_system.locks:
        yield "Without locks, two jobs take turns at a folder only if each soon sees the other's files."
