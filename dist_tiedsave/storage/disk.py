"""What the package does with a checkpoint's files. Each function works through the store that holds its path."""

from __future__ import annotations

import errno
import fnmatch
import io
import json
import os
import re
import uuid
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from dist_tiedsave.core.errors import DamagedError, UsageError
from dist_tiedsave.storage.store import Kind, Status, Version, store_for

# The errors that mean that nothing is at a path. Any other, such as a lack of permission, leaves that open.
_ABSENT = frozenset({errno.ENOENT, errno.ENOTDIR, errno.EBADF, errno.ELOOP})
_COPY_BYTES = 1 << 20
_LFS_POINTER = b"version https://git-lfs"
# pathlib turns "s3://bucket" into "s3:/bucket", and fsspec chains protocols with "::". One letter is a drive.
_URL = re.compile(r"(\./)?([a-zA-Z][\w+.-]*::)*[a-zA-Z][a-zA-Z0-9+.-]+:/")
MAX_JSON_BYTES = 100_000_000


def as_path(path: str | os.PathLike[str]) -> Path:
    """An absolute path, so that a later chdir cannot move a save that is under way."""
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise UsageError(f"{path!r} is not a path. Give a str or a pathlib.Path.")
    if _URL.match(os.fspath(path)):
        raise UsageError(
            f"{path} is a URL, and only paths on a file system are supported. Give a local or mounted folder, "
            "and copy the checkpoint to or from there. For a local folder of that name, give its absolute path."
        )
    return Path(os.path.abspath(os.path.expanduser(path)))


def real_path(path: Path) -> Path:
    """The path to give to another library, such as torch.load or save_pretrained, which opens files by itself."""
    return store_for(path).real_path(path)


# Listing


def status(path: Path, *, follow_links: bool = True) -> Status:
    return store_for(path).status(path, follow_links=follow_links)


def version(path: Path) -> Version | None:
    """None if the file is absent."""
    return store_for(path).version(path)


def size_of(path: Path) -> int:
    return status(path).size


def exists(path: Path) -> bool:
    return _kind_of(path) is not None


def is_file(path: Path) -> bool:
    return _kind_of(path) is Kind.FILE


def is_folder(path: Path) -> bool:
    return _kind_of(path) is Kind.FOLDER


def is_link(path: Path) -> bool:
    return _kind_of(path, follow_links=False) is Kind.LINK


def lexists(path: Path) -> bool:
    """As os.path.lexists: a link to nothing exists too, and a path that cannot be looked at does not."""
    with suppress(OSError):
        return _kind_of(path, follow_links=False) is not None
    return False


def _kind_of(path: Path, *, follow_links: bool = True) -> Kind | None:
    try:
        return status(path, follow_links=follow_links).kind
    except ValueError:  # no file can have this name
        return None
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise


def names_in(folder: Path) -> list[str]:
    """The files and folders directly in it, in any order."""
    return store_for(folder).names_in(folder)


def glob(folder: Path, pattern: str) -> list[Path]:
    """What matches a pattern such as `*.pt` or `*/*.distcp`. Nothing does in a folder that cannot be listed."""
    first, _, rest = pattern.partition("/")
    try:
        names = names_in(folder) if is_folder(folder) else []
    except (FileNotFoundError, PermissionError):
        return []
    found = [folder / name for name in sorted(names) if fnmatch.fnmatchcase(name, first)]
    return [inner for path in found for inner in glob(path, rest)] if rest else found


def files_under(folder: Path) -> list[str]:
    walk = store_for(folder).walk(folder)
    return sorted((parent / name).relative_to(folder).as_posix() for parent, names in walk for name in names)


def size_under(folder: Path) -> int:
    """The bytes in a folder that is being written to."""
    total = 0
    for name in files_under(folder):
        with suppress(OSError):
            total += size_of(folder / name)
    return total


# Reading


def open_file(path: Path) -> io.BufferedReader:
    return io.BufferedReader(store_for(path).open(path))


def read_bytes(path: Path) -> bytes:
    with open_file(path) as file:
        return file.read()


def require_file(path: Path) -> int:
    """The size of a file that must be there, and must not be a Git LFS pointer."""
    if not is_file(path):
        cause = "is a link to nothing" if is_link(path) else "is missing"
        raise DamagedError(f"{path} {cause}.", remedy="Copy or download the checkpoint again, whole.")
    size = size_of(path)
    if size < 1024 and read_bytes(path).startswith(_LFS_POINTER):
        raise DamagedError(
            f"{path} is a Git LFS pointer, not the data.", remedy="Run `git lfs pull` in its repository."
        )
    return size


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object, with or without a byte-order mark."""
    size = require_file(path)
    if size > MAX_JSON_BYTES:
        raise DamagedError(
            f"{path} has {size:,} bytes, over the limit of {MAX_JSON_BYTES:,}.", remedy="Do not trust it."
        )
    try:
        value = json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{path} is not valid JSON ({error}).", remedy="Restore it from a copy.") from error
    if not isinstance(value, dict):
        raise DamagedError(f"{path} does not hold a JSON object.", remedy="Restore it from a copy.")
    return value


# Writing


def make_folder(path: Path) -> None:
    """Makes its parents too. It may exist already."""
    store_for(path).make_folder(path)


def write_bytes(path: Path, data: bytes) -> None:
    """Makes or overwrites a small file, in a folder that exists."""
    store_for(path).write(path, data)


def write_synced(path: Path, data: bytes) -> None:
    store_for(path).write(path, data, sync=True)


def sync(path: Path) -> None:
    """Flushes a file or a folder."""
    store_for(path).sync(path)


def copy(source: Path, target: Path) -> None:
    """Replaces `target`. If that is a link, the file that it leads to is left alone."""
    with open_file(source) as file:
        delete(target)
        with closing(store_for(target).create(target)) as output:
            offset = 0
            while data := file.read(_COPY_BYTES):
                output.write([memoryview(data)], offset)
                offset += len(data)
            output.finish(sync=False)


def move(source: Path, target: Path) -> None:
    """Within one store. The source goes only once the target is whole."""
    store_for(target).move(source, target)


def replace_file(path: Path, data: bytes) -> None:
    """A reader finds the old content or the new, whole."""
    draft = path.with_name(f".tiedsave-{uuid.uuid4().hex}")
    write_synced(draft, data)
    move(draft, path)
    sync(path.parent)


def delete(path: Path) -> None:
    """Deletes a file or a link, if there is one."""
    store_for(path).delete(path)
