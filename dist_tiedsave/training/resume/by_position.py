"""Gives names to optimizer state that stock code saved by position, where the live optimizer proves them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from dist_tiedsave.core.errors import OptimizerMismatchError
from dist_tiedsave.core.stored import Listing
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.engines.optimizer import DescribedOptimizer
from dist_tiedsave.format.optimizer_record import GroupRecord, OptimizerRecord, is_position
from dist_tiedsave.training.state.optimizers import ParameterNames

# Adafactor's state for the rows and for the columns of a matrix.
_FACTORED = re.compile(r"row|col")


def with_names(
    record: OptimizerRecord, listing: Listing, optimizer: DescribedOptimizer, names: ParameterNames
) -> tuple[OptimizerRecord, Listing]:
    """Leaves state that has names as it is. Groups that are empty do not count, since DeepSpeed drops them.

    The first of these is taken under which each group has as many parameters, of the same shapes, in the same order:

    | of the saved parameters | of the live ones | as when                                          |
    |-------------------------|------------------|--------------------------------------------------|
    | all                     | all              | both optimizers were built alike                 |
    | those with state        | the trainable    | only one of the two holds the frozen parameters  |
    """
    if not any(is_position(name) for group in record.groups for name in group.params):
        return record, listing
    live = _live_groups(optimizer, names)
    trainable = [[t for t in group if t.key not in names.weight or names.weight[t.key].trainable] for group in live]
    saved = [group.params for group in record.groups]
    with_state = [[name for name in group if name in record.params] for group in saved]

    faults = []
    for positions, tensors in ((saved, live), (with_state, trainable)):
        fault = _fault([g for g in positions if g], [g for g in tensors if g], record, listing, names)
        if fault is None:
            pairs = zip((p for g in positions for p in g), (t for g in tensors for t in g), strict=True)
            return _renamed(record, listing, {position: names[tensor.key] for position, tensor in pairs})
        faults.append(fault)
    raise OptimizerMismatchError(
        f"The optimizer state was saved by position, with no names, and {faults[0]}. So it cannot be told which "
        "parameter each belongs to. Nothing was loaded. Build the optimizer with the groups and the order that it "
        'had (under FSDP1, with use_orig_params=True), or start it anew with fresh=["optimizer"].'
    )


def _live_groups(optimizer: DescribedOptimizer, names: ParameterNames) -> list[list[TensorSpec]]:
    """Each group's parameters, in the order in which the script gave them."""
    groups: list[list[TensorSpec]] = [[] for _ in optimizer.groups]
    for slot in optimizer.slots:
        groups[slot.group] += slot.members
    # The script gave FSDP1's flat parameters, whose order is that of the wrapping. The model's is the nearest.
    if any(len(slot.members) > 1 and not slot.is_master for slot in optimizer.slots):
        order = {key: number for number, key in enumerate(names.all)}
        return [sorted(group, key=lambda tensor: order[tensor.key]) for group in groups]
    return groups


def _fault(
    saved: Sequence[Sequence[str]],
    live: Sequence[Sequence[TensorSpec]],
    record: OptimizerRecord,
    listing: Listing,
    names: ParameterNames,
) -> str | None:
    sizes, live_sizes = [len(group) for group in saved], [len(group) for group in live]
    if sizes != live_sizes:
        return f"its groups have {sizes} parameters, where this optimizer's have {live_sizes}"
    for number, (positions, tensors) in enumerate(zip(saved, live, strict=True)):
        for place, (position, tensor) in enumerate(zip(positions, tensors, strict=True)):
            if position not in record.params:
                continue
            for key in record.params[position].tensors:
                shape = listing.tensors[f"{key}/{position}"].shape
                if shape != tensor.shape and not (_FACTORED.search(key) and set(shape) <= {1, *tensor.shape}):
                    return (
                        f"parameter {place} of its group {number} has the shape {shape}, where this optimizer has "
                        f"{names[tensor.key]}, of shape {tuple(tensor.shape)}"
                    )
    return None


def _renamed(record: OptimizerRecord, listing: Listing, name_of: dict[str, str]) -> tuple[OptimizerRecord, Listing]:
    groups = [GroupRecord(group.options, [name_of[p] for p in group.params if p in name_of]) for group in record.groups]
    params = {name_of[position]: state for position, state in record.params.items()}
    tensors = {}
    for stored in listing.tensors.values():
        key, _, position = stored.name.rpartition("/")
        if position in name_of:
            tensors[f"{key}/{name_of[position]}"] = replace(stored, name=f"{key}/{name_of[position]}")
    return msgspec.structs.replace(record, groups=groups, params=params), replace(listing, tensors=tensors)
