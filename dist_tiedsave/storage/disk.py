"""What the package does with a checkpoint's files. Each function works through the store that holds its path."""

from __future__ import annotations

import errno
import fnmatch
import io
import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from dist_tiedsave.core.errors import DamagedError, UsageError
from dist_tiedsave.core.stored import CHUNK
from dist_tiedsave.storage.stores import urls
from dist_tiedsave.storage.stores.protocol import Kind, Output, Status, Traits, Version
from dist_tiedsave.storage.stores.registry import file_system_for, store_for
from dist_tiedsave.storage.stores.threads import in_threads

T = TypeVar("T")
R = TypeVar("R")

# The errors that mean that nothing is at a path. Any other, such as a lack of permission, leaves that open.
_ABSENT = frozenset({errno.ENOENT, errno.ENOTDIR, errno.EBADF, errno.ELOOP})
_LFS_POINTER = b"version https://git-lfs"
MAX_JSON_BYTES = 100_000_000


def as_path(path: str | os.PathLike[str]) -> Path:
    """A path in a bucket, or an absolute one, so that a later chdir cannot move a save that is under way."""
    text = str(path) if isinstance(path, urls.BucketPath) else path
    if not isinstance(text, (str, os.PathLike)) or not os.fspath(text):
        raise UsageError(f"{path!r} is not a path. Give a str or a pathlib.Path.")
    return urls.parse_url(os.fspath(text)) or Path(os.path.abspath(os.path.expanduser(text)))


def traits(path: Path) -> Traits:
    """What the store that holds `path` can do."""
    return store_for(path).traits


def for_each(place: Path, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Does `work` on files at `place`. On a remote store each takes a round trip, so many are done at once."""
    return in_threads(work, items) if traits(place).is_remote else [work(item) for item in items]


def real_path(path: Path) -> Path:
    """The path to give to another library, such as torch.load or save_pretrained, which opens files by itself.

    A path in a bucket is refused. `local.copy_of` gives a file that such a library can read.
    """
    if file_system := file_system_for(path):
        return file_system.real_path(path)
    raise urls.needs_file_system(path)


# Listing


def cached_listing(folder: Path) -> AbstractContextManager[None]:
    """Goes around many questions about the files in `folder`, which a bucket then answers from one listing."""
    return store_for(folder).cached_listing(folder)


def status(path: Path, *, follow_links: bool = True) -> Status:
    return store_for(path).status(path, follow_links=follow_links)


def version(path: Path) -> Version | None:
    """Returns None if the file is absent."""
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
    return traits(path).has_real_paths and _kind_of(path, follow_links=False) is Kind.LINK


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


def total_size(folder: Path) -> int:
    """The bytes of all the files below a folder."""
    total = 0
    with cached_listing(folder):
        for name in files_under(folder):
            with suppress(OSError):
                total += size_of(folder / name)
    return total


def size_under(folder: Path) -> int:
    """The progress of a folder that is being written. A remote store is not asked: it shows only finished files."""
    return 0 if traits(folder).is_remote else total_size(folder)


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
    """Reads a JSON object, with or without a byte-order mark."""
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
    """Makes its parents too. It may exist already. Other stores than a file system need no folders."""
    if file_system := file_system_for(path):
        file_system.make_folder(path)


def make_subfolders(folder: Path, name: str) -> None:
    """Makes the folders that lead to the file `name` in `folder`. If `folder` was deleted, it is not made again."""
    if file_system := file_system_for(folder):
        for subfolder in reversed(Path(name).parents[:-1]):
            file_system.make_folder(folder / subfolder, parents=False)


def create(path: Path, size: int) -> Output:
    """Starts a new file, to be written front to back."""
    return store_for(path).create(path, size)


def write_bytes(path: Path, data: bytes) -> None:
    """Makes or overwrites a small file, in a folder that exists."""
    store_for(path).write(path, data)


def write_synced(path: Path, data: bytes) -> None:
    store_for(path).write(path, data, sync=True)


def sync(path: Path) -> None:
    """Flushes a file or a folder. Other stores than a file system keep a file safe as soon as it is finished."""
    if file_system := file_system_for(path):
        file_system.sync(path)


def copy(source: Path, target: Path) -> None:
    """Replaces `target`. If that is a link, the file that it leads to is left alone."""
    with open_file(source) as file:
        delete(target)
        with closing(create(target, size_of(source))) as output:
            offset = 0
            while data := file.read(CHUNK):
                output.write([memoryview(data)], offset)
                offset += len(data)
            output.finish(sync=False)


def move(source: Path, target: Path) -> None:
    """Moves a file within one store. The source is deleted only once the target is whole."""
    store_for(target).move(source, target)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields the path at which to write and flush new content for `path`. Readers find the old or the new, whole."""
    if file_system_for(path) is None:
        yield path  # an object appears whole or not at all
        return
    staged = path.with_name(f".tiedsave-{uuid.uuid4().hex}")
    try:
        yield staged
        move(staged, path)
        sync(path.parent)
    finally:
        delete(staged)


def replace_file(path: Path, data: bytes) -> None:
    with replacing(path) as staged:
        write_synced(staged, data)


def delete(path: Path) -> None:
    """Deletes a file or a link, if there is one."""
    store_for(path).delete(path)


def delete_empty_folder(path: Path) -> None:
    if file_system := file_system_for(path):
        file_system.delete_empty_folder(path)


def delete_tree(path: Path, *, ignore_errors: bool = False) -> None:
    """Deletes a folder with all that is in it. It is no error if an empty folder stays behind."""
    store_for(path).delete_tree(path, ignore_errors=ignore_errors)
