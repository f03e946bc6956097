"""Keeps one attempt at a job from reading what an earlier one left in the job's store.

torchrun's store outlives a restart, and its count of restarts can differ between nodes. So rank 0 gives each attempt
a random name when it first comes here, and all our keys lie under that name. No rank waits for another here, so one
that comes before rank 0 finds the name of the dead attempt. It tells that by a key that each rank claims:

| this rank's key is     | the attempt is                       | so the rank                                        |
|------------------------|--------------------------------------|----------------------------------------------------|
| another process's      | dead                                 | waits in an empty one, until rank 0 names the next |
| free, or already its   | alive, unless this rank died earlier | uses it, and moves on if rank 0 names another      |
"""

from __future__ import annotations

import threading
import uuid
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from dist_tiedsave.compat.distributed import default_store, prefixed


@dataclass
class _Member:
    """This process, in one process group."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    # The attempt that rank 0 is known to be alive in.
    confirmed: str | None = None


_members: WeakKeyDictionary[Any, _Member] = WeakKeyDictionary()
_lock = threading.Lock()


def lasting_store() -> Any:
    """Our part of the job's store, which all attempts share."""
    return prefixed("dist_tiedsave", default_store())


def current_attempt() -> str:
    """The name of the attempt that this rank takes to be running. Not collective."""
    rank, store = dist.get_rank(), lasting_store()
    with _lock:
        member = _members.setdefault(dist.group.WORLD, _Member())
        if rank == 0 and member.confirmed is None:
            store.set("attempt", member.id)
            member.confirmed = member.id
    if member.confirmed:
        return member.confirmed
    name: str = store.compare_set("attempt", "", "none").decode()
    while store.compare_set(f"{name}/process/{rank}", "", member.id).decode() != member.id:
        name += "+"
    return name


def confirm_attempt(name: str) -> None:
    """Call this once rank 0 has answered. A rank that outlives its attempt then never claims a key in the next."""
    _members[dist.group.WORLD].confirmed = name


def announce_start() -> None:
    """The sooner rank 0 names the attempt, the surer it is that no rank uses a dead one. Not collective."""
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        current_attempt()
