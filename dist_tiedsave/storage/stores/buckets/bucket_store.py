"""A bucket as a `Store`. A folder is the common prefix of some keys, and so is never empty."""

from __future__ import annotations

import errno
import posixpath
import threading
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

from dist_tiedsave.core.stored import CHUNK
from dist_tiedsave.storage.stores.buckets.azure_copy import copy_and_wait
from dist_tiedsave.storage.stores.buckets.failures import RequestError, request
from dist_tiedsave.storage.stores.buckets.library import obstore
from dist_tiedsave.storage.stores.buckets.reading import head, is_prefix, list_folder
from dist_tiedsave.storage.stores.buckets.streams import Download, Upload
from dist_tiedsave.storage.stores.protocol import Kind, Output, Status, Traits, Version
from dist_tiedsave.storage.stores.threads import in_threads
from dist_tiedsave.storage.stores.urls import address_of, in_bucket

# S3 refuses to copy more in one request.
LARGEST_COPY = 5 * 10**9
_FOLDER = Status(Kind.FOLDER, 0, 0, 0)

Entries = dict[str, Status]


class _Cache(NamedTuple):
    """The listings that answer for what is below `root`, each by its folder."""

    root: Path
    listings: dict[Path, Entries]


class BucketStore:
    traits = Traits(has_real_paths=False, is_remote=True, is_global=True)

    def __init__(self) -> None:
        self._of_thread = threading.local()

    def create(self, path: Path, size: int) -> Output:
        self._forget()
        return Upload(path, size)

    def write(self, path: Path, data: bytes, *, sync: bool = False) -> None:
        self._forget()
        request(path, "write", lambda client, key: obstore().put(client, key, data))

    def open(self, path: Path) -> Download:
        return Download(path)

    def status(self, path: Path, *, follow_links: bool = True) -> Status:
        if self._is_cached(path.parent):
            found = self._entries(path.parent).get(path.name)
        elif self._is_cached(path) and self._entries(path):
            found = _FOLDER
        else:
            found = self._object(path) or (_FOLDER if is_prefix(path) else None)
        if found is None:
            raise FileNotFoundError(errno.ENOENT, "No such file or folder", str(path))
        return found

    def version(self, path: Path) -> Version | None:
        found = self._entries(path.parent).get(path.name) if self._is_cached(path.parent) else self._object(path)
        return Version(found.size, found.identity) if found and found.kind is Kind.FILE else None

    def names_in(self, folder: Path) -> list[str]:
        return list(self._entries(folder))

    def walk(self, folder: Path) -> Iterator[tuple[Path, list[str]]]:
        keys, skip = self._keys_under(folder), len(address_of(folder).key)
        names = {key[skip:].lstrip("/") for key in keys} - {""}
        # Consoles and mounts store an empty object for each folder.
        parents = {parent.as_posix() for name in names for parent in Path(name).parents}
        files: dict[str, list[str]] = {parent: [] for parent in sorted(parents)}
        for name in names - parents:
            files[posixpath.dirname(name) or "."].append(posixpath.basename(name))
        return ((folder / parent, inside) for parent, inside in files.items())

    @contextmanager
    def cached_listing(self, folder: Path) -> Iterator[None]:
        outer = self._cache()
        if not self._is_cached(folder):
            self._of_thread.cache = _Cache(folder, {})
        try:
            yield
        finally:
            self._of_thread.cache = outer

    def delete(self, path: Path) -> None:
        self._forget()
        with suppress(FileNotFoundError):
            request(path, "delete", obstore().delete)

    def delete_tree(self, path: Path, *, ignore_errors: bool = False) -> None:
        self._forget()
        with suppress(RequestError) if ignore_errors else nullcontext():
            in_threads(self.delete, [parent / name for parent, names in self.walk(path) for name in names])

    def write_marker(self, path: Path, data: bytes) -> None:
        self._forget()
        try:
            request(path, "write", lambda client, key: obstore().put(client, key, data, mode="create"))
        except FileExistsError:
            if Download(path).readall() != data:  # or else it is ours, from a try whose answer was lost
                raise
        except RequestError as error:
            if error.code != "NotImplemented":
                raise
            self.write(path, data)  # the claim alone keeps other jobs out

    def move(self, source: Path, target: Path) -> None:
        self._forget()
        size = self.status(source).size
        if not self._copy_on_server(source, target, size):
            self._copy_through_here(source, target, size)
        self.delete(source)

    def _copy_on_server(self, source: Path, target: Path, size: int) -> bool:
        if size > LARGEST_COPY:
            return False
        if address_of(source).scheme == "az":
            return copy_and_wait(source, target, size)
        request(source, "copy", lambda client, key: obstore().copy(client, key, address_of(target).key))
        return True

    def _copy_through_here(self, source: Path, target: Path, size: int) -> None:
        with Download(source) as file, closing(Upload(target, size)) as upload:
            for offset in range(0, size, CHUNK):
                upload.write([memoryview(file.read(CHUNK))], offset)
            upload.finish(sync=True)

    def _object(self, path: Path) -> Status | None:
        if not address_of(path).key:
            return None
        try:
            return _status_of(head(path))
        except FileNotFoundError:
            return None
        except RequestError as error:
            if error.status is not None and error.status < 500 and not error.is_denial:
                is_prefix(path)  # the answer to a HEAD has no text, and that to a listing names the cause
            raise

    def _keys_under(self, folder: Path) -> list[str]:
        found = request(folder, "list", lambda client, key: obstore().list(client, key or None).collect())
        return [item["path"] for item in found]

    def _entries(self, folder: Path) -> Entries:
        cache = self._cache()
        listings = cache.listings if cache and self._is_cached(folder) else {}
        if folder not in listings:
            found = list_folder(folder)
            objects = (item for item in found["objects"] if item["path"] != address_of(folder).key)
            listings[folder] = {posixpath.basename(item["path"]): _status_of(item) for item in objects}
            listings[folder] |= {posixpath.basename(prefix): _FOLDER for prefix in found["common_prefixes"]}
        return listings[folder]

    def _cache(self) -> _Cache | None:
        return getattr(self._of_thread, "cache", None)

    def _is_cached(self, folder: Path) -> bool:
        cache = self._cache()
        return cache is not None and in_bucket(folder) and folder.is_relative_to(cache.root)

    def _forget(self) -> None:
        if cache := self._cache():
            cache.listings.clear()


def _status_of(item: Any) -> Status:
    """A listing gives finer times than a HEAD, and may quote the tag in another way."""
    tag = (item["e_tag"] or "").strip('"')
    return Status(Kind.FILE, item["size"], int(item["last_modified"].timestamp()) * 10**9, zlib.crc32(tag.encode()))


BUCKETS = BucketStore()
