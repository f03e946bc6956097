"""Drops the copy of the weights for resuming where other code has written the very same weights at the root.

What such code saves, after a cast or a swap of averaged weights, shows only once both have checksums.
"""

from __future__ import annotations

import posixpath
from contextlib import suppress
from dataclasses import replace

from dist_tiedsave.core.errors import TiedSaveError
from dist_tiedsave.core.plan import Plan
from dist_tiedsave.core.stored import dtype_name
from dist_tiedsave.core.tensors import TensorSet
from dist_tiedsave.format.manifest import Manifest
from dist_tiedsave.format.run_state import RunState
from dist_tiedsave.pipeline.export.weights import UNLISTED
from dist_tiedsave.pipeline.save.inventory import with_others_sets
from dist_tiedsave.pipeline.save.staged_save import StagedSave
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.commit.recovery import remove
from dist_tiedsave.storage.folder import Folder
from dist_tiedsave.storage.resume_copy import RESUME_COPY, files_of, first_models_stems, with_first_model_in

_UNLISTED_COPY = posixpath.join(RESUME_COPY, UNLISTED)


def without_spare_copy(manifest: Manifest, state: RunState, staged: StagedSave, plan: Plan) -> Manifest:
    """Rank 0 calls this once all files are flushed."""
    if state.models[:1] != [RESUME_COPY]:
        return manifest
    stems = first_models_stems(manifest, state)
    copies = [tensor_set for tensor_set in plan.sets if tensor_set.stem in stems and tensor_set.stem != _UNLISTED_COPY]
    if not all(_is_alike_at_root(copy, Folder(staged.folder)) for copy in copies):
        return manifest
    both = with_others_sets(manifest, staged, [_at_root(copy.stem) for copy in copies])
    if any(both.sets[copy.stem].crc32 != both.sets[_at_root(copy.stem)].crc32 for copy in copies):
        return manifest

    staging, sets, files = staged.staging, dict(both.sets), dict(both.files)
    if unlisted := sets.get(_UNLISTED_COPY):
        sets[UNLISTED] = replace(unlisted, files=[_at_root(name) for name in unlisted.files])
    for name in files_of(manifest, stems):
        folder = staging.tensor_folder if name.endswith(".safetensors") else staging.folder
        if unlisted and name in unlisted.files:
            files[_at_root(name)] = files[name]
            disk.move(folder / name, staging.folder / _at_root(name))
        remove(folder, name)
        del files[name]
    sets = {stem: record for stem, record in sets.items() if stem not in stems}
    return replace(both, sets=sets, files=files, state=with_first_model_in("", state))


def _at_root(name: str) -> str:
    return name.removeprefix(f"{RESUME_COPY}/")


def _is_alike_at_root(copy: TensorSet, root: Folder) -> bool:
    """Whether the root has a set with the same names, dtypes and shapes."""
    with suppress(TiedSaveError):
        listing = root.listing(_at_root(copy.stem))
        theirs = {name: (tensor.dtype, tensor.shape) for name, tensor in listing.tensors.items()}
        ours = {tensor.name: (dtype_name(tensor.dtype), tensor.shape) for tensor in copy.tensors}
        return theirs == ours and listing.partial == copy.partial
    return False
