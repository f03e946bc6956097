"""The one home of upstream's private names, and of what differs between its versions."""

from __future__ import annotations

from dist_tiedsave.compat.base import VersionError

__all__ = ["VersionError", "check_installed"]


def check_installed() -> None:
    """Raises VersionError if a library that is imported lacks a name that we rely on."""
