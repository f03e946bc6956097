"""What is wrong with a checkpoint, in words that a user can act on."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    kind: str
    # The tensors or files that it is about.
    subjects: tuple[str, ...]
    problem: str
    cause: str
    remedy: str
