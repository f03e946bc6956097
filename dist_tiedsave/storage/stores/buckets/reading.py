"""Reads and listings, also under a policy that covers only one prefix, such as `bucket/run/*`.

Such a policy refuses any question about the key `run` itself, and a listing of the bucket. S3 may also answer 403 and
not 404 for a key under `run/` that does not exist. So after a refused read, a listing says whether there is an object.
"""

from __future__ import annotations

import errno
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from dist_tiedsave.storage.stores.buckets.failures import RequestError, request
from dist_tiedsave.storage.stores.buckets.library import obstore
from dist_tiedsave.storage.stores.urls import address_of

T = TypeVar("T")


def read(path: Path, call: Callable[[Any, str], T]) -> T:
    """Raises FileNotFoundError if there is no such object."""
    try:
        return request(path, "read", call)
    except RequestError as error:
        if not error.is_denial:
            raise
    if not _is_listed(path):
        raise FileNotFoundError(errno.ENOENT, "No such file", str(path))
    return request(path, "read", call)  # it may have come since, or the listing may have renewed the credentials


def head(path: Path) -> Any:
    return read(path, obstore().head)


def list_folder(folder: Path) -> Any:
    """The `objects` and `common_prefixes` that are directly in it."""
    return request(folder, "list", lambda client, key: obstore().list_with_delimiter(client, key or None))


def is_prefix(path: Path) -> bool:
    first = request(path, "list", lambda client, key: next(obstore().list(client, key or None, chunk_size=1), None))
    return bool(first) or not address_of(path).key


def _is_listed(path: Path) -> bool:
    try:
        return any(item["path"] == address_of(path).key for item in list_folder(path.parent)["objects"])
    except RequestError as error:
        if not error.is_denial:
            raise
    is_prefix(path)  # this raises, unless the path is the very folder that the policy covers
    return False
