"""torch.distributed's private names, and the differences between its versions."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch.distributed as dist


def default_store() -> Any:
    """The key-value store through which the job's ranks found each other."""
    return dist.distributed_c10d._get_default_store()


def prefixed(prefix: str, store: Any) -> Any:
    return dist.PrefixStore(prefix, store)


def root_of(store: Any) -> Any:
    """The store beneath all prefixes."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def another_connection(root: Any) -> Any:
    """A TCPStore has one connection, so a thread that blocks on it holds up all others. Other stores poll.

    torch 2.6 has no `Store.clone`.
    """
    if isinstance(root, dist.TCPStore):
        return dist.TCPStore(root.host, root.port, is_master=False, timeout=root.timeout)
    return root


def collectives_so_far() -> int:
    """How many collectives this rank has begun on the job's own group."""
    group: Any = dist.group.WORLD
    count: int = group._get_sequence_number_for_group()
    return count


def set_timeout(group: Any, timeout: timedelta) -> None:
    """For a gloo group's later operations. torch 2.6 and 2.8 have no `set_timeout`."""
    group._set_default_timeout(timeout)
