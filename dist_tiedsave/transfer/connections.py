"""The gloo group over which a team talks: making it, keeping it between saves, and hanging up."""

from __future__ import annotations

import os
import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from dist_tiedsave.compat.distributed import another_connection, gloo_group, prefixed
from dist_tiedsave.core.errors import RankError
from dist_tiedsave.transfer.attempt import lasting_store
from dist_tiedsave.transfer.network import own_address
from dist_tiedsave.transfer.store import arrival_timeout, channel_for, roll_call, world

OBJECT_TAG, TREE_TAG, _HANG_UP_TAG, FIRST_DATA_TAG = 0, 1, 16, 64
_LEAST_SECONDS, _MOST_SECONDS = 30.0, 86_400.0

# The main thread's group, kept between saves, with the job's own group that it was made under.
_kept: tuple[object, Any] | None = None


def connect(call: str, folder_name: str, timeout: float) -> tuple[str, Any]:
    """Waits for all ranks. Returns the key of their meeting in `lasting_store()`, and their group. Collective."""
    global _kept
    main = threading.current_thread() is threading.main_thread()
    group = _kept[1] if main and _kept and _kept[0] is dist.group.WORLD else None
    try:
        key, reuse = roll_call(channel_for(folder_name), call, timeout, connected=group is not None)
        if not reuse:
            group = _new_group(key, min(max(timeout, _LEAST_SECONDS), _MOST_SECONDS))
    except RuntimeError as error:
        raise _cannot_connect(call, error) from error
    if main:
        _kept = (dist.group.WORLD, group)
    return key, group


def connect_apart(call: str, timeout: float) -> Any:
    """A group for the caller alone, whose collectives wait as long as a rank may be late. Collective."""
    try:
        key, _ = roll_call("apart", call, timeout, connected=False)
        return _new_group(key, min(arrival_timeout(timeout), _MOST_SECONDS))
    except RuntimeError as error:
        raise _cannot_connect(call, error) from error


def _cannot_connect(call: str, error: Exception) -> RankError:
    return RankError(
        f"The ranks could not connect for {call}: {error}. If all are alive, set GLOO_SOCKET_IFNAME "
        "to the network interface that joins the nodes."
    )


def _new_group(key: str, timeout: float) -> Any:
    address = own_address(prefixed(f"{key}/network", lasting_store()), timeout)
    store = prefixed(f"dist_tiedsave/{key}/gloo", another_connection())
    return gloo_group(store, *world(), timedelta(seconds=timeout), address)


def hang_up(group: Any) -> None:
    """Closes the group's connections, which wakes every rank that waits for this one."""
    global _kept
    if _kept and _kept[1] is group:
        _kept = None
    # gloo has no abort, but a wait that times out closes all connections of its network interface.
    for interface in range(os.environ.get("GLOO_SOCKET_IFNAME", "").count(",") + 1):
        for peer in (peer for peer in range(group.size()) if peer != group.rank()):
            with suppress(RuntimeError):
                nothing = torch.empty(1, device="cpu")
                group.recv([nothing], peer, _HANG_UP_TAG + interface).wait(timedelta(milliseconds=1))
