"""Picks the store that holds a path."""

from __future__ import annotations

from pathlib import Path

from dist_tiedsave.storage.stores.file_system import FileSystemStore
from dist_tiedsave.storage.stores.protocol import Store
from dist_tiedsave.storage.stores.urls import in_bucket

FILE_SYSTEM = FileSystemStore()


def store_for(path: Path) -> Store:
    if not in_bucket(path):
        return FILE_SYSTEM
    from dist_tiedsave.storage.stores.buckets.bucket_store import BUCKETS  # it needs the optional `cloud` extra

    return BUCKETS


def file_system_for(path: Path) -> FileSystemStore | None:
    """Returns None if the path is not on a file system."""
    return None if in_bucket(path) else FILE_SYSTEM
