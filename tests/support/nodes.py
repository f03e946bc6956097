"""Makes one machine into several nodes, each with a host name and a disk of its own, by Linux namespaces.

`python -m tests.support.nodes ROOT NODE COMMAND...` runs a command on a node. The nodes share the machine's
loopback, unless they join a `network()`.
"""

import contextlib
import ctypes
import faulthandler
import functools
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

NODES = 2
_NEW_MOUNTS, _NEW_HOST_NAME, _NEW_USERS = 0x20000, 0x4000000, 0x10000000
_NETWORK = 0x40000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000


def enter(root, node, *, shared=False, names=None, count=NODES):
    """Puts this process on a node. Returns the node's disk, which has the same path on all of them.

    From outside, its files are in `root/node0` or `root/node1`. With `shared`, all nodes have node 0's disk.
    `names` is added to the node's /etc/hosts, in place of loopback for all nodes.
    """
    disk, outside = root / "disk", [root / f"node{number}" for number in range(count)]
    for folder in (disk, *outside):
        folder.mkdir(exist_ok=True)
    _unshare()
    _mount("none", "/", flags=_RECURSIVE | _PRIVATE)  # or the mounts below would show on the whole machine
    _mount(outside[0 if shared else node], disk, flags=_BIND)
    for folder in outside:
        _mount("none", folder, kind="tmpfs")
    # gloo looks up its host's name, and the answer must not come from outside.
    hosts = outside[0] / "hosts"
    names = names or f"127.0.0.1 {' '.join(folder.name for folder in outside)}"
    hosts.write_text(f"127.0.0.1 localhost\n{names}\n")
    _mount(hosts, "/etc/hosts", flags=_BIND)
    socket.sethostname(outside[node].name)
    return disk


def on_node(rank, root, *, shared=False):
    """For a job of two ranks to a node. Relative paths are then on the node's disk."""
    os.chdir(enter(root, rank // 2, shared=shared))


@contextlib.contextmanager
def network():
    """A network namespace for each node, with no way out. Yields what `join` takes. Node n has these interfaces:

    eth0     10.1.0.(n+1), wired to the other node's
    ib0      10.2.0.(n+1), likewise
    docker0  10.9.n.1, which leads nowhere

    They have no names, and last only as long as the processes that hold them, which end when this one does.
    """
    import pytest

    if missing := [tool for tool in ("ip", "unshare", "nsenter") if not shutil.which(tool)]:
        pytest.skip(f"needs {', '.join(missing)}, from iproute2 and util-linux")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with contextlib.ExitStack() as stack:
        command = ["unshare", "--net", "sh", "-c", "echo && exec cat"]
        holders = [stack.enter_context(subprocess.Popen(command, text=True, **pipes)) for _ in range(NODES)]
        for holder in holders:
            if not holder.stdout.readline():
                pytest.skip(f"the kernel refuses network namespaces: {holder.stderr.read()}")

        def ip(node, *lines):
            command = ["nsenter", "--target", str(holders[node].pid), "--net", "ip", "-batch", "-"]
            return subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)

        for node in range(NODES):
            done = ip(node, "link add docker0 type veth peer name nowhere")
            if done.returncode:
                pytest.skip(f"the kernel refuses virtual interfaces: {done.stderr}")
        wires = [f"link add {name} type veth peer name {name} netns {holders[1].pid}" for name in ("eth0", "ib0")]
        ip(0, *wires).check_returncode()
        for node in range(NODES):
            addresses = {"docker0": f"10.9.{node}.1", "eth0": f"10.1.0.{node + 1}", "ib0": f"10.2.0.{node + 1}"}
            ip(node, *(f"address add {at}/24 dev {name}" for name, at in addresses.items())).check_returncode()
            ip(node, *(f"link set {name} up" for name in ("lo", "nowhere", *addresses))).check_returncode()
        yield [f"/proc/{holder.pid}/ns/net" for holder in holders]


def join(namespaces, root, node, own_name, *, shared=False):
    """Puts this process on a node of a `network()`, where the node's own host name resolves to `own_name`."""
    with open(namespaces[node]) as namespace:
        _call("setns", namespace.fileno(), _NETWORK)
    # The kernel marks a wire as running up to a second after both of its ends are up.
    while not all(psutil.net_if_stats()[name].isup for name in ("eth0", "ib0")):
        time.sleep(0.05)
    other = 1 - node
    os.chdir(enter(root, node, shared=shared, names=f"{own_name} node{node}\n10.1.0.{other + 1} node{other}"))


def command_on(root, node):
    """The words to put before a command."""
    return [sys.executable, "-m", "tests.support.nodes", str(root), str(node)]


def skip_without_namespaces():
    import pytest  # here, since it is slow to import and a command on a node has no use for it

    if refusal := _refusal():
        pytest.skip(f"the kernel refuses namespaces: {refusal}")


@functools.cache
def _refusal():
    with tempfile.TemporaryDirectory() as root:
        done = subprocess.run([*command_on(root, 0), "true"], cwd=Path(__file__).parents[2], capture_output=True)
    last_line = done.stderr.decode().strip().rpartition("\n")[2]
    assert done.returncode == 0 or last_line.startswith(("PermissionError", "OSError")), done.stderr
    return last_line if done.returncode else None


def _unshare():
    user, group = os.geteuid(), os.getegid()
    if user == 0:
        _call("unshare", _NEW_MOUNTS | _NEW_HOST_NAME)
        return
    faulthandler.cancel_dump_traceback_later()  # only a process with one thread may have a new user namespace
    _call("unshare", _NEW_USERS | _NEW_MOUNTS | _NEW_HOST_NAME)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        Path("/proc/self", name).write_text(text)


def _mount(source, target, *, kind="", flags=0):
    _call("mount", os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), None)


def _call(name, *args):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*args):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


if __name__ == "__main__":
    enter(Path(sys.argv[1]), int(sys.argv[2]))
    os.execvp(sys.argv[3], sys.argv[3:])
