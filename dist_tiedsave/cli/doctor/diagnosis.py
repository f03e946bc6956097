"""What the doctor finds. These fields are what --json prints."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class RankInfo:
    # The node's host name.
    host: str
    # Such as "cuda:3" or "cpu".
    device: str
    device_name: str | None
    # None for a library that is not installed.
    versions: dict[str, str | None]


@dataclass(frozen=True)
class FileSystem:
    """The file system under the folder, as rank 0 sees it."""

    kind: str
    free_bytes: int
    rename: bool
    locks: bool
    fallocate: bool


@dataclass(frozen=True)
class Speed:
    bytes: int
    seconds: float


@dataclass(frozen=True)
class Failure:
    step: str
    ranks: list[int]
    cause: str
    remedy: str


@dataclass
class Diagnosis:
    """It is filled in step by step, so after a failure it has all that was found until then."""

    folder: str
    # The rank that made this copy, and its versions.
    rank: int
    versions: dict[str, str | None]
    ranks: list[RankInfo] = field(default_factory=list)
    # None without a launcher.
    backend: str | None = None
    ranks_that_see_folder: list[int] = field(default_factory=list)
    file_system: FileSystem | None = None
    write_speed: Speed | None = None
    passed: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failure: Failure | None = None
