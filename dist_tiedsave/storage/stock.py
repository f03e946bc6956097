"""The files that stock savers write, and which of ours they make obsolete."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection

from dist_tiedsave.core.names import belongs_to
from dist_tiedsave.storage.manifest import Manifest

# A stock save of training state writes at least one of these, and an export writes none.
_TRAINING_STATE = re.compile(
    r"optimizer(_\d+)?\.(bin|pt)|optimizer_\d+/\.metadata|latest|random_states_0\.pkl|trainer_state\.json"
)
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


def superseded(manifest: Manifest, written: Collection[str]) -> list[str]:
    """The files of our checkpoint that would hide, or be mixed with, the files that stock code has `written`.

    stock wrote             what is superseded
    training state          every set, with the optimizers' groups
    weights alone           the set of those weights
    anything else           nothing
    """
    is_training_state = any(_TRAINING_STATE.fullmatch(name) for name in written)
    names = []
    for stem, record in manifest.sets.items():
        if is_training_state or any(holds_weights_of(stem, name) for name in written):
            names += record.files
    if is_training_state:
        names += [name for name in manifest.files if _OUR_SIDE_FILES.fullmatch(name)]
    return sorted(name for name in names if name not in written)
