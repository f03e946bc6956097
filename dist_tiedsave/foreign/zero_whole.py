"""The whole model and optimizer of a DeepSpeed checkpoint, put together from its shares."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import torch

from dist_tiedsave.core.errors import DamagedError, UnsupportedError
from dist_tiedsave.core.shares import Location, placed
from dist_tiedsave.core.tensors import Piece, TensorSpec
from dist_tiedsave.core.ties import find_ties
from dist_tiedsave.foreign.checkpoint import Checkpoint
from dist_tiedsave.foreign.optimizer_state import SavedOptimizer
from dist_tiedsave.foreign.stock_folder import precision_of
from dist_tiedsave.foreign.zero import UNNAMED_MASTERS, ZeroFiles, malformed, read_zero_weights
from dist_tiedsave.foreign.zero_optimizer import read_zero_optimizer
from dist_tiedsave.foreign.zero_shares import SavedShare, saved_shares
from dist_tiedsave.storage import disk

_NO_NAMES = "is from a DeepSpeed that has no names for the master weights and optimizer state of a model with experts."


class ZeroCheckpoint:
    def __init__(self, files: ZeroFiles) -> None:
        self.files = files
        with malformed(files.folder):
            self._shares = saved_shares(files)
        self._is_split = len(self._shares) > 1 or bool(self._shares[0].more_files) or files.has_autoep

    def weights(self, *, masters: bool) -> Checkpoint:
        """Reads them in the model's dtypes. With `masters`, trained parameters have the master weights' bytes."""
        files = self.files
        if masters and files.has_only_weights:
            if any(tensor.dtype in (torch.bfloat16, torch.float16) for tensor in self._shares[0].tensors.values()):
                raise UnsupportedError(f"{files.folder} {_NO_NAMES}", remedy="Leave out --dtype.")
            masters = False
        has_masters = masters and precision_of(files.config) != "fp32"
        if has_masters and not files.stage and self._shares[0].more_files:
            raise UnsupportedError(UNNAMED_MASTERS)
        parts = [read_zero_weights(share.files, share.tensors, masters=masters) for share in self._shares]
        if not self._is_split:
            return parts[0]
        whole = replace(parts[0], tensors={}, absent=sorted({name for part in parts for name in part.absent}))
        whole.files = list(
            dict.fromkeys([*(file for part in parts for file in part.files), *self._shares[0].more_files])
        )
        with malformed(files.folder):
            for share, part in zip(self._shares, parts, strict=True):
                for tie in find_ties(part.tensors.values()):
                    locations = [share.locate(tensor) for tensor in tie]
                    for location in locations:
                        tensor = _extended(whole.tensors.get(location.name), tie[0], location)
                        whole.tensors[location.name] = replace(tensor, key=locations[0].name)
        return whole

    def optimizer(self) -> SavedOptimizer | None:
        """Returns None if the engine had no optimizer, or if all of its files were deleted."""
        files = self.files
        if files.has_only_weights:
            raise UnsupportedError(
                f"{files.folder} {_NO_NAMES}",
                remedy="Take its weights alone, or resume it as it was saved and save again with this package.",
            )
        is_split_under_zero0 = self._is_split and not files.stage
        if is_split_under_zero0 and (files.state.get("optimizer") or disk.glob(files.folder, "expp_*")):
            raise UnsupportedError(
                f"{files.folder} is from model parallelism under ZeRO-0, whose optimizer state has no names."
            )
        whole = None
        for share in self._shares:
            weights = read_zero_weights(share.files, share.tensors, masters=False)
            part = read_zero_optimizer(share.files, weights)
            if not self._is_split or (part is None and whole is None):
                return part
            if part is None:
                raise DamagedError(f"{share.files.shards[0]} is missing.", remedy="Copy every node's files there.")
            whole = whole or SavedOptimizer(
                [replace(group, params=[]) for group in part.groups], {}, [], {}, part.counters
            )
            with malformed(files.folder):
                _add_share(whole, part, share)
        return whole


def _add_share(whole: SavedOptimizer, part: SavedOptimizer, share: SavedShare) -> None:
    if [group.options for group in part.groups] != [group.options for group in whole.groups]:
        raise UnsupportedError(f"The ranks that saved {share.files.folder} had different parameter groups.")
    whole.files += [file for file in part.files if file not in whole.files]
    locations = {name: share.locate(master) for name, master in part.masters.items()}
    for ours, theirs in zip(whole.groups, part.groups, strict=True):
        ours.params = list(dict.fromkeys([*ours.params, *(locations[name].name for name in theirs.params)]))
    for name, location in locations.items():
        whole.masters[location.name] = _extended(whole.masters.get(location.name), part.masters[name], location)
        for key, value in part.states.get(name, {}).items():
            state = whole.states.setdefault(location.name, {})
            state[key] = _extended(state.get(key), value, location) if isinstance(value, TensorSpec) else value


def _extended(so_far: TensorSpec | None, tensor: TensorSpec, location: Location) -> TensorSpec:
    """Adds one more rank's tensor to `so_far`. A block that several ranks have is taken once."""
    if location.blocks is None or location.shape is None:
        return replace(tensor, name=location.name)
    earlier = so_far.pieces if so_far else ()
    new = [block for block in location.blocks if not _has(earlier, block.span.start)]
    pieces = sorted([*earlier, *placed(tensor.pieces, new)], key=lambda piece: piece.span.start)
    return replace(tensor, name=location.name, shape=location.shape, pieces=tuple(pieces))


def _has(pieces: Iterable[Piece], element: int) -> bool:
    return any(piece.span.start == element for piece in pieces)
