"""Which of this node's addresses the other ranks can reach it at.

Left alone, gloo listens on the address of the host name, which is often loopback or on another network. The first
of these that applies is used instead:

| given                           | address                                                                |
|---------------------------------|------------------------------------------------------------------------|
| GLOO_SOCKET_IFNAME              | gloo's own choice, which follows that variable                         |
| NCCL_SOCKET_IFNAME              | on an interface that it matches, and by preference one of the next two |
| the store is on another node    | the one from which this rank reaches the store                         |
| other nodes reach the store     | the one from which this rank reaches those nodes                       |
| one node, or a store in a file  | gloo's own choice                                                      |
"""

from __future__ import annotations

import os
import socket
import time
from ipaddress import ip_address
from typing import Any

import psutil  # type: ignore[import-untyped, unused-ignore]

from dist_tiedsave.compat.distributed import store_server
from dist_tiedsave.transfer.job_store import poll, world

_CONNECT_SECONDS = 10.0


def own_address(store: Any, timeout: float) -> str | None:
    """None leaves the choice to gloo. `store` has no keys yet. Collective."""
    routed = _address_towards_store()
    if routed:
        store.compare_set("remote", "", routed)
    store.add("looked", 1)
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return None
    if routed is None:
        deadline = time.monotonic() + timeout
        poll(lambda: store.add("looked", 0) == world()[1] or time.monotonic() > deadline)
        if store.check(["remote"]):
            routed = _address_towards(store.get("remote").decode())
    allowed = nccl_addresses(os.environ.get("NCCL_SOCKET_IFNAME", ""))
    if allowed and routed not in allowed:
        return allowed[0]
    return routed


def nccl_addresses(setting: str) -> list[str]:
    """The addresses of the interfaces that NCCL_SOCKET_IFNAME allows: IPv4 first, and loopback last."""
    if not setting:
        return []
    up = {name for name, status in psutil.net_if_stats().items() if status.isup}
    found = [
        ip_address(entry.address)
        for name, entries in psutil.net_if_addrs().items()
        if name in up and allows(setting, name)
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    ]
    # Every IPv6 interface has a link-local address, which means nothing on another node.
    usable = [address for address in found if address.version == 4 or not address.is_link_local]
    return [str(address) for address in sorted(usable, key=lambda address: (address.is_loopback, address.version))]


def allows(setting: str, interface: str) -> bool:
    """NCCL's syntax: `eth,ib` lists prefixes, `=eth0,ib0` lists whole names, and `^` before either excludes them."""
    listing = setting.removeprefix("^")
    names = tuple(name.strip() for name in listing.removeprefix("=").split(",") if name.strip())
    is_listed = interface in names if listing.startswith("=") else interface.startswith(names)
    return not is_listed if setting.startswith("^") else is_listed


def _address_towards_store() -> str | None:
    """None on the store's own node, where the route says nothing of how other nodes come in."""
    server = store_server()
    if server is None:
        return None
    try:
        # A real connection, since the host name may have several addresses of which only one works.
        with socket.create_connection(server, _CONNECT_SECONDS) as probe:
            own: str = probe.getsockname()[0]
            is_local = own == probe.getpeername()[0] or ip_address(own).is_loopback
    except OSError:
        return None
    return None if is_local else own


def _address_towards(peer: str) -> str | None:
    family = socket.AF_INET if ip_address(peer).version == 4 else socket.AF_INET6
    try:
        # Connecting a datagram socket looks up the route, and sends nothing.
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((peer, 1))
            own: str = probe.getsockname()[0]
    except OSError:
        return None
    return own
