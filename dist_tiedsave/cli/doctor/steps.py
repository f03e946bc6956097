"""Takes the ranks through the doctor's steps together, so that all learn of a failure on any.

They talk through the launcher's key-value store, because the process group is one of the things under test.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from torch.distributed import HashStore, PrefixStore, rendezvous  # type: ignore[attr-defined]

from dist_tiedsave.cli.doctor.diagnosis import Failure
from dist_tiedsave.core.errors import as_ours

# After a failure the other ranks may be held in a collective, so they are not waited for any longer than this.
_GRACE_SECONDS = 10.0
_POLL_SECONDS = 0.02
_SEE_LOG = "See the log of that rank. If it is only slow, raise --timeout."


class StepFailedError(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.cause)
        self.failure = failure


def is_launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


class Steps:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self.rank, self.size = (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if is_launched() else (0, 1)
        self._store: Any = HashStore()
        self._has_met = False

    def meet(self) -> None:
        """Collective."""
        if not is_launched():
            return
        try:
            store, _, _ = next(rendezvous("env://", timeout=timedelta(seconds=self._timeout)))
        except (RuntimeError, ValueError) as error:
            remedy = "Start the command on every node, with a MASTER_ADDR and MASTER_PORT that all of them can reach."
            raise StepFailedError(Failure("meet", [self.rank], str(as_ours(error)), remedy)) from error
        # torchrun keeps its store when it restarts the ranks.
        self._store = PrefixStore(f"doctor/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        self._has_met = True

    def store_for_job(self) -> Any:
        """The store for the process group, whose keys must not meet those of the steps."""
        return PrefixStore("job", self._store)

    def run(self, step: str, remedy: str, work: Callable[[], Any], *, brief: bool = False) -> list[Any]:
        """Returns each rank's result, as JSON gives it back, or raises StepFailedError on all ranks. Collective.

        A step that follows a failure is `brief`, since a rank may be gone.
        """
        seconds = _GRACE_SECONDS if brief else self._timeout
        result, cause = None, None
        try:
            result = work()
        except Exception as error:
            cause = str(as_ours(error))
        try:
            if cause is not None:
                self._store.compare_set(f"{step}/first cause", "", cause)
            self._store.set(f"{step}/{self.rank}", json.dumps({"result": result, "cause": cause}))
            answers = self._answers(step, seconds)
            if self._store.check([f"{step}/first cause"]):
                first = self._store.get(f"{step}/first cause").decode()
                failed = [rank for rank, answer in answers.items() if answer["cause"] == first]
                raise StepFailedError(Failure(step, failed, first, remedy))
        except RuntimeError as error:
            lost = "Rank 0, or the launcher that hosts the job's store, has ended."
            failure = Failure(step, [self.rank], cause, remedy) if cause else Failure(step, [0], lost, _SEE_LOG)
            raise StepFailedError(failure) from error
        if silent := [rank for rank in range(self.size) if rank not in answers]:
            raise StepFailedError(Failure(step, silent, f"No answer came within {seconds:g} s.", _SEE_LOG))
        return [answers[rank]["result"] for rank in range(self.size)]

    def leave(self) -> None:
        """A launcher kills all ranks once one has failed, so none leaves until all have printed. Collective."""
        if not self._has_met:
            return
        with suppress(RuntimeError):  # the store may be gone, and then there is nobody to wait for
            self._store.set(f"printed/{self.rank}", "")
            self._wait_for_all("printed", _GRACE_SECONDS)
            self._store.set(f"left/{self.rank}", "")
            if self.rank == 0:  # it may host the store
                self._wait_for_all("left", _GRACE_SECONDS)

    def _answers(self, step: str, seconds: float) -> dict[int, Any]:
        self._wait_for_all(step, seconds)
        keys = {rank: f"{step}/{rank}" for rank in range(self.size)}
        return {rank: json.loads(self._store.get(key)) for rank, key in keys.items() if self._store.check([key])}

    def _wait_for_all(self, step: str, seconds: float) -> None:
        keys, deadline = [f"{step}/{rank}" for rank in range(self.size)], time.monotonic() + seconds
        while not self._store.check(keys) and time.monotonic() < deadline:
            if self._store.check([f"{step}/first cause"]):
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            time.sleep(_POLL_SECONDS)
