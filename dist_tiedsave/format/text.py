"""What all records share: how their JSON is laid out, and which file names they may hold."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath

from dist_tiedsave.core.errors import DamagedError


def json_bytes(value: object, *, sort_keys: bool = False) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=sort_keys) + "\n").encode()


def checked_name(name: object, source: Path) -> str:
    """A file name read from `source`, refused unless it stays inside the folder."""
    if isinstance(name, str) and "\0" not in name and "\\" not in name and not PureWindowsPath(name).anchor:
        parts = PurePosixPath(name).parts
        with suppress(UnicodeError):
            if parts and ".." not in parts and all(len(os.fsencode(part)) < 256 for part in parts):
                return name
    raise DamagedError(f"{source} names {name!r}, which is not a file inside its folder.", remedy="Do not trust it.")
