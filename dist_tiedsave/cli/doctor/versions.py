"""The installed versions, read without importing the libraries."""

from __future__ import annotations

import importlib.metadata
import platform
from collections.abc import Iterator, Mapping, Sequence

import dist_tiedsave
from dist_tiedsave.cli.doctor.diagnosis import RankInfo
from dist_tiedsave.compat.base import release_numbers

FLOORS = {
    "python": "3.10",
    "torch": "2.6",
    "accelerate": "1.11",
    "deepspeed": "0.18.4",
    "transformers": "4.57",
    # With an older one, Accelerate cannot read its own file of RNG states, and goes on without them.
    "numpy": "1.25",
}
_LIBRARIES = ("torch", "accelerate", "deepspeed", "transformers", "peft", "safetensors", "numpy")


def installed() -> dict[str, str | None]:
    found: dict[str, str | None] = {"dist-tiedsave": dist_tiedsave.__version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            found[name] = None
    return found


def below_floors(versions: Mapping[str, str | None]) -> Iterator[str]:
    for name, floor in FLOORS.items():
        version = versions[name]
        if version is not None and release_numbers(version) < release_numbers(floor):
            yield f"{name} {version} is older than {floor}, the oldest that is supported."


def differences(ranks: Sequence[RankInfo]) -> Iterator[str]:
    for name, version in ranks[0].versions.items():
        other = next((rank for rank in ranks if rank.versions.get(name) != version), None)
        if other:
            yield (
                f"{name} is {version or 'absent'} on {ranks[0].host}, "
                f"and {other.versions.get(name) or 'absent'} on {other.host}."
            )
