"""tiedsave.rank<N>.json: ties an RNG file that its rank added after the commit to that save."""

from __future__ import annotations

import msgspec

from dist_tiedsave.format.text import json_bytes


class RankStamp(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    # RunState.stamp of the save, and the checksum of the RNG file.
    stamp: int
    crc32: int

    def encode(self) -> bytes:
        return json_bytes(msgspec.to_builtins(self))

    def matches(self, values: object) -> bool:
        return bool(values == msgspec.to_builtins(self))


def stamp_file(rank: int) -> str:
    return f"tiedsave.rank{rank}.json"
