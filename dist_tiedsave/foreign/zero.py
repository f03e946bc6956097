"""DeepSpeed's own checkpoints, stages 0 to 3, read with no DeepSpeed."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.compat.tensors import storage_id
from dist_tiedsave.core.errors import DamagedError, UnsupportedError
from dist_tiedsave.core.spans import Span
from dist_tiedsave.core.tensors import Piece, TensorSpec
from dist_tiedsave.core.ties import find_ties
from dist_tiedsave.core.views import same_bytes
from dist_tiedsave.engines.model import describe_values
from dist_tiedsave.foreign.checkpoint import Checkpoint
from dist_tiedsave.foreign.pickles import load_pickle
from dist_tiedsave.storage import disk

_PARALLELISM = {"layer_*-model_*": "pipeline", "*expert*": "expert", "*mp_rank_01*": "tensor or pipeline"}


class _Flat:
    """Tensors laid end to end."""

    def __init__(self, parts: Sequence[torch.Tensor]) -> None:
        self._parts = [part.detach().view(-1) for part in parts]
        self._starts = list(itertools.accumulate(map(len, self._parts), initial=0))
        self.dtype, self.size = parts[0].dtype, self._starts[-1]

    def pieces(self, offset: int, count: int, first: int = 0) -> Iterator[Piece]:
        """`count` elements from `offset` on, as the elements of a tensor from `first` on."""
        for index in range(bisect.bisect_right(self._starts, offset) - 1, len(self._parts)):
            start = max(offset, self._starts[index])
            data = self._parts[index][start - self._starts[index] : max(0, offset + count - self._starts[index])]
            if start >= offset + count:
                return
            if len(data):
                yield Piece(Span(first + start - offset, len(data)), data)


def read_deepspeed(folder: Path, *, masters: bool) -> Checkpoint:
    """In the model's own dtypes. With `masters`, trained parameters have the master weights' bytes."""
    for pattern, kind in _PARALLELISM.items():
        if disk.glob(folder, pattern):
            raise UnsupportedError(
                f"{folder} was saved under {kind} parallelism. Convert it with DeepSpeed's own tools."
            )
    sharded = any(disk.glob(folder, "zero_pp_rank_*_model_states.pt"))
    first = folder / ("zero_pp_rank_0_mp_rank_00_model_states.pt" if sharded else "mp_rank_00_model_states.pt")
    state = _load_rank_file(first, 0)
    try:
        stage = int(state["ds_config"].get("zero_optimization", {}).get("stage", 0))
        tensors = {tensor.name: tensor for tensor in describe_values(state["module"])}
        ranks = int(state["dp_world_size"])
        checkpoint = Checkpoint(tensors, [first], f"DeepSpeed {state.get('ds_version')}, ZeRO-{stage}, {ranks} ranks")
        prefix = "bf16_" if disk.glob(folder, "bf16_*") else ""
        shards = [folder / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(ranks)]
        # From stage 2 on, DeepSpeed lists the frozen parameters unless exclude_frozen_parameters=True was given.
        checkpoint.partial = stage >= 2 and state.get("frozen_param_shapes", {}) is None
        if sharded:
            _read_stage3(checkpoint, state, folder, shards)
        elif stage and masters:
            _use_masters(checkpoint, _stage2_masters(checkpoint, state, shards))
        elif masters:
            _use_masters(checkpoint, _stage0_masters(checkpoint, state))
        elif stage:
            checkpoint.absent += [path.name for path in shards if not disk.exists(path)]
    except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
        raise DamagedError(f"{folder} is not laid out as DeepSpeed checkpoints are ({error!r}).") from error
    return checkpoint


def _load_rank_file(path: Path, rank: int) -> Any:
    if not disk.exists(path):
        raise DamagedError(
            f"{path} is missing, and it holds rank {rank}'s share of the weights. "
            "If the nodes have separate disks, copy the files of every node into this folder."
        )
    return load_pickle(path)


def _optimizer_states(checkpoint: Checkpoint, shards: Sequence[Path]) -> list[Any]:
    checkpoint.files += shards
    return [_load_rank_file(path, rank)["optimizer_state_dict"] for rank, path in enumerate(shards)]


def _read_stage3(checkpoint: Checkpoint, state: Any, folder: Path, shards: Sequence[Path]) -> None:
    """Every parameter is cut evenly over the ranks. The trained ones lie in the optimizer's flat buffers."""
    ranks, placeholders = len(shards), dict(checkpoint.tensors)
    found: dict[str, TensorSpec] = {}

    def gather(name: str, shape: Sequence[int], flats: Sequence[_Flat], offset: int) -> int:
        numel = math.prod(shape)
        size = -(-numel // ranks)
        counts = (min(size, numel - rank * size) for rank in range(ranks))
        parts = (flat.pieces(offset, n, r * size) for r, (flat, n) in enumerate(zip(flats, counts, strict=True)))
        dtype = placeholders[name].dtype if name in placeholders else flats[0].dtype
        found[name] = TensorSpec(name, dtype, tuple(shape), tuple(itertools.chain.from_iterable(parts)))
        return size

    if state["param_shapes"]:
        flats = [_Flat(saved["fp32_flat_groups"]) for saved in _optimizer_states(checkpoint, shards)]
        offset = 0
        for name, shape in (item for group in state["param_shapes"] for item in group.items()):
            offset += gather(name, shape, flats, offset)
        if any(flat.size != offset for flat in flats):
            raise DamagedError(
                f"The shards in {folder} do not add up to its parameters. They are from different saves, "
                "or the optimizer was offloaded to NVMe."
            )
    if state.get("frozen_param_shapes"):
        paths = [folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt" for rank in range(ranks)]
        states = [state, *(_load_rank_file(path, rank) for rank, path in enumerate(paths) if rank)]
        checkpoint.files += paths[1:]
        for name, shape in state["frozen_param_shapes"].items():
            gather(name, shape, [_Flat([saved["frozen_param_fragments"][name]]) for saved in states], 0)
    checkpoint.tensors |= found

    # shared_params misses the second name of a shared module. Such names were pickled with one empty storage.
    by_storage: dict[int, list[str]] = {}
    for name, value in state["module"].items():
        if isinstance(value, torch.Tensor) and not value.numel():
            by_storage.setdefault(storage_id(value), []).append(name)
    ties = dict(state.get("shared_params") or {})
    for names in by_storage.values():
        if len(kept := [name for name in names if name in found]) == 1:
            ties |= {name: kept[0] for name in names if name not in found}
    for alias, kept_name in ties.items():
        if kept_name in found:
            checkpoint.tie(alias, kept_name)
    if checkpoint.partial:
        # DeepSpeed leaves out only the first name of a frozen parameter. Its other names stay, as placeholders.
        for name, tensor in list(checkpoint.tensors.items()):
            if name not in found and tensor.shape == (0,) and not tensor.problem and name not in state["buffer_names"]:
                del checkpoint.tensors[name]


def _stage2_masters(checkpoint: Checkpoint, state: Any, shards: Sequence[Path]) -> Iterator[TensorSpec]:
    """Each group is one flat buffer, cut over the ranks."""
    saved = _optimizer_states(checkpoint, shards)
    paddings = saved[0].get("param_alignment_paddings")
    for group, shapes in enumerate(state["param_shapes"]):
        flat, offset = _Flat([ranks["single_partition_of_fp32_groups"][group] for ranks in saved]), 0
        for index, (name, shape) in enumerate(shapes.items()):
            yield TensorSpec(name, flat.dtype, tuple(shape), tuple(flat.pieces(offset, math.prod(shape))))
            offset += math.prod(shape) + (paddings[group][index] if paddings else 0)


def _stage0_masters(checkpoint: Checkpoint, state: Any) -> Iterator[TensorSpec]:
    """These have no names. Each is known by its order, and by rounding to its weight."""
    optimizer = state.get("optimizer") or {}
    waiting = [tie[0] for tie in find_ties(checkpoint.tensors.values()) if tie[0].name not in state["buffer_names"]]
    for group in optimizer.get("fp32_groups") or [[flat] for flat in optimizer.get("fp32_groups_flat", ())]:
        flat, offset = _Flat(group), 0
        for weight in list(waiting):
            master = replace(weight, pieces=tuple(flat.pieces(offset, weight.numel)))
            if offset + weight.numel <= flat.size and same_bytes(master, weight):
                waiting.remove(weight)
                offset += weight.numel
                yield master
        if offset != flat.size:
            raise UnsupportedError("The master weights of this ZeRO-0 checkpoint cannot be named. Leave out --dtype.")


def _use_masters(checkpoint: Checkpoint, masters: Iterator[TensorSpec]) -> None:
    tie_of = {tensor.name: tie for tie in find_ties(checkpoint.tensors.values()) for tensor in tie}
    for master in list(masters):
        for weight in tie_of[master.name]:
            checkpoint.tensors[weight.name] = replace(weight, pieces=master.pieces, key=master.key)
