"""Makes jobs take turns at one folder, where no lock does: across nodes, and in buckets.

A job writes a claim file and then lists the folder. If it finds another job's, it takes its own back and waits. Of two
jobs that come at once, at least one sees the other. A claim is renewed while the save lasts, and that of a job that has
died is passed over.
"""

from __future__ import annotations

import os
import random
import re
import threading
import time
import uuid
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from dist_tiedsave.core.errors import BucketError, UsageError
from dist_tiedsave.core.log import logger
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.stores import mounts

# A claim that has not been renewed for this long is a dead job's.
LEASE_SECONDS = 15.0
_RENEWALS_PER_LEASE = 5
# A renewal is a new file, whose name ends in a number, because some mounts cannot overwrite.
_CLAIM = re.compile(r"(?P<claim>claim-(?P<machine>[0-9a-f]+)-(?P<pid>\d+)-[0-9a-f]+)(\.\d+)?")

# The names of the claims that this process holds, or is about to.
_held: set[str] = set()


class Claim:
    def __init__(self, folder: Path) -> None:
        """The claim files go into `folder`."""
        self._folder = folder
        self.name = f"claim-{new_owner()}"
        self._released = threading.Event()
        self._renewing = threading.Thread(target=self._renew, name="dist_tiedsave claim", daemon=True)
        self._first_seen: dict[str, float] = {}

    @property
    def is_held(self) -> bool:
        return self.name in _held

    def take(self, timeout: float) -> None:
        """Call `release` afterwards, even if this raises."""
        _held.add(self.name)
        deadline, has_warned = time.monotonic() + max(timeout, 1.2 * LEASE_SECONDS), False
        while not self._try():
            if time.monotonic() > deadline:
                raise UsageError(f"Another save is writing to {self._folder.parent}. Give each job its own folder.")
            if not has_warned:
                logger.warning("Another job is saving to %s, or has just died there. Waiting.", self._folder.parent)
                has_warned = True
            time.sleep(random.SystemRandom().uniform(0.1, 1.0))  # not the generator that training draws from
        self._renewing.start()

    def release(self) -> None:
        """A file that cannot be deleted now does no harm: its lease runs out."""
        if not self.is_held:
            return
        self._released.set()
        if self._renewing.is_alive():
            self._renewing.join()
        _held.discard(self.name)
        with suppress(OSError, BucketError):
            disk.delete(self._folder / self.name)
            disk.delete_empty_folder(self._folder)

    def _try(self) -> bool:
        own = self._folder / self.name
        try:
            disk.make_folder(self._folder)
            disk.write_bytes(own, b"\n")
            with disk.cached_listing(self._folder):
                if not any(map(self._is_rival, disk.names_in(self._folder))):
                    return True
        except FileNotFoundError:  # the other job has just renewed its claim, or ended and removed the folder
            pass
        disk.delete(own)
        return False

    def _is_rival(self, name: str) -> bool:
        found = _CLAIM.fullmatch(name)
        if found is None or found["claim"] == self.name:
            return False
        if found["machine"] == _machine() and _has_ended(int(found["pid"]), found["claim"]):
            return False
        # Both times are the store's, so the nodes' clocks need not agree.
        age = (disk.status(self._folder / self.name).mtime_ns - disk.status(self._folder / name).mtime_ns) / 1e9
        watched = time.monotonic() - self._first_seen.setdefault(name, time.monotonic())
        return max(age, watched) < LEASE_SECONDS

    def _renew(self) -> None:
        number = 0
        while not self._released.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
            number += 1
            with suppress(OSError, BucketError):  # the save itself will meet the same failure, and report it
                disk.write_bytes(self._folder / f"{self.name}.{number}", b"\n")
                disk.delete(self._folder / f"{self.name}.{number - 1}")
        if number:
            with suppress(OSError, BucketError):
                disk.delete(self._folder / f"{self.name}.{number}")


def new_owner() -> str:
    """A new name, from which others can tell the node and the process."""
    return f"{_machine()}-{os.getpid()}-{uuid.uuid4().hex}"


def has_owner_ended(owner: str, in_use: Collection[str]) -> bool | None:
    """Returns None if that process is on another node. In this process, any owner has ended that is not `in_use`."""
    machine, pid, _ = owner.split("-")
    if machine != _machine():
        return None
    return owner not in in_use if int(pid) == os.getpid() else _has_ended(int(pid), owner)


def _machine() -> str:
    """A name that is equal for processes that can see each other's ids."""
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return f"{zlib.crc32(f'{mounts.node_id()} {namespace}'.encode()):08x}"


def _has_ended(pid: int, claim: str) -> bool:
    import psutil

    if pid == os.getpid():
        return claim not in _held
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)
