"""DeepSpeed's checkpoints under model parallelism, taken apart into what each model-parallel rank held.

| kind            | a share is                      | and is told by                                           |
|-----------------|---------------------------------|----------------------------------------------------------|
| AutoTP          | the files of one `mp_rank`      | the affine maps in `universal_checkpoint_info`           |
| a pipeline      | the files of one `mp_rank`      | the numbers in the names of the `layer_` files           |
| `deepspeed.moe` | every n-th rank's expert groups | the numbers in the `expert_` files, beside `param_shapes` |
| AutoEP          | the same                        | `ds_autoep_layers`                                       |
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from dist_tiedsave.core.deepspeed_shares import CLASSIC_EXPERT, blocks_of, fits_map, stacked
from dist_tiedsave.core.errors import DamagedError, UnsupportedError
from dist_tiedsave.core.shares import Location
from dist_tiedsave.core.spans import Span
from dist_tiedsave.core.tensors import Piece, TensorSpec
from dist_tiedsave.core.ties import find_ties
from dist_tiedsave.engines.model import describe_values
from dist_tiedsave.foreign.pickles import load_pickle
from dist_tiedsave.foreign.zero import ZeroFiles, read_zero_weights
from dist_tiedsave.storage import disk

_LAYER_FILE = re.compile(r"layer_(\d+)(-model_00)?-model_states\.pt")
# All of AutoEP's presets have these names. A config that gives others is refused.
_AUTOEP_MATRICES = {"w1": ("gate_up_proj", 0), "w3": ("gate_up_proj", 1), "w2": ("down_proj", None)}
_AUTOEP_ROUTER = re.compile(r"\w+\.(?:gate\.(weight|bias)|(e_score_correction_bias))")
_AUTOEP_OWN_NAMES = ("router_pattern", "experts_pattern", "expert_w1", "expert_w2", "shared_experts_pattern")


@dataclass(frozen=True)
class SavedShare:
    files: ZeroFiles
    # What the rank's state_dict() had, under its own names. Under ZeRO-3 its parameters are placeholders.
    tensors: dict[str, TensorSpec]
    # Takes one of those, once it has its values.
    locate: Callable[[TensorSpec], Location] = lambda tensor: Location(tensor.name)
    # The files that `tensors` come from, beside those of `files`.
    more_files: tuple[Path, ...] = ()


def saved_shares(files: ZeroFiles) -> list[SavedShare]:
    """A checkpoint with no model parallelism has a single share."""
    folder, state = files.folder, files.state
    count = len(disk.glob(folder, files.first.name.replace("mp_rank_00", "mp_rank_*")))
    if files.has_autoep or disk.glob(folder, "*expert_*"):
        if count > 1:
            _refuse(folder, "experts together with tensor or pipeline parallelism")
        return _autoep(files) if files.has_autoep else _classic_experts(files)
    if state["module"] is None or disk.glob(folder, "layer_*-model_*"):
        return _stages(files, count)
    degree = files.config.get("tensor_parallel", {}).get("autotp_size", 0)
    if degree > 1 or disk.glob(folder, "*mp_rank_01*"):
        return [_slice(ZeroFiles(folder, rank), rank) for rank in range(max(degree, count, 2))]
    return [SavedShare(files, _described(state["module"]))]


def _slice(files: ZeroFiles, rank: int) -> SavedShare:
    maps = (files.state.get("universal_checkpoint_info") or {}).get("affine_map") or {}
    if maps.get("version") != 1:
        _refuse(files.folder, "tensor parallelism, and has no map of how it was split")
    tensors = _described(files.state["module"])

    @functools.cache
    def tied_names() -> dict[str, list[str]]:
        ties = find_ties(read_zero_weights(files, tensors, masters=False).tensors.values())
        return {tensor.name: [other.name for other in tie] for tie in ties for tensor in tie}

    def locate(tensor: TensorSpec) -> Location:
        names = (tensor.name, *tied_names().get(tensor.name, ()))  # a tied tensor has its map under one of them
        found = next(filter(None, (maps["params"].get(f"^{re.escape(name)}$") for name in names)), None)
        if found is None and tensor.name in files.state["buffer_names"]:
            return Location(tensor.name)
        blocks = found and blocks_of(found, rank)
        if not found or blocks is None or not fits_map(tensor.shape, found, rank):
            _refuse(files.folder, f"tensor parallelism, and has no map of how {tensor.name} was split")
        shape, kept = found["logical_shape"], len(tensor.shape) - 1
        if len(shape) > kept + 1:  # a fused layer's map has a dimension for its projections
            shape = [math.prod(shape[: len(shape) - kept]), *shape[len(shape) - kept :]]
        return Location(tensor.name, tuple(shape), blocks)

    return SavedShare(files, tensors, locate)


def _stages(files: ZeroFiles, count: int) -> list[SavedShare]:
    """Only ZeRO records which stage had which parameters, and the key of a tied layer."""
    paths = disk.glob(files.folder, "layer_*-model_*")
    if not all(_LAYER_FILE.fullmatch(path.name) for path in paths):
        _refuse(files.folder, "a pipeline whose layers are tensor-parallel too")
    stages = [files, *(ZeroFiles(files.folder, stage) for stage in range(1, count))]
    stepped = [{name: tuple(shape) for name, shape in stage.parameter_shapes().items()} for stage in stages]
    every = {name: shape for shapes in stepped for name, shape in shapes.items()}
    tensors: dict[str, TensorSpec] = {}
    for path in paths:
        layer = _described(load_pickle(path, any_class=True))
        prefix = _name_of_layer(str(int(path.name[len("layer_") :].partition("-")[0])), layer, every)
        tensors |= {f"{prefix}.{name}": replace(tensor, name=f"{prefix}.{name}") for name, tensor in layer.items()}
    if lost := sorted(every.keys() - tensors.keys()):
        raise DamagedError(f"No layer's file in {files.folder} has {lost[0]}.", remedy="Copy every node's files there.")
    later = zip(stages[1:], stepped[1:], strict=True)
    first = SavedShare(files, tensors, more_files=tuple(paths))
    return [first, *(SavedShare(stage, {name: tensors[name] for name in own}) for stage, own in later)]


def _name_of_layer(number: str, layer: Mapping[str, TensorSpec], stepped: Mapping[str, tuple[int, ...]]) -> str:
    """A file has a tied layer under its number. It gets its key back where just one tied layer looks like it."""
    if any(f"{number}.{name}" in stepped for name in layer):
        return number
    tied: dict[str, list[bool]] = {}
    for name, shape in stepped.items():
        if found := re.fullmatch(r"(tied_modules\.[^.]+)\.(.*)", name):
            tied.setdefault(found[1], []).append(found[2] in layer and layer[found[2]].shape == shape)
    alike = [key for key, fits in tied.items() if all(fits)]
    if len(alike) > 1:
        raise UnsupportedError(f"Layer {number} could be {' or '.join(alike)}, and DeepSpeed's files do not say which.")
    return alike[0] if alike else number


def _classic_experts(files: ZeroFiles) -> list[SavedShare]:
    paths, experts = _expert_files(files)
    counts, own_counts = _count_experts(experts), _count_experts(files.parameter_shapes())
    if sorted(counts.values()) != sorted(files.state["num_experts"]) or len(paths) != sum(counts.values()):
        raise DamagedError(f"{files.folder} lacks the files of some experts.", remedy="Copy every node's files there.")
    ranks = {counts[layer] // own for layer, own in own_counts.items()} or {1}
    if len(ranks) > 1:
        _refuse(files.folder, "layers of experts that are spread over different numbers of ranks")
    (ranks_of_layer,) = ranks

    def share(rank: int) -> SavedShare:
        tensors, names = _described(files.state["module"]), {}
        for name, tensor in experts.items():
            found = CLASSIC_EXPERT.fullmatch(name)
            assert found
            holder, number = divmod(int(found["number"]), counts[found["list"]] // ranks_of_layer)
            if holder == rank:
                own = f"{found['list']}.{number}.{found['rest']}"
                tensors[own], names[own] = replace(tensor, name=own), name
        own_files = files.with_experts(names, rank, ranks_of_layer)
        return SavedShare(own_files, tensors, lambda tensor: Location(names.get(tensor.name, tensor.name)), paths)

    return [share(rank) for rank in range(ranks_of_layer)]


def _count_experts(names: Mapping[str, Any]) -> dict[str, int]:
    counts: dict[str, int] = {}
    for found in filter(None, map(CLASSIC_EXPERT.fullmatch, names)):
        counts[found["list"]] = max(counts.get(found["list"], 0), int(found["number"]) + 1)
    return counts


def _autoep(files: ZeroFiles) -> list[SavedShare]:
    config, layers = files.config["expert_parallel"], files.state["ds_autoep_layers"]
    if any(config.get(option) for option in _AUTOEP_OWN_NAMES):
        _refuse(files.folder, "AutoEP with a model that none of its presets has")
    paths, experts = _expert_files(files)
    ranks = layers[0]["ep_size"]

    def share(rank: int) -> SavedShare:
        tensors = _described(files.state["module"])
        matrices: dict[str, tuple[str, int, int | None]] = {}
        renamed: dict[str, str] = {}
        for layer in layers:
            prefix, count = layer["module_path"], layer["num_local_experts"]
            renamed |= _names_before_autoep(f"{prefix}.", tensors)
            for matrix, (fused, half) in _AUTOEP_MATRICES.items():
                name = f"{prefix}.experts.{matrix}"
                matrices[name] = f"{prefix}.experts.{fused}", layer["num_experts"], half
                if files.is_sharded:
                    tensors[name] = TensorSpec(name, tensors[f"{prefix}.router.gate.weight"].dtype, (0,))
                else:
                    tensors[name] = _stack(files.folder, name, experts, range(rank * count, (rank + 1) * count))

        # A router has two names. Under ZeRO-3 only the one that the optimizer knows gets the values.
        stepped = renamed.keys() & files.parameter_shapes().keys()
        known = {renamed[name] for name in stepped}
        for alias in (name for name in renamed if name not in stepped and renamed[name] in known):
            del tensors[alias]

        def locate(tensor: TensorSpec) -> Location:
            if tensor.name not in matrices:
                return Location(renamed.get(tensor.name, tensor.name))
            (name, total, half), (count, rows, columns) = matrices[tensor.name], tensor.shape
            return stacked(name, (total, rows if half is None else 2 * rows, columns), rank * count, count, half)

        return SavedShare(files.with_experts(matrices, rank, ranks), tensors, locate, paths)

    return [share(rank) for rank in range(ranks)]


def _names_before_autoep(prefix: str, names: Collection[str]) -> dict[str, str]:
    """The names that one layer's router and shared experts had before AutoEP replaced the layer."""
    inside = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    # Only Qwen's shared experts have a gate, and it calls them `shared_expert`.
    is_qwen = any(name.startswith("shared_experts_gate.") for name in inside)
    renamed = {}
    for name in inside:
        if found := _AUTOEP_ROUTER.fullmatch(name):
            renamed[prefix + name] = f"{prefix}gate.{found[1] or found[2]}"
        elif is_qwen and name.startswith("shared_experts"):
            renamed[prefix + name] = prefix + name.replace("shared_experts", "shared_expert", 1)
    return renamed


def _stack(folder: Path, name: str, experts: Mapping[str, TensorSpec], numbers: range) -> TensorSpec:
    if lost := [number for number in numbers if f"{name}.{number}" not in experts]:
        raise DamagedError(f"{folder} lacks the file of expert {lost[0]}.", remedy="Copy every node's files there.")
    each = [experts[f"{name}.{number}"] for number in numbers]
    pieces = (Piece(Span(at * one.numel, one.numel), one.pieces[0].source) for at, one in enumerate(each))
    return TensorSpec(name, each[0].dtype, (len(each), *each[0].shape), tuple(pieces))


def _expert_files(files: ZeroFiles) -> tuple[tuple[Path, ...], dict[str, TensorSpec]]:
    paths = tuple(disk.glob(files.folder, "*expert_*_model_states.pt"))
    return paths, {name: t for path in paths for name, t in _described(load_pickle(path, any_class=True)).items()}


def _described(values: Mapping[str, Any]) -> dict[str, TensorSpec]:
    return {tensor.name: tensor for tensor in describe_values(values)}


def _refuse(folder: Path, what: str) -> NoReturn:
    raise UnsupportedError(f"{folder} was saved under {what}.", remedy="Convert it with DeepSpeed's own tools.")
