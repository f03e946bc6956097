"""What all records share: how their JSON is laid out, and which file names they may hold."""

from __future__ import annotations

import json
import os
from pathlib import Path, PurePosixPath, PureWindowsPath

import msgspec

from dist_tiedsave.core.errors import DamagedError


def json_bytes(value: object, *, sort_keys: bool = False) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=sort_keys) + "\n").encode()


def record_bytes(value: object) -> bytes:
    """As `json_bytes`, for our own records, which have no NaN. It is several times faster on a line for each tensor."""
    return msgspec.json.format(json.dumps(value).encode(), indent=2) + b"\n"


def checked_name(name: object, source: Path) -> str:
    """A file name read from `source`, refused unless it stays inside the folder."""
    if isinstance(name, str) and _is_inside_folder(name):
        return name
    raise DamagedError(f"{source} names {name!r}, which is not a file inside its folder.", remedy="Do not trust it.")


def _is_inside_folder(name: str) -> bool:
    if "\0" in name or "\\" in name or PureWindowsPath(name).anchor:
        return False
    parts = PurePosixPath(name).parts
    try:
        return bool(parts) and ".." not in parts and all(len(os.fsencode(part)) < 256 for part in parts)
    except UnicodeError:
        return False
