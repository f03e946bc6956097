"""torch.distributed's private names, and the differences between its versions."""

from __future__ import annotations

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from dist_tiedsave.compat.base import at_least, need


def _need(owner: object, name: str) -> Any:
    return need(owner, name, library="torch")


def default_store() -> Any:
    """The key-value store through which the job's ranks found each other."""
    return _need(dist.distributed_c10d, "_get_default_store")()


def prefixed(prefix: str, store: Any) -> Any:
    return _need(dist, "PrefixStore")(prefix, store)


def store_server() -> tuple[str, int] | None:
    """The host and port of the job's store. None if it is not on the network, as with `file://`."""
    root = _root_store()
    if isinstance(root, _need(dist, "TCPStore")):
        return root.host, root.port
    return None


def another_connection() -> Any:
    """The job's store, beneath all prefixes, for a caller that blocks on it.

    A TCPStore has one connection, so a thread that blocks on it holds up all others. Other stores poll. torch 2.6
    has no `Store.clone`.
    """
    root, server = _root_store(), store_server()
    if server is None:
        return root
    return _need(dist, "TCPStore")(*server, is_master=False, timeout=root.timeout)


def _root_store() -> Any:
    store = default_store()
    while isinstance(store, _need(dist, "PrefixStore")):
        store = _need(store, "underlying_store")
    return store


def collectives_so_far() -> int | None:
    """How many collectives this rank has begun on the job's own group.

    None under a backend that does not count them: MPI, and those from outside torch, such as hccl, cncl and smddp.
    """
    sequence_number = _need(dist.group.WORLD, "_get_sequence_number_for_group")
    try:
        return int(sequence_number())
    except RuntimeError:
        return None


def job_timeout() -> float:
    """The seconds for which a collective on the job's own group waits."""
    group = dist.group.WORLD
    for device in _need(group, "_device_types"):
        backend = _need(group, "_get_backend")(device)
        if isinstance(backend, _need(dist.distributed_c10d, "_ProcessGroupWrapper")):  # TORCH_DISTRIBUTED_DEBUG=DETAIL
            backend = _need(backend, "wrapped_pg")
        if backend.name() in ("gloo", "nccl"):
            limit: timedelta = _need(_need(backend, "options"), "_timeout")
            return limit.total_seconds()
    # Other backends do not tell. init_process_group gives the same timeout to a store that it makes.
    return float(default_store().timeout.total_seconds())


def gloo_group(store: Any, rank: int, size: int, timeout: timedelta, address: str | None) -> Any:
    """A gloo group that torch does not know of. With no `address` to listen on, gloo chooses one. Collective.

    In torch 2.6, `timeout` cannot be changed later, and only a send or a receive can be waited for longer.
    From torch 2.13, two ranks connect at their first message, whose send and receive each block until the other comes.
    """
    gloo, interface = _need(dist, "ProcessGroupGloo"), os.environ.get("GLOO_SOCKET_IFNAME", "")
    lazy = {"lazy_init": True} if at_least("torch", "2.13") else {}
    if address is not None:
        device = gloo.create_device(hostname=address, **lazy)
    elif not lazy or "," in interface:  # with several interfaces, two ranks have several connections
        return gloo(store, rank, size, timeout)
    else:
        device = gloo.create_device(interface=interface, **lazy) if interface else gloo.create_default_device(**lazy)
    options = _need(gloo, "_Options")()
    for name, value in (("_devices", [device]), ("_timeout", timeout)):
        _need(type(options), name)
        setattr(options, name, value)
    return gloo(store, rank, size, options)
