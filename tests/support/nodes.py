"""Makes one machine into several nodes, each with a host name and a disk of its own, by Linux namespaces.

`python -m tests.support.nodes ROOT NODE COMMAND...` runs a command on a node.
"""

import ctypes
import faulthandler
import functools
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

NODES = 2
_NEW_MOUNTS, _NEW_HOST_NAME, _NEW_USERS = 0x20000, 0x4000000, 0x10000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000


def enter(root, node, *, shared=False):
    """Puts this process on a node. Returns the node's disk, which has the same path on all of them.

    From outside, its files are in `root/node0` or `root/node1`. With `shared`, all nodes have node 0's disk.
    """
    disk, outside = root / "disk", [root / f"node{number}" for number in range(NODES)]
    for folder in (disk, *outside):
        folder.mkdir(exist_ok=True)
    _unshare()
    _mount("none", "/", flags=_RECURSIVE | _PRIVATE)  # or the mounts below would show on the whole machine
    _mount(outside[0 if shared else node], disk, flags=_BIND)
    for folder in outside:
        _mount("none", folder, kind="tmpfs")
    # gloo looks up its host's name, and the answer must be loopback.
    hosts = outside[0] / "hosts"
    hosts.write_text(f"127.0.0.1 localhost {' '.join(folder.name for folder in outside)}\n")
    _mount(hosts, "/etc/hosts", flags=_BIND)
    socket.sethostname(outside[node].name)
    return disk


def on_node(rank, root, *, shared=False):
    """For a job of two ranks to a node. Relative paths are then on the node's disk."""
    os.chdir(enter(root, rank // 2, shared=shared))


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
