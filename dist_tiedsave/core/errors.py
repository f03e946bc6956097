"""The errors that the package raises."""

from __future__ import annotations

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class TiedSaveError(Exception):
    """Base of every error that dist_tiedsave raises."""


class UsageError(TiedSaveError, ValueError):
    """An argument, or the way a call was made, is wrong."""


class _WithRemedy(TiedSaveError):
    """`Error("w is sparse", remedy="Make it dense.")` reads "w is sparse. Make it dense.", and keeps both parts."""

    def __init__(self, *args: object, remedy: str | None = None) -> None:
        super().__init__(*args)
        self.cause = str(self).removesuffix(".")
        self.remedy = remedy
        if remedy is not None:
            # Unpickling calls the class with `args` alone, and then puts `cause` and `remedy` back.
            self.args = (f"{self.cause}. {remedy}",)


class UnsupportedError(_WithRemedy):
    """A tensor, engine or format cannot be handled exactly, so it is not handled at all.

    A save that falls back to the stock code shows only `cause` in its warning: the user then has nothing to remedy.
    """


class DamagedError(_WithRemedy):
    """A checkpoint is missing, incomplete, altered or malformed."""


class NoCheckpointError(DamagedError, ValueError, FileNotFoundError, IndexError):
    """There is nothing to resume from.

    Scripts catch this to start a new run. Stock code raises one of the other three classes, depending on the call.
    """


class MismatchError(TiedSaveError, RuntimeError):
    """A checkpoint is intact, but does not fit the live model or optimizer. torch raises RuntimeError for a model."""


class OptimizerMismatchError(MismatchError, ValueError):
    """The optimizer has other parameters or groups than were saved, for which torch raises ValueError."""


class StorageError(TiedSaveError, OSError):
    """The file system or the bucket refused something. It is an OSError, as the stock code's would be."""

    def __str__(self) -> str:
        return str(self.args[0])


class BucketError(Exception):
    """A request to a bucket failed. Users get it as a StorageError.

    It is no OSError and no TiedSaveError, since code that takes those for "absent" or "damaged" would then take an
    outage for a lack of checkpoints.
    """


class RankError(TiedSaveError):
    """A rank is absent, has stopped, or disagrees with the others."""


class StateDictError(TiedSaveError):
    """A rank could not get its own state. Every rank raises it, even in a save whose other errors are rank 0's."""


def abbreviate(names: Iterable[object], most: int = 8) -> str:
    """Lists names for a message, and cuts the list short if it is long."""
    items = [str(name) for name in names]
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def as_ours(error: BaseException) -> TiedSaveError:
    """Translates any exception into the one that users get."""
    if isinstance(error, TiedSaveError):
        return error
    if isinstance(error, BucketError):
        return StorageError(str(error))
    message = f"{type(error).__name__}: {error}"
    if not isinstance(error, OSError):
        return TiedSaveError(message)
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        message += (
            ". The disk is full. Free some space and save again: a save needs room beside the checkpoint that it "
            "replaces."
        )
    ours = StorageError(message)
    ours.errno = error.errno
    return ours


def hides_ctrl_c(error: BaseException) -> bool:
    """Whether Python has raised `error` in place of Ctrl-C, as it does if that interrupts `Event.wait` at its lock."""
    is_from_lock = isinstance(error, RuntimeError) and str(error) == "release unlocked lock"
    return is_from_lock and isinstance(error.__context__, KeyboardInterrupt)


@contextmanager
def our_errors() -> Iterator[None]:
    """Raises whatever goes wrong inside as a TiedSaveError, with the original as its cause."""
    try:
        yield
    except TiedSaveError:
        raise
    except Exception as error:
        if hides_ctrl_c(error):
            raise KeyboardInterrupt from None
        raise as_ours(error) from error
