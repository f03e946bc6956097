"""Which files in a folder a new save makes obsolete. Only those that can be proved to be a checkpoint's."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from dist_tiedsave import hosts
from dist_tiedsave.core.errors import TiedSaveError
from dist_tiedsave.core.names import belongs_to
from dist_tiedsave.format.manifest import MANIFEST, Manifest
from dist_tiedsave.hosts import FrontEnd
from dist_tiedsave.storage import disk, stock
from dist_tiedsave.storage.folder import Folder

_RANK_STAMP = re.compile(r"tiedsave\.rank(\d+)\.json")


def obsolete_files(earlier: Folder, new: Manifest, partial: Collection[str]) -> set[str]:
    """What must not stay beside `new`. That includes files of the same name, which `new` overwrites.

    new is          what is obsolete
    any save        safetensors shards and indexes of the weights that it writes, and our earlier twin of them
    `partial`       the configs of the full weights that it replaces
    training state  the checkpoint before: ours by its manifest, and stock's by the names of the same front end
    """
    path = earlier.path
    names = {name for stem in stock.stems_of(new) for name in _beside(path, stem) if belongs_to(stem, name)}
    if earlier.manifest:
        names.update(name for stem in stock.twins(earlier.manifest, new) for name in earlier.manifest.sets[stem].files)
    for stem in partial:
        if _has_full_weights(earlier, stem):
            names |= _configs_of(stem)
    if state := new.run_state(path / MANIFEST):
        front_end = hosts.saved_through(state)
        names |= _our_checkpoint(earlier, front_end)
        if front_end.has_stock_save and stock.has_stock_checkpoint(path, earlier.manifest):
            names |= _stock_checkpoint(path, front_end)
        # A config that outlived its weights would send from_pretrained looking for them.
        for stem in stock.CONFIGS.keys() - stock.stems_of(new):
            if any(stock.holds_weights_of(stem, name) for name in names):
                names |= _configs_of(stem)
    written_into = {PurePosixPath(name).parent for name in new.files}
    return {name for name in names if _may_delete(path, name, written_into)}


def _our_checkpoint(earlier: Folder, front_end: FrontEnd) -> set[str]:
    names = set()
    if earlier.manifest:
        # Text that people edit stays, unless it is the engine's.
        for name, record in earlier.manifest.files.items():
            is_index = any(stock.holds_weights_of(stem, name) for stem in stock.CONFIGS)
            if record or is_index or front_end.stock_writes(name):
                names.add(name)
    # Ranks add these outside the commit, so no manifest lists them.
    for entry in disk.names_in(earlier.path):
        if found := _RANK_STAMP.fullmatch(entry):
            names.update(hosts.late_files(int(found[1])))
    return names


def _stock_checkpoint(path: Path, front_end: FrontEnd) -> set[str]:
    names = set()
    for entry in disk.names_in(path):
        if front_end.stock_writes(entry) or any(stock.holds_weights_of(stem, entry) for stem in stock.CONFIGS):
            names.update(stock.written_by_stock(path, entry))
    return names


def _has_full_weights(earlier: Folder, stem: str) -> bool:
    """A config with no weights, or beside partial ones, is one that the user put there."""
    if not any(stock.holds_weights_of(stem, name) for name in _beside(earlier.path, stem)):
        return False
    try:
        return not earlier.listing(stem).partial
    except TiedSaveError:
        return True  # pickles, or damaged files


def _configs_of(stem: str) -> set[str]:
    folder, base = posixpath.split(stem)
    return {posixpath.join(folder, name) for name in stock.CONFIGS.get(base, ())}


def _beside(path: Path, stem: str) -> Iterable[str]:
    folder = posixpath.dirname(stem)
    if not disk.is_folder(path / folder):
        return []
    return [posixpath.join(folder, entry) for entry in disk.names_in(path / folder)]


def _may_delete(path: Path, name: str, written_into: Collection[PurePosixPath]) -> bool:
    """A subfolder with a manifest is another checkpoint, unless this save writes there too."""
    if not disk.lexists(path / name) or disk.is_folder(path / name):
        return False
    subfolders = PurePosixPath(name).parents[:-1]
    return not any(disk.exists(path / folder / MANIFEST) and folder not in written_into for folder in subfolders)
