"""Recognises the safetensors files in which torch's HuggingFaceStorageWriter has left one rank's pieces.

Each piece has the name of its whole tensor, so such a file looks like a smaller model. The header has the offset of
each piece and not the whole shape. A first piece therefore looks like a whole tensor, which that writer also writes.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from dist_tiedsave.core.errors import UnsupportedError

SHARDING_KEY = "DCP_SHARDING_INFO"
_RANK_FILE = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")


def is_rank_file(name: str) -> bool:
    return _RANK_FILE.fullmatch(name) is not None


def holds_pieces(path: Path, metadata: Mapping[str, str]) -> bool:
    """Whether the file's name or its offsets prove that it holds only pieces."""
    if SHARDING_KEY not in metadata:
        return False
    if is_rank_file(path.name):
        return True
    return any(any(piece["saved_offsets"]) for piece in json.loads(metadata[SHARDING_KEY]).values())


def refuse_pieces(path: Path) -> NoReturn:
    raise UnsupportedError(
        f"{path} has {SHARDING_KEY} in its header: torch's HuggingFaceStorageWriter wrote it, and its tensors may be "
        "only one rank's pieces.",
        remedy="Give the folder that torch wrote, with every rank's file under its own name.",
    )
