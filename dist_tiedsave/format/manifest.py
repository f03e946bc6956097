"""tiedsave.json: what a checkpoint holds, with sizes and checksums."""

from __future__ import annotations

import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from dist_tiedsave.core.errors import DamagedError, UnsupportedError
from dist_tiedsave.core.stripes import record_file
from dist_tiedsave.format.optimizer_record import LEVELS
from dist_tiedsave.format.run_state import RunState, check_against_sets
from dist_tiedsave.format.text import checked_name, json_bytes

MANIFEST = "tiedsave.json"
# Version 2 has sets in stripes. A folder without one is written as version 1, which earlier releases read too.
FORMAT_VERSION = 2

T = TypeVar("T")


@dataclass(frozen=True)
class FileRecord:
    """`crc32` covers the whole file, or only the header of a file with whole tensors of a set."""

    size: int
    crc32: int


@dataclass(frozen=True)
class SetRecord:
    files: list[str]
    ties: dict[str, str]
    crc32: dict[str, int]


class Provenance(msgspec.Struct, frozen=True):
    """Who wrote a checkpoint, and when. It is for people and for ordering saves, so any of it may be absent."""

    # ISO 8601, in UTC.
    time: str | None = None
    ranks: int | None = None
    release: str | None = msgspec.field(name="dist-tiedsave", default=None)
    torch: str | None = None


@dataclass(frozen=True)
class Manifest:
    id: str
    sets: dict[str, SetRecord]
    # None for a file that people may edit.
    files: dict[str, FileRecord | None]
    # Files of the checkpoint before, which the commit deletes.
    replaces: list[str] = field(default_factory=list)
    # What resuming needs to know. None in an export. Only `run_state` decodes it, so that the weights still load
    # when this part is damaged.
    state: object | None = None
    written_by: Provenance = field(default_factory=Provenance)
    # Where an export shares the folder with training state: the export's files, which the next checkpoint may keep.
    export: list[str] = field(default_factory=list)
    # Set in a manifest that was read, if `state` does not have the checksum that was recorded for it.
    is_state_altered: bool = False

    def run_state(self, path: Path) -> RunState | None:
        """The state, validated whole. `path` is where the manifest was read."""
        if self.state is None:
            return None
        try:
            state = msgspec.convert(self.state, RunState)
            check_against_sets(state, self.sets)
            if self.is_state_altered:
                raise ValueError("it was altered: its checksum is wrong")
        except (msgspec.ValidationError, ValueError) as error:
            raise DamagedError(
                f"{path} has a malformed state ({error}). Restore it from a copy, "
                "or take the weights alone with load_model."
            ) from error
        return state

    def has_stripes(self, stem: str) -> bool:
        return stem in self.sets and record_file(stem) in self.sets[stem].files

    def _needs_version_2(self) -> bool:
        """A reader of version 1 knows neither stripes nor quantized optimizer state."""
        names = (name for record in self.sets.values() for name in record.crc32)
        return any(map(self.has_stripes, self.sets)) or any(f"{LEVELS}/" in name for name in names)

    def encode(self) -> bytes:
        values = {
            "format_version": 2 if self._needs_version_2() else 1,
            "id": self.id,
            "written_by": msgspec.to_builtins(self.written_by),
            "state": self.state,
            "sets": {stem: vars(record) for stem, record in self.sets.items()},
            "files": {name: record and vars(record) for name, record in self.files.items()},
            "replaces": self.replaces,
            "export": self.export,
        }
        return json_bytes({**values, "checksums": _checksums(values)})


def decode_manifest(raw: dict[str, Any], path: Path) -> Manifest:
    try:
        version = _typed(raw["format_version"], int)
        if version > FORMAT_VERSION:
            raise UnsupportedError(
                f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}.",
                remedy="Upgrade dist-tiedsave.",
            )
        if version < 1:
            raise ValueError(f"there is no format version {version}")
        files = {
            checked_name(name, path): None if r is None else FileRecord(_count(r["size"]), _count(r["crc32"]))
            for name, r in _typed(raw["files"], dict).items()
        }
        sets = {checked_name(stem, path): _set_record(r, path) for stem, r in _typed(raw["sets"], dict).items()}
        for name in (name for record in sets.values() for name in record.files):
            if files.get(name) is None:
                raise ValueError(f"{name} has no size")
        recorded = _typed(raw.get("checksums", {}), dict)
        altered = {part for part, crc in _checksums(raw).items() if recorded.get(part, crc) != crc}
        manifest = Manifest(
            _typed(raw["id"], str),
            sets,
            files,
            [checked_name(name, path) for name in _typed(raw["replaces"], list)],
            None if raw["state"] is None else _typed(raw["state"], dict),
            _provenance(_typed(raw["written_by"], dict)),
            [checked_name(name, path) for name in _typed(raw.get("export", []), list)],
            is_state_altered="state" in altered,
        )
        if "rest" in altered:
            raise ValueError("it was altered: its checksum is wrong")
        return manifest
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedError(
            f"{path} is malformed ({type(error).__name__}: {error}). Restore it from a copy, "
            "or use an earlier checkpoint. Without it the weights can be read unchecked, but training cannot resume."
        ) from error


def _checksums(values: dict[str, Any]) -> dict[str, int]:
    """Sums the values and not the text, so that line ends, indentation and the order of keys do not matter.

    The state has its own checksum, because the weights are to load when only the state is damaged.
    """
    rest = {key: value for key, value in values.items() if key not in ("state", "checksums")}
    parts = {"state": json.loads(json.dumps(values["state"]), parse_float=_plainest_number), "rest": rest}
    return {name: zlib.crc32(json.dumps(part, sort_keys=True).encode()) for name, part in parts.items()}


def _plainest_number(text: str) -> int | float:
    """Formatters such as jq write 1.0 as 1."""
    number = float(text)
    return int(number) if number.is_integer() else number


def _provenance(raw: dict[str, Any]) -> Provenance:
    """No load depends on it, so a malformed one must not keep the checkpoint from opening."""
    try:
        return msgspec.convert(raw, Provenance)
    except msgspec.ValidationError:
        return Provenance()


def _set_record(raw: Any, path: Path) -> SetRecord:
    return SetRecord(
        [checked_name(name, path) for name in _typed(raw["files"], list)],
        {alias: _typed(kept, str) for alias, kept in _typed(raw["ties"], dict).items()},
        {name: _count(crc) for name, crc in _typed(raw["crc32"], dict).items()},
    )


def _typed(value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def _count(value: Any) -> int:
    if not 0 <= _typed(value, int) < 1 << 62:
        raise ValueError("a size or checksum is out of range")
    return int(value)
