"""The gloo group over which a team talks: making it, keeping it between saves, and hanging up."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from dist_tiedsave.compat.distributed import another_connection, gloo_group, prefixed
from dist_tiedsave.core.errors import RankError
from dist_tiedsave.transfer.attempt import lasting_store
from dist_tiedsave.transfer.job_store import arrival_timeout, channel_for, roll_call, world
from dist_tiedsave.transfer.network import own_address

OBJECT_TAG, TREE_TAG, _HELLO_TAG, _HANG_UP_TAG, FIRST_DATA_TAG = 0, 1, 2, 16, 64
_LEAST_SECONDS, _MOST_SECONDS = 30.0, 86_400.0


class Links:
    """A gloo group, and the ranks that this one is connected to. At first those are its neighbours in a binary tree."""

    def __init__(self, group: Any) -> None:
        self.group, self._rank = group, group.rank()
        self.parent = (self._rank - 1) // 2 if self._rank else None
        self.children = [child for child in (2 * self._rank + 1, 2 * self._rank + 2) if child < group.size()]
        self.peers: frozenset[int] = frozenset()
        self.add(self.children if self.parent is None else [self.parent, *self.children])

    def add(self, peers: Iterable[int]) -> None:
        """Each of them must add this rank too. All go through their peers in order, so none waits in a circle."""
        for peer in sorted(peers):
            greet = self.group.send if peer > self._rank else self.group.recv
            greet([torch.zeros(1, device="cpu")], peer, _HELLO_TAG).wait()
            self.peers |= {peer}

    def hang_up(self) -> None:
        """Closes the connections, which wakes every rank that waits for this one."""
        global _kept
        if _kept and _kept[1] is self:
            _kept = None
        # gloo has no abort, but a wait that times out closes all connections of its network interface.
        for interface in range(os.environ.get("GLOO_SOCKET_IFNAME", "").count(",") + 1):
            for peer in self.peers:
                with suppress(RuntimeError):
                    nothing = torch.empty(1, device="cpu")
                    self.group.recv([nothing], peer, _HANG_UP_TAG + interface).wait(timedelta(milliseconds=1))


# The main thread's group, kept between saves, with the job's own group that it was made under.
_kept: tuple[object, Links] | None = None


def connect(call: str, folder_name: str, timeout: float) -> tuple[str, Links]:
    """Waits for all ranks. Returns the key of their meeting in `lasting_store()`, and their group. Collective."""
    global _kept
    main = threading.current_thread() is threading.main_thread()
    group = _kept[1] if main and _kept and _kept[0] is dist.group.WORLD else None
    with _connecting(call):
        key, reuse = roll_call(channel_for(folder_name), call, timeout, connected=group is not None)
        if group is None or not reuse:
            group = _new_group(key, min(max(timeout, _LEAST_SECONDS), _MOST_SECONDS))
    if main:
        _kept = (dist.group.WORLD, group)
    return key, group


def connect_apart(call: str, timeout: float) -> Links:
    """A group for the caller alone, whose messages wait as long as a rank may be late. Collective."""
    with _connecting(call):
        key, _ = roll_call("apart", call, timeout, connected=False)
        return _new_group(key, min(arrival_timeout(timeout), _MOST_SECONDS))


@contextmanager
def _connecting(call: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankError(
            f"The ranks could not connect for {call}: {error}. If all are alive, set GLOO_SOCKET_IFNAME "
            "to the network interface that joins the nodes."
        ) from error


def _new_group(key: str, timeout: float) -> Links:
    address = own_address(prefixed(f"{key}/network", lasting_store()), timeout)
    store = prefixed(f"dist_tiedsave/{key}/gloo", another_connection())
    return Links(gloo_group(store, *world(), timedelta(seconds=timeout), address))
