"""Makes the manifest of a save: what it holds, and what of the checkpoint before it goes or stays."""

from __future__ import annotations

import functools
import importlib.metadata
from collections.abc import Collection
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

from dist_tiedsave.core.errors import UsageError
from dist_tiedsave.core.log import logger, warn_once
from dist_tiedsave.format.manifest import Manifest, Provenance
from dist_tiedsave.pipeline.contents import Contents
from dist_tiedsave.storage import disk, stock
from dist_tiedsave.storage.folder import open_leniently
from dist_tiedsave.storage.obsolete import obsolete_files

_EDITABLE = (".json", ".md", ".txt", ".jinja", ".py", ".yaml", ".yml", ".model")
_OURS = ("groups.json",)
_ADAPTER = "adapter_model"


def is_editable(name: str) -> bool:
    """People edit configs and tokenizers, so those have no checksum."""
    return name.endswith(_EDITABLE) and not name.endswith(_OURS)


def provenance(ranks: int) -> Provenance:
    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    return Provenance(now, ranks, _version_of("dist-tiedsave"), _version_of("torch"))


@functools.cache
def _version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def over_earlier(new: Manifest, contents: Contents, target: Path) -> Manifest:
    """`new`, completed with what it replaces in `target` and what it carries over.

    new is                          our earlier checkpoint there
    training state                  is replaced whole
    an export of the same weights   is carried over, so that the folder still resumes
    an export of other weights      keeps its other files, which no manifest then lists

    For example, `target` holds training state with its weights in two shards, and `new` exports one model.safetensors.
    The result `replaces` both shards and their index. If each tensor has the checksum that it had, the result also
    has the optimizer's set, the RNG files and the earlier `state`. If one differs, it has none of those: the files
    stay where they are, and a warning says that the folder no longer resumes.
    """
    earlier = open_leniently(target)
    partial = [tensor_set.stem for tensor_set in contents.sets if tensor_set.partial]
    obsolete = obsolete_files(earlier, new, contents.replaces, partial) - new.files.keys()
    _refuse_obstacles(new, target, obsolete)
    _warn_of_other_weights(new, target, obsolete)
    old = earlier.manifest
    if old and new.state is None:
        if _has_same_weights(old, new):
            files = {n: r for n, r in old.files.items() if n not in obsolete and disk.exists(target / n)}
            sets = {stem: record for stem, record in old.sets.items() if set(record.files) <= files.keys()}
            new = replace(new, sets={**sets, **new.sets}, files={**files, **new.files}, state=old.state)
        elif old.state is not None:
            logger.warning("%s held a checkpoint of other weights. It can no longer be resumed from.", target)
    return replace(new, replaces=sorted(obsolete))


def _has_same_weights(old: Manifest, new: Manifest) -> bool:
    """Weights that stock code wrote have no checksum for each tensor, so they never count as the same."""
    in_both = {stem: stem for stem in stock.stems_of(old) & stock.stems_of(new)} | stock.twins(old, new)
    return all(a in old.sets and b in new.sets and old.sets[a].crc32 == new.sets[b].crc32 for a, b in in_both.items())


def _refuse_obstacles(new: Manifest, target: Path, obsolete: Collection[str]) -> None:
    """After the commit there is no way back, and a file cannot be moved to where a folder is, nor into a file."""
    obstacles = [name for name in new.files if disk.is_folder(target / name)]
    for folder in {parent.as_posix() for name in new.files for parent in Path(name).parents}:
        if disk.lexists(target / folder) and not disk.is_folder(target / folder) and folder not in obsolete:
            obstacles.append(folder)
    if obstacles:
        raise UsageError(
            f"{target / obstacles[0]} is in the way: this checkpoint needs that name. Nothing was saved. "
            "Rename it, or save to another folder."
        )


def _warn_of_other_weights(new: Manifest, target: Path, obsolete: Collection[str]) -> None:
    """People keep an adapter beside its base, or a model in two formats, on purpose. So these are never deleted."""
    stems = stock.stems_of(new) & stock.CONFIGS.keys()
    if not stems:
        return
    left = sorted(name for name in disk.names_in(target) if name not in obsolete and name not in new.files)
    for stem in stock.CONFIGS:
        name = next((name for name in left if stock.holds_weights_of(stem, name)), None)
        if name and (stem in stems or _ADAPTER not in {stem, *stems}):
            warn_once(
                f"{target / name} is from an earlier save, and is kept. Delete it if its weights are out of date."
            )
        elif name:
            warn_once(
                f"{target} now holds both a model and an adapter, and from_pretrained applies the one to the other. "
                f"If that is not wanted, delete the earlier {name} and {stock.CONFIGS[stem][0]}."
            )
