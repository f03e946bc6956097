"""Which of a checkpoint's sets hold a model, where its layout has been written in more than one way."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable

from dist_tiedsave.core.log import warn_once
from dist_tiedsave.core.names import DIFFUSION, stem_of_file
from dist_tiedsave.layouts.plain import Layout
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import Folder


def stems_to_open(folder: Folder, layout: Layout) -> list[str]:
    """The sets that `layout` loads from `folder`. If they are not there, those that it would have written."""
    at_root = {stem for name in disk.names_in(folder.path) if (stem := stem_of_file(name))}
    expected = {stem for stem in layout.known_stems() if folder.has_set(stem)}
    stems = layout.stems_among(at_root | expected | set(folder.manifest.sets if folder.manifest else ()))
    if stems == [DIFFUSION] and folder.model_outranks_diffusion():
        warn_once(
            f"{folder.path} has weights both as model.safetensors and under diffusers' name. The first are loaded, "
            "but from_pretrained reads the others. Give the path of the file to choose, or delete the older ones."
        )
        return ["model"]
    return stems


def opened_stems(opened: Iterable[str], folder: str, layout: Layout) -> list[str]:
    """The same among the sets that are `opened`, for the model in `folder`. They are relative to that."""
    prefix = posixpath.join(folder, "")
    return layout.stems_among([stem.removeprefix(prefix) for stem in opened if stem.startswith(prefix)])
