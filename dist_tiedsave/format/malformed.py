"""Refuses a small file whose checksum matches, and whose values are not what a save writes."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dist_tiedsave.core.errors import BucketError, DamagedError, TiedSaveError

# Every whole number up to this is exact as a float, and no run counts further.
MAX_COUNT = 2**53


@contextmanager
def decoding(path: Path, remedy: str = "Restore it from a copy, or use an earlier checkpoint.") -> Iterator[None]:
    """Wraps code that decodes or checks the file at `path`, and reports its errors as damage to that file."""
    try:
        yield
    except (TiedSaveError, BucketError, OSError):
        raise
    except Exception as error:
        cause = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise DamagedError(f"{path} is malformed ({cause[:300]})", remedy=remedy) from error


def require(holds: bool, what: str, value: object, expected: str) -> None:
    """Raises unless the condition `holds`. Use it inside `decoding`."""
    if not holds:
        raise ValueError(f"{what} is {reprlib.repr(value)}, and must be {expected}")


def require_count(value: object, what: str, *, least: int = 0, most: int = MAX_COUNT) -> None:
    if type(value) is not int or not least <= value <= most:
        require(False, what, value, f"a whole number from {least} to {most}")
