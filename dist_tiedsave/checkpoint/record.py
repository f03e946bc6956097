"""Makes the manifest of a save: what it holds, and what of the checkpoint before it goes or stays."""

from __future__ import annotations

import functools
import importlib.metadata
import os
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

from dist_tiedsave.checkpoint.contents import Contents
from dist_tiedsave.core.errors import TiedSaveError
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.names import belongs_to
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import STAGING, open_folder
from dist_tiedsave.storage.manifest import Manifest

_EDITABLE = (".json", ".md", ".txt", ".jinja", ".py", ".yaml", ".yml", ".model")
_OURS = ("groups.json",)


def is_editable(name: str) -> bool:
    """People edit configs and tokenizers, so those have no checksum."""
    return name.endswith(_EDITABLE) and not name.endswith(_OURS)


def provenance(ranks: int) -> dict[str, object]:
    return {"time": datetime.now(timezone.utc).isoformat(timespec="seconds"), "ranks": ranks, **_versions()}


@functools.cache
def _versions() -> dict[str, str]:
    found = {}
    for name in ("dist-tiedsave", "torch"):
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            found[name] = "unknown"
    return found


def over_earlier(new: Manifest, contents: Contents, target: Path) -> Manifest:
    """`new`, completed with what it replaces in `target` and what it carries over."""
    try:
        old = open_folder(target).manifest
    except TiedSaveError:
        old = None
    stale = {name for name in _files_near(new, target) if any(belongs_to(stem, name) for stem in new.sets)}
    if contents.replaces:
        for entry in os.listdir(target):
            if entry != STAGING and contents.replaces.fullmatch(entry):
                inside = disk.files_under(target / entry) if (target / entry).is_dir() else None
                stale |= {entry} if inside is None else {f"{entry}/{name}" for name in inside}
    if old and new.state is not None:
        stale |= {name for name, record in old.files.items() if record}
    elif old:
        same = all(old.sets[stem].crc32 == record.crc32 for stem, record in new.sets.items() if stem in old.sets)
        if same:
            files = {n: r for n, r in old.files.items() if n not in stale and (target / n).exists()}
            sets = {stem: record for stem, record in old.sets.items() if set(record.files) <= files.keys()}
            new = replace(new, sets={**sets, **new.sets}, files={**files, **new.files}, state=old.state)
        elif old.state is not None:
            logger.warning("%s held a checkpoint of other weights. It can no longer be resumed from.", target)
    spared = contents.spares.fullmatch if contents.spares else lambda name: None
    return replace(new, replaces=sorted(name for name in stale if name not in new.files and not spared(name)))


def _files_near(manifest: Manifest, target: Path) -> list[str]:
    folders = {Path(stem).parent for stem in manifest.sets}
    return [(f / entry).as_posix() for f in folders if (target / f).is_dir() for entry in os.listdir(target / f)]
