"""DeepSpeed's own checkpoints, stages 0 to 3, read with no DeepSpeed: their files and their weights."""

from __future__ import annotations

import bisect
import copy
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.compat.tensors import storage_id
from dist_tiedsave.core.errors import DamagedError, TiedSaveError, UnsupportedError
from dist_tiedsave.core.spans import Span
from dist_tiedsave.core.tensors import Piece, TensorSpec
from dist_tiedsave.core.ties import find_ties
from dist_tiedsave.core.views import same_bytes
from dist_tiedsave.foreign.checkpoint import Checkpoint
from dist_tiedsave.foreign.pickles import load_pickle
from dist_tiedsave.storage import disk

# What DeepSpeed itself puts into a file of model states. Any other entry is the script's client_state.
_ENGINES_ENTRIES = frozenset({
    "module", "buffer_names", "optimizer", "param_shapes", "frozen_param_shapes", "frozen_param_fragments",
    "shared_params", "lr_scheduler", "data_sampler", "random_ltd", "sparse_tensor_module_names", "skipped_steps",
    "global_steps", "global_samples", "dp_world_size", "mp_world_size", "ds_config", "ds_version",
    "checkpoint_parallel_dimensions", "universal_checkpoint_info", "num_experts", "ds_autoep_layers",
})  # fmt: skip

UNNAMED_MASTERS = "The master weights of this ZeRO-0 checkpoint cannot be named. Leave out --dtype."

# The shape of each parameter in one flat buffer, by name and in order.
Shapes = Mapping[str, Sequence[int]]


class Flat:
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


@contextmanager
def malformed(folder: Path) -> Iterator[None]:
    """Wraps code that takes DeepSpeed's pickles apart, and reports its errors as damage."""
    try:
        yield
    except TiedSaveError:
        raise
    except (KeyError, TypeError, AttributeError, IndexError, ValueError, StopIteration) as error:
        raise DamagedError(f"{folder} is not laid out as DeepSpeed checkpoints are ({error!r}).") from error


class ZeroFiles:
    """One model-parallel rank's files in the folder of a tag. Each is unpickled once, and its tensors stay on disk."""

    def __init__(self, folder: Path, model_rank: int = 0) -> None:
        self.suffix = f"mp_rank_{model_rank:02d}"
        # The names of the experts' parameters, and the ranks that share those of one expert-parallel rank.
        self._experts: Collection[str] = ()
        self._expert_holders = range(0)
        # Read when they are first needed. The copies that `with_experts` makes share the list.
        self._optimizer_states: list[Any] = []
        self.folder = folder
        self.is_sharded = any(disk.glob(folder, "zero_pp_rank_*_model_states.pt"))
        self.first = folder / f"{'zero_pp_rank_0_' if self.is_sharded else ''}{self.suffix}_model_states.pt"
        self.state = _load_rank_file(self.first, model_rank)
        with malformed(folder):
            # For a model with experts, older releases record neither their config nor what lies in ZeRO's buffers.
            self.has_only_weights = "num_experts" in self.state and "ds_config" not in self.state
            self.config: dict[str, Any] = {} if self.has_only_weights else self.state["ds_config"]
            self.stage = int(self.config.get("zero_optimization", {}).get("stage", 0))
            self.ranks = int(self.state["dp_world_size"])
        prefix = "bf16_" if disk.glob(folder, "bf16_*") else ""
        self.shards = [
            folder / f"{prefix}zero_pp_rank_{rank}_{self.suffix}_optim_states.pt" for rank in range(self.ranks)
        ]

    @property
    def has_autoep(self) -> bool:
        return bool(self.state.get("ds_autoep_layers"))

    def with_experts(self, names: Collection[str], rank: int, ranks: int) -> ZeroFiles:
        """The same files, in which the parameters `names` are those of this one of the expert-parallel `ranks`."""
        files, copies = copy.copy(self), self.ranks // ranks
        files._experts, files._expert_holders = names, range(rank, self.ranks, ranks)
        if self.config.get("use_data_before_expert_parallelism"):
            files._expert_holders = range(rank * copies, (rank + 1) * copies)
        return files

    def holders(self, name: str) -> range:
        """The ranks that have a stripe of this parameter's state."""
        return self._expert_holders if name in self._experts else range(self.ranks)

    def parameter_shapes(self) -> dict[str, Sequence[int]]:
        """The shapes of the parameters that ZeRO steps, in order. Stage 0 records none."""
        return {name: shape for group in self.state.get("param_shapes") or () for name, shape in group.items()}

    def has_optimizer_files(self) -> bool:
        return any(map(disk.exists, self.shards))

    @property
    def optimizer_states(self) -> list[Any]:
        """The state dict of each rank's DeepSpeed optimizer."""
        if not self._optimizer_states:
            self._optimizer_states += [
                _load_rank_file(p, rank)["optimizer_state_dict"] for rank, p in enumerate(self.shards)
            ]
        return self._optimizer_states

    def paddings(self, group: int) -> Sequence[int] | None:
        """The padding after each parameter in a flat buffer of stage 1 or 2."""
        paddings = self.optimizer_states[0].get("param_alignment_paddings")
        return paddings[group] if paddings else None


def client_state_in(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if key not in _ENGINES_ENTRIES}


def cut_evenly(files: ZeroFiles, shapes: Shapes, flats: Sequence[Flat]) -> Iterator[TensorSpec]:
    """Stage 3: each rank's buffer has an equal stripe of every parameter."""
    offset = 0
    for name, shape in shapes.items():
        numel, holding = math.prod(shape), [flats[rank] for rank in files.holders(name)]
        size = -(-numel // len(holding))
        parts = (flat.pieces(offset, min(size, numel - part * size), part * size) for part, flat in enumerate(holding))
        yield TensorSpec(name, flats[0].dtype, tuple(shape), tuple(itertools.chain.from_iterable(parts)))
        offset += size


def cut_group(files: ZeroFiles, group: int, stripes: Sequence[torch.Tensor]) -> Iterator[TensorSpec]:
    """Stages 1 and 2: `stripes` has every rank's share of one group's buffer."""
    shapes = files.state["param_shapes"][group]
    flat = Flat([stripes[rank] for rank in files.holders(next(iter(shapes), ""))])
    return cut_end_to_end(shapes, flat, files.paddings(group))


def cut_end_to_end(shapes: Shapes, flat: Flat, paddings: Sequence[int] | None) -> Iterator[TensorSpec]:
    """The other stages: the parameters follow one another in one buffer, whatever ranks it was cut over."""
    offset = 0
    for index, (name, shape) in enumerate(shapes.items()):
        yield TensorSpec(name, flat.dtype, tuple(shape), tuple(flat.pieces(offset, math.prod(shape))))
        offset += math.prod(shape) + (paddings[index] if paddings else 0)


def read_zero_weights(files: ZeroFiles, module: Mapping[str, TensorSpec], *, masters: bool) -> Checkpoint:
    """Completes the state dict `module`. With `masters`, trained parameters have their master weights' bytes."""
    state, stage = files.state, files.stage
    with malformed(files.folder):
        engine = "DeepSpeed" if files.has_only_weights else f"DeepSpeed {state.get('ds_version')}, ZeRO-{stage}"
        written_by = f"{engine}, {files.ranks} ranks"
        checkpoint = Checkpoint(dict(module), [files.first], written_by)
        # From stage 2 on, DeepSpeed lists the frozen parameters unless exclude_frozen_parameters=True was given.
        checkpoint.partial = stage >= 2 and state.get("frozen_param_shapes", {}) is None
        if files.is_sharded:
            _read_stage3(checkpoint, files)
        elif stage and masters:
            checkpoint.files += files.shards
            _use_masters(checkpoint, _stage2_masters(files))
        elif masters:
            _use_masters(checkpoint, itertools.chain.from_iterable(stage0_masters(checkpoint, state)))
        elif stage:
            checkpoint.absent += [path.name for path in files.shards if not disk.exists(path)]
    return checkpoint


def _load_rank_file(path: Path, rank: int) -> Any:
    if not disk.exists(path):
        raise DamagedError(
            f"{path} is missing, and it holds rank {rank}'s share of the weights. "
            "If the nodes have separate disks, copy the files of every node into this folder."
        )
    return load_pickle(path, any_class=True)  # a script's client_state may hold anything


def _read_stage3(checkpoint: Checkpoint, files: ZeroFiles) -> None:
    """The trained parameters lie in the optimizer's flat buffers, and the frozen ones beside the placeholders."""
    state, folder, ranks = files.state, files.folder, files.ranks
    gathered: list[TensorSpec] = []
    if state["param_shapes"]:
        checkpoint.files += files.shards
        flats = [Flat(saved["fp32_flat_groups"]) for saved in files.optimizer_states]
        checkpoint.trained = list(files.parameter_shapes())
        gathered += cut_evenly(files, files.parameter_shapes(), flats)
        size = sum(-(-tensor.numel // len(files.holders(tensor.name))) for tensor in gathered)
        if any(flat.size != size for flat in flats):
            raise DamagedError(
                f"The shards in {folder} do not add up to its parameters. They are from different saves, "
                "or the optimizer was offloaded to NVMe."
            )
    if state.get("frozen_param_shapes"):
        paths = [folder / f"zero_pp_rank_{rank}_{files.suffix}_model_states.pt" for rank in range(ranks)]
        states = [state, *(_load_rank_file(path, rank) for rank, path in enumerate(paths) if rank)]
        checkpoint.files += paths[1:]
        for name, shape in state["frozen_param_shapes"].items():
            gathered += cut_evenly(
                files, {name: shape}, [Flat([saved["frozen_param_fragments"][name]]) for saved in states]
            )
    found = {t.name: replace(t, dtype=checkpoint.tensors.get(t.name, t).dtype) for t in gathered}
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
            is_placeholder = tensor.shape == (0,) and not tensor.problem
            if is_placeholder and name not in found and name not in state["buffer_names"]:
                del checkpoint.tensors[name]


def _stage2_masters(files: ZeroFiles) -> Iterator[TensorSpec]:
    for group in range(len(files.state["param_shapes"])):
        yield from cut_group(
            files, group, [own["single_partition_of_fp32_groups"][group] for own in files.optimizer_states]
        )


def stage0_masters(checkpoint: Checkpoint, state: Any) -> Iterator[list[TensorSpec]]:
    """Yields each group's master weights. They have no names, so each is matched to the weight that it rounds to."""
    optimizer = state.get("optimizer") or {}
    waiting = [tie[0] for tie in find_ties(checkpoint.tensors.values()) if tie[0].name not in state["buffer_names"]]
    for group in optimizer.get("fp32_groups") or [[flat] for flat in optimizer.get("fp32_groups_flat", ())]:
        flat, offset, masters = Flat(group), 0, []
        for weight in list(waiting):
            master = replace(weight, pieces=tuple(flat.pieces(offset, weight.numel)))
            if offset + weight.numel <= flat.size and same_bytes(master, weight):
                waiting.remove(weight)
                offset += weight.numel
                masters.append(master)
        if offset != flat.size:
            raise UnsupportedError(UNNAMED_MASTERS)
        yield masters


def _use_masters(checkpoint: Checkpoint, masters: Iterator[TensorSpec]) -> None:
    tie_of = {tensor.name: tie for tie in find_ties(checkpoint.tensors.values()) for tensor in tie}
    for master in list(masters):
        for weight in tie_of[master.name]:
            checkpoint.tensors[weight.name] = replace(weight, pieces=master.pieces, key=master.key)
