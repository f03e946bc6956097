"""A copy of obstore's compiled module that only this package, in this process, uses.

At its first request, that module starts threads on which all later requests wait. A forked child has no such threads,
so obstore hangs in it. If we used the module that `import obstore` gives, a dataset that reads through obstore would
hang in its loader's workers from our first request on. A copy has threads of its own, and a child can load another.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from typing import IO, Any

from obstore import _obstore as shared

from dist_tiedsave.core.errors import BucketError

# A copy puts its own submodules into sys.modules under these names, where the user's have to stay.
_SUBMODULES = {name: sys.modules[name] for name in ("obstore._store", "obstore.exceptions")}

# By the id of the process that uses it.
_modules: dict[int, Any] = {}
# The system's loader tells libraries apart by their paths, so the path of one must never be given to another.
_open_files: list[IO[bytes]] = []


def obstore() -> Any:
    """It has obstore's functions and `exceptions`, and the clients' classes in `_store`."""
    if os.getpid() not in _modules:
        _modules.setdefault(os.getpid(), _private_or_shared())
    return _modules[os.getpid()]


def _private_or_shared() -> Any:
    with suppress(OSError, ImportError):  # a hardened system may run no code from memory or from a temporary file
        return _load_copy()
    if shared in _modules.values() and os.getpid() not in _modules:
        raise BucketError(
            "This process was forked from one that had used a bucket, and the bucket client would hang in it. "
            "Start it with multiprocessing's spawn or forkserver, or use the bucket only after the fork."
        )
    return shared


def _load_copy() -> Any:
    copy, path = _new_file()
    _open_files.append(copy)
    with open(shared.__file__, "rb") as original:
        shutil.copyfileobj(original, copy)
    copy.flush()
    loader = importlib.machinery.ExtensionFileLoader(f"{__name__}._obstore", path)
    try:
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(loader.name, loader, origin=path))
        loader.exec_module(module)
    finally:
        sys.modules.update(_SUBMODULES)
    return module


def _new_file() -> tuple[IO[bytes], str]:
    """A file that has no name in any folder, and so goes with the process. The path is that of its descriptor."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("obstore")
        return open(descriptor, "wb"), f"/proc/self/fd/{descriptor}"
    file = tempfile.TemporaryFile()  # noqa: SIM115
    return file, f"/dev/fd/{file.fileno()}"
