"""The optimizer state in DeepSpeed's own checkpoints, stages 0 to 3."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from dist_tiedsave.compat.tensors import storage_id
from dist_tiedsave.core.errors import DamagedError, UnsupportedError
from dist_tiedsave.core.tensors import Piece, TensorSpec, whole
from dist_tiedsave.engines.muon import MOMENTUM
from dist_tiedsave.foreign.checkpoint import Checkpoint
from dist_tiedsave.foreign.optimizer_state import (
    SavedGroup,
    SavedOptimizer,
    from_state_dict,
    options_of,
    parameter_name,
)
from dist_tiedsave.foreign.zero import (
    Flat,
    Shapes,
    ZeroFiles,
    cut_end_to_end,
    cut_evenly,
    cut_group,
    malformed,
    stage0_masters,
)

_STEP_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_SCALE_COUNTERS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")

# Takes each rank's stripe of one flat buffer, and gives the parameters' shares of it.
Cut = Callable[[Sequence[torch.Tensor]], Iterable[TensorSpec]]


def read_zero_optimizer(files: ZeroFiles, weights: Checkpoint) -> SavedOptimizer | None:
    """Returns None if the engine had no optimizer, or if all of its files were deleted."""
    with malformed(files.folder):
        if files.has_optimizer_files():
            wrappers = files.optimizer_states
            saved = _stage3(files) if files.stage == 3 else _stage2(files)
        elif files.state.get("optimizer"):
            wrappers = [files.state["optimizer"]]
            saved = _stage0(files, weights)
        else:
            return None
        saved.counters = {name: files.state[name] for name in _STEP_COUNTERS if name in files.state}
        saved.counters |= _loss_scale(wrappers[0])
        _give_each_its_groups_steps(saved)
    return saved


def _stage3(files: ZeroFiles) -> SavedOptimizer:
    wrappers, all_shapes = files.optimizer_states, files.state["param_shapes"]
    basics = [wrapper["optimizer_state_dict"] for wrapper in wrappers]
    if sum(len(group["params"]) for group in basics[0]["param_groups"]) != len(all_shapes):
        raise UnsupportedError(f"{files.folder} has optimizer state that was partly offloaded.")
    cuts = [_cutting_evenly(files, shapes) for shapes in all_shapes]
    return _of_flat_buffers(files, basics, [wrapper["fp32_flat_groups"] for wrapper in wrappers], cuts)


def _stage2(files: ZeroFiles) -> SavedOptimizer:
    """Stage 1 and the bf16 optimizer save their state in the same way."""
    wrappers = files.optimizer_states
    basics = [wrapper["base_optimizer_state"] for wrapper in wrappers]
    if isinstance(basics[0], list):
        raise UnsupportedError(f"{files.folder} was saved with elastic_checkpoint, which keeps no parameter groups.")
    cuts = [functools.partial(cut_group, files, group) for group in range(len(files.state["param_shapes"]))]
    return _of_flat_buffers(files, basics, [wrapper["single_partition_of_fp32_groups"] for wrapper in wrappers], cuts)


def _stage0(files: ZeroFiles, weights: Checkpoint) -> SavedOptimizer:
    wrapper = files.state["optimizer"]
    if "fp32_groups_flat" in wrapper:
        shapes = [{master.name: master.shape for master in group} for group in stage0_masters(weights, files.state)]
        cuts = [_cutting_end_to_end(group) for group in shapes]
        return _of_flat_buffers(files, [wrapper["optimizer_state_dict"]], [wrapper["fp32_groups_flat"]], cuts)
    if "fp32_groups" not in wrapper:
        return from_state_dict(wrapper, files.first, [files.first])
    saved = from_state_dict(wrapper["optimizer_state_dict"], files.first, [files.first])
    for group, masters in zip(saved.groups, wrapper["fp32_groups"], strict=True):
        saved.masters |= {name: whole(name, data.detach()) for name, data in zip(group.params, masters, strict=True)}
    return saved


def _cutting_evenly(files: ZeroFiles, shapes: Shapes) -> Cut:
    return lambda stripes: cut_evenly(files, shapes, [Flat([stripe]) for stripe in stripes])


def _cutting_end_to_end(shapes: Shapes) -> Cut:
    return lambda stripes: cut_end_to_end(shapes, Flat(stripes), None)


def _of_flat_buffers(
    files: ZeroFiles, basics: Sequence[Any], masters: Sequence[Sequence[torch.Tensor]], cuts: Sequence[Cut]
) -> SavedOptimizer:
    """`basics` has each rank's state dict of the torch optimizer, whose parameters are the buffers of `masters`."""
    saved = SavedOptimizer([], {}, [files.first, *(files.shards if files.has_optimizer_files() else ())])
    buffers = iter(range(len(cuts)))
    for group in basics[0]["param_groups"]:
        saved.groups.append(SavedGroup(options_of(group), []))
        for key in group["params"]:
            number = next(buffers)
            members = _named(cuts[number]([own[number] for own in masters]))
            saved.groups[-1].params += members
            saved.masters |= members
            states = [basic["state"].get(key, {}) for basic in basics]
            stripes, is_muons = [own[number] for own in masters], group.get("use_muon") and files.stage in (1, 2)
            momenta = _muons_momenta(states, members, stripes) if is_muons else None
            for name, state in (momenta or _cut_state(files, states, cuts[number], members, len(stripes[0]))).items():
                if state:
                    saved.states[name] = state
    return saved


def _muons_momenta(
    by_rank: Sequence[dict[str, Any]], members: Mapping[str, TensorSpec], masters: Sequence[torch.Tensor]
) -> dict[str, dict[str, Any]] | None:
    """Each matrix's state, where the ranks have it as `engines/muon.py` says. None where they have stripes."""
    held: dict[int, list[tuple[TensorSpec, Piece]]] = {storage_id(stripe): [] for stripe in masters}
    for member in members.values():
        for piece in member.pieces:
            held[storage_id(piece.data)].append((member, piece))
    pieces: dict[str, list[Piece]] = {name: [] for name in members}
    for state, stripe in zip(by_rank, masters, strict=True):
        own = held[storage_id(stripe)]
        sizes = [member.numel for member, _ in own]
        if len(state.get(MOMENTUM, ())) != sum(sizes):
            return None
        for (member, piece), matrix in zip(own, state[MOMENTUM].split(sizes) if own else (), strict=True):
            pieces[member.name].append(Piece(piece.span, matrix[piece.span.start : piece.span.stop]))
    dtype = by_rank[0][MOMENTUM].dtype
    return {name: {MOMENTUM: member.but(dtype=dtype, pieces=tuple(pieces[name]))} for name, member in members.items()}


def _cut_state(
    files: ZeroFiles, by_rank: Sequence[dict[str, Any]], cut: Cut, names: Iterable[str], size: int
) -> dict[str, dict[str, Any]]:
    """Each parameter's share of the state of one flat buffer, whose stripes have at least `size` elements."""
    states: dict[str, dict[str, Any]] = {name: {} for name in names}
    for key, first in by_rank[0].items():
        values = [state[key] for state in by_rank]
        is_tensor = isinstance(first, torch.Tensor) and first.ndim > 0 and key != "step"
        if is_tensor and _is_stripe(first, size):
            for name, tensor in _named(cut(values)).items():
                states[name][key] = tensor
        elif key == "step" and any(value != first for value in values):
            raise DamagedError(
                f"The shards in {files.folder} are from different steps.", remedy="Copy them again, from one save."
            )
        elif is_tensor or any(value != first for value in values):
            raise UnsupportedError(f"{files.folder} has the optimizer state {key!r}, which is not element-wise.")
        else:
            for state in states.values():
                state[key] = first
    return states


def _is_stripe(value: torch.Tensor, size: int) -> bool:
    return value.is_floating_point() and value.ndim == 1 and len(value) >= size


def _named(tensors: Iterable[TensorSpec]) -> dict[str, TensorSpec]:
    return {parameter_name(tensor.name): replace(tensor, name=parameter_name(tensor.name)) for tensor in tensors}


def _loss_scale(wrapper: dict[str, Any]) -> dict[str, Any]:
    """A scale that is fixed belongs to the config, and not to the run."""
    if not wrapper.get("dynamic_loss_scale"):
        return {}
    values = wrapper["loss_scaler"].state if "loss_scaler" in wrapper else wrapper
    return {name: values[name] for name in _SCALE_COUNTERS if name in values}


def _give_each_its_groups_steps(saved: SavedOptimizer) -> None:
    """FusedAdam counts a group's steps on its last parameter alone. Unlike torch, it counts in an int."""
    for group in saved.groups:
        states = [saved.states[name] for name in group.params if type(saved.states.get(name, {}).get("step")) is int]
        highest = max((state["step"] for state in states), default=0)
        for state in states:
            state["step"] = highest
