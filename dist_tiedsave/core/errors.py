"""The errors that the package raises."""

from __future__ import annotations

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class TiedSaveError(Exception):
    """Base of every error that dist_tiedsave raises."""


class UsageError(TiedSaveError, ValueError):
    """An argument, or the way a call was made, is wrong."""


class UnsupportedError(TiedSaveError):
    """A tensor, engine or format cannot be handled exactly, so it is not handled at all."""


class DamagedError(TiedSaveError):
    """A checkpoint is missing, incomplete, altered or malformed."""


class MismatchError(TiedSaveError):
    """A checkpoint is sound, but does not fit the live model or optimizer."""


class RankError(TiedSaveError):
    """A rank is absent, has stopped, or disagrees with the others."""


def some(names: Iterable[object], most: int = 8) -> str:
    """A list for a message, cut short where it is long."""
    items = [str(name) for name in names]
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def as_ours(error: BaseException) -> TiedSaveError:
    if isinstance(error, TiedSaveError):
        return error
    message = f"{type(error).__name__}: {error}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        message += ". Free some space and save again: a save needs room beside the checkpoint that it replaces."
    return TiedSaveError(message)


@contextmanager
def our_errors() -> Iterator[None]:
    """Raises whatever goes wrong inside as a TiedSaveError, with the original as its cause."""
    try:
        yield
    except TiedSaveError:
        raise
    except Exception as error:
        raise as_ours(error) from error
