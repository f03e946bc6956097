"""The files that stock savers write: how to know them, and which of ours they make obsolete."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from dist_tiedsave.core.names import ADAPTER, ADAPTER_CONFIG, DIFFUSION, belongs_to, numbered
from dist_tiedsave.format.engine_files import IN_ENGINES_FOLDER, LATEST, RECOVERY_SCRIPTS
from dist_tiedsave.format.manifest import MANIFEST, Manifest
from dist_tiedsave.hosts import optimizer_entries, stock_rng_files
from dist_tiedsave.storage import disk

# The stems under which stock code saves weights, each with the configs that tell a loader what those are.
CONFIGS = {
    "model": ("config.json", "generation_config.json"),
    ADAPTER: (ADAPTER_CONFIG,),
    DIFFUSION: ("config.json",),
}

# Stock numbers these from 0 or from no number, with no gaps. Another number is a user's step or epoch.
_NUMBERED = re.compile(r"(.+)_([1-9]\d*)(\.\w+)")
_OUR_SIDE_FILES = re.compile(r"optimizer(_\d+)?/groups\.json|tiedsave\.rank\d+\.json")


def holds_weights_of(stem: str, file: str) -> bool:
    """Whether `file` is a shard or an index of the weights `stem`, as safetensors or as a pickle.

    The pickled `model.fp16` is `pytorch_model.fp16.bin`, and the pickled `adapter_model` is `adapter_model.bin`.
    """
    folder, base = posixpath.split(stem)
    base, dot, variant = base.partition(".")
    name = re.escape(posixpath.join(folder, "pytorch_model" if base == "model" else base))
    variant = re.escape(dot + variant)
    pickled = rf"{name}{variant}(-\d+-of-\d+)?\.bin|{name}\.bin\.index{variant}\.json"
    return belongs_to(stem, file) or re.fullmatch(pickled, file) is not None


def stems_of(manifest: Manifest) -> set[str]:
    """The stems of a checkpoint's sets, and of the weights that stock code wrote into it."""
    by_stock = (stem for stem in CONFIGS if any(holds_weights_of(stem, name) for name in manifest.files))
    return {*manifest.sets, *by_stock}


def twins(first: Manifest, second: Manifest) -> dict[str, str]:
    """Each set `model` of `first` that is of the same model as diffusers' set in `second`, with that set's stem.

    Release 0.1.0 wrote a diffusers model under that name, and a save for Accelerate's own loader writes both.
    """
    found = {}
    for stem, record in second.sets.items():
        folder, base = posixpath.split(stem)
        twin = posixpath.join(folder, "model")
        if base == DIFFUSION and twin in first.sets:
            ours, theirs = record.crc32.keys(), first.sets[twin].crc32.keys()
            if ours <= theirs or theirs <= ours:  # either may be without the frozen parameters
                found[twin] = stem
    return found


def has_stock_checkpoint(path: Path, manifest: Manifest | None) -> bool:
    """Whether stock code saved training state into `path`. `manifest` is the one there, if any."""
    present = [name for name in stock_rng_files() if disk.is_file(path / name)]
    if manifest is None:
        return bool(present)
    return any(name not in manifest.files for name in present) or saved_over(path, manifest)


def saved_over(path: Path, manifest: Manifest) -> bool:
    """Whether stock code saved training state over our checkpoint.

    It may have written the very same RNG file again, so that no checksum tells.
    """
    newer = newer_than_manifest(path, (*stock_rng_files(), *optimizer_entries()))
    has_optimizer = any(name in newer and name not in manifest.files for name in optimizer_entries())
    return has_optimizer and any(name in newer for name in stock_rng_files())


def newer_than_manifest(path: Path, names: Iterable[str]) -> set[str]:
    if not disk.is_file(path / MANIFEST):
        return set()
    committed = disk.status(path / MANIFEST).mtime_ns
    return {name for name in names if disk.is_file(path / name) and disk.status(path / name).mtime_ns > committed}


def written_by_stock(path: Path, entry: str) -> list[str]:
    """The files at or inside `entry` that stock wrote. `path` is a stock checkpoint, and `entry` has a stock name.

    A user may have given that name to something else: `latest` is often a folder, or a link to a checkpoint.
    """
    location = path / entry
    if disk.is_link(location):
        return []
    if disk.is_folder(location):
        return [f"{entry}/{name}" for name in disk.names_in(location) if IN_ENGINES_FOLDER.fullmatch(name)]
    if entry == LATEST:
        is_stock = _has_deepspeed_tag(path)
    elif entry.endswith(".py"):
        is_stock = entry in RECOVERY_SCRIPTS and _has_deepspeed_tag(path)
    elif found := _NUMBERED.fullmatch(entry):
        base, number, suffix = found.groups()
        before = (f"{base}_{int(number) - 1}{suffix}", numbered(base, int(number) - 1) + suffix)
        is_stock = number == "1" or any(disk.exists(path / name) for name in before)
    else:
        is_stock = True
    return [entry] if is_stock else []


def _has_deepspeed_tag(path: Path) -> bool:
    """Whether the file `latest` names one of DeepSpeed's folders beside it."""
    if not disk.is_file(path / LATEST):
        return False
    with disk.open_file(path / LATEST) as file:
        tag = file.read(255).decode(errors="replace").strip()
    return tag in disk.names_in(path) and any(disk.glob(path / tag, "*_states.pt"))


def superseded(manifest: Manifest, written: Collection[str]) -> list[str]:
    """The files of our checkpoint that would hide, or be mixed with, the files that stock code has `written`.

    stock wrote             what is superseded
    training state          every set, with the optimizers' groups
    weights alone           the set of those weights, and its twin
    anything else           nothing
    """
    is_training_state = any(name in written for name in (*stock_rng_files(), *optimizer_entries()))
    stems = {s for s in stems_of(manifest) if is_training_state or any(holds_weights_of(s, name) for name in written)}
    for pair in twins(manifest, manifest).items():
        if stems.intersection(pair):
            stems.update(pair)
    names = [name for name in manifest.files if any(holds_weights_of(stem, name) for stem in stems)]
    if is_training_state:
        names += [name for name in manifest.files if _OUR_SIDE_FILES.fullmatch(name)]
    return sorted(name for name in names if name not in written)
