"""Matches an optimizer's saved state against the live optimizer, by parameter name."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.core.errors import MismatchError, OptimizerMismatchError, abbreviate
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.stored import Listing, Stored
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.engines.optimizer import DescribedOptimizer
from dist_tiedsave.format.optimizer_record import UNKNOWN_CLASS, OptimizerRecord
from dist_tiedsave.pipeline.load.load_plan import LoadPlan
from dist_tiedsave.training.resume.slot_states import SlotStates
from dist_tiedsave.training.state.optimizers import (
    LABEL,
    MASTER,
    ParameterNames,
    family,
    is_builtin,
    is_scheduled,
    same_options,
    saved_counters,
    step_of,
)
from dist_tiedsave.training.state.schedulers import SavedGroups, set_option
from dist_tiedsave.training.state.tagged_json import decode

# The options by which kinds of optimizer differ. They stand in for a class that the checkpoint does not record.
_TELLTALE = frozenset(
    {"alpha", "betas", "d", "eps", "etas", "lambd", "lr_decay", "momentum", "momentum_decay", "relative_step", "rho"}
)


def saved_masters(listing: Listing, names: ParameterNames) -> dict[Hashable, Stored]:
    return {
        key: listing.tensors[f"{MASTER}/{name}"]
        for key, aliases in names.all.items()
        for name in aliases
        if f"{MASTER}/{name}" in listing.tensors
    }


def match_optimizer(
    load_plan: LoadPlan,
    optimizer: DescribedOptimizer,
    names: ParameterNames,
    record: OptimizerRecord,
    listing: Listing,
    *,
    source: Path,
    warn: bool,
    strict: bool = True,
    takes_options: bool = True,
    unless_inexact: str | None = None,
) -> SavedGroups:
    """Adds an optimizer to `load_plan`, or refuses it. Nothing live changes here.

    `source` is where the record is from, for a message. `unless_inexact` is the option that would accept unequal step
    counts, or None if they are accepted.

    Parameters are matched by name, whatever their groups and their order. Each live group takes the options of the
    saved group that its parameters were in.

    | a parameter                                        | result                                               |
    |----------------------------------------------------|------------------------------------------------------|
    | is in both, with state                             | it gets that state                                   |
    | is in both, and never had a gradient               | it gets none, or zeros where it shares a flat buffer |
    | shares a flat buffer with one that took more steps | refused, or else it gets the higher step count       |
    | is only in the live optimizer, and frozen          | it gets no state                                     |
    | is only in the live optimizer, and trainable       | refused                                              |
    | is only in the checkpoint, with no state           | ignored                                              |
    | is only in the checkpoint, with state              | refused                                              |
    | is grouped with one that had other options         | refused                                              |

    Unless it is `strict`, none of those is refused: a new parameter gets no state, and so does one of another shape.
    """
    _check_class(optimizer, record, source)
    group_of = {name: group for group in record.groups for name in group.params}
    saved_name = {key: next((n for n in aliases if n in group_of), None) for key, aliases in names.all.items()}
    _check_parameters(names, saved_name, record, strict=strict, warn=warn)
    stateless = load_plan.reshaped | {
        key
        for key, shape in load_plan.grown.items()
        if not _is_element_wise(saved_name.get(key), shape, record, listing)
    }

    options: dict[int, dict[str, Any]] = {}
    states = {}
    unequal: list[str] = []
    unstepped: list[str] = []
    regrouped: list[str] = []
    masters, slot_states = saved_masters(listing, names), SlotStates(load_plan, optimizer, record, listing)
    load_plan.pairs += _left_out_weights(names, masters, source)
    for slot in optimizer.slots:
        tensors = slot.members
        saved = {tensor.key: name for tensor in tensors if (name := saved_name[tensor.key])}
        for name in saved.values():
            is_regrouped = not same_options(
                options.setdefault(slot.group, group_of[name].options), group_of[name].options
            )
            if is_regrouped and takes_options and not strict:
                regrouped.append(name)
            elif is_regrouped and takes_options:
                raise OptimizerMismatchError(
                    f"{name} is now in one parameter group with parameters that were saved under other options. "
                    "Nothing was loaded. Build the groups as before; under FSDP1, set use_orig_params=True. "
                    'To go on with the script\'s options, give fresh=["lr"].'
                )
        saved = {key: name for key, name in saved.items() if key not in stateless}
        if slot.is_master:
            load_plan.pairs += [(masters[t.key], t) for t in tensors if t.key in masters and t.key not in names.weight]
        known = [record.params.get(saved[tensor.key]) if tensor.key in saved else None for tensor in tensors]
        if any(known):
            states[slot.holder] = slot_states.match(slot, {k: n for k, n in saved.items() if n in record.params})
            if len({step_of(state) for state in known if state} - {0}) > 1:
                unequal += saved.values()
            unstepped += [names[t.key] for t, state in zip(tensors, known, strict=True) if not state and t.key in saved]
        elif not strict and not saved:
            states[slot.holder] = optimizer.basic.state.get(slot.holder, {})  # Adagrad makes it in its constructor
    _check_halves(optimizer, options)
    if regrouped and warn:
        logger.warning("%s were saved under other options, and now have their new group's.", abbreviate(regrouped))
    if unequal and unless_inexact:
        raise OptimizerMismatchError(
            f"This engine keeps one step count for {abbreviate(unequal, 4)}, and {source} has unequal ones. Nothing "
            f"was loaded. Resume without ZeRO or FSDP1, or give {unless_inexact}, with which all get the highest."
        )
    if unstepped and warn:
        logger.warning(
            "%s never had a gradient. They start with zeros, and share the step count of their flat buffer, as "
            "they would have all along on this engine.",
            abbreviate(unstepped, 4),
        )
    if unequal and warn:
        logger.warning(
            "This engine keeps one step count for %s, and they were saved with unequal ones. All now have the "
            "highest, so the next updates of those that had fewer differ from an unbroken run's.",
            abbreviate(unequal, 4),
        )

    def install() -> None:
        for holder, state in states.items():
            _keep_live_scalars(state, optimizer.basic.state.get(holder, {}))
        optimizer.basic.state.clear()
        optimizer.basic.state.update({holder: state for holder, state in states.items() if state})
        for index, saved_options in options.items():
            is_same_class = optimizer.class_name == record.class_name
            _restore_options(optimizer.groups[index], saved_options, same_class=is_same_class)
        optimizer.restored(saved_counters(record))

    load_plan.after.append(install)
    numbers = {
        group: next(number for number, saved in enumerate(record.groups) if saved.options is saved_options)
        for group, saved_options in options.items()
    }
    return SavedGroups(len(record.groups), [numbers.get(i) for i in range(len(optimizer.groups))])


def _check_halves(optimizer: DescribedOptimizer, options: dict[int, dict[str, Any]]) -> None:
    """Muon steps some groups itself, and has Adam step the others."""
    if any(saved.get("use_muon") != optimizer.groups[index].get("use_muon") for index, saved in options.items()):
        raise OptimizerMismatchError(
            "Muon now steps other parameters than it did. Nothing was loaded. Divide them between Muon and Adam as "
            'before, or give fresh=["optimizer"].'
        )


def _left_out_weights(
    names: ParameterNames, masters: dict[Hashable, Stored], source: Path
) -> Iterator[tuple[Stored, TensorSpec]]:
    """The model's own files lack these, so they come with the optimizer's state."""
    for key, tensor in names.left_out.items():
        if saved := masters.get(key):
            if saved.shape != tensor.shape:
                raise OptimizerMismatchError(
                    f"{source} has the shape {saved.shape} for a trained parameter that the model's state_dict() "
                    f"leaves out, and it is now {tensor.shape}. Nothing was loaded. Build the model as it was saved."
                )
            yield saved, tensor.but(name=saved.name)


def _keep_live_scalars(state: dict[str, Any], live: dict[str, Any]) -> None:
    """A captured graph holds the address of each step count, so the saved value goes into the live tensor."""
    for key, value in state.items():
        now = live.get(key)
        if now is value or not (isinstance(value, torch.Tensor) and isinstance(now, torch.Tensor)):
            continue
        if value.ndim == 0 and (now.shape, now.dtype, now.device) == (value.shape, value.dtype, value.device):
            with torch.inference_mode():
                state[key] = now.copy_(value)


def _check_parameters(
    names: ParameterNames, saved_name: dict[Hashable, str | None], record: OptimizerRecord, *, strict: bool, warn: bool
) -> None:
    keys = names.stepped
    new = [names[k] for k in keys if saved_name[k] is None and (k not in names.weight or names.weight[k].trainable)]
    elsewhere = {name for key, weight in names.weight.items() if weight.is_elsewhere for name in names.all[key]}
    gone = sorted(record.params.keys() - {saved_name[key] for key in keys} - elsewhere)
    if strict and (new or gone):
        raise OptimizerMismatchError(
            f"The optimizer does not have the parameters that were saved. Missing: [{abbreviate(new)}]. "
            f"Unexpected: [{abbreviate(gone)}]. Nothing was loaded. Train the same parameters, or give register or "
            "the Checkpointer strict=False."
        )
    if new and warn:
        logger.warning("These parameters were not trained before, and start with no state: %s.", abbreviate(new))
    if gone and warn:
        logger.warning("These parameters are no longer trained, and their state is dropped: %s.", abbreviate(gone))


def _is_element_wise(name: str | None, shape: tuple[int, ...], record: OptimizerRecord, listing: Listing) -> bool:
    state = record.params.get(name or "")
    return state is None or all(listing.tensors[f"{key}/{name}"].shape == shape for key in state.tensors)


def _check_class(optimizer: DescribedOptimizer, record: OptimizerRecord, source: Path) -> None:
    """Only the names of torch's and DeepSpeed's own classes tell what state they keep."""
    live, saved_name = optimizer.class_name, record.class_name
    if saved_name == UNKNOWN_CLASS:
        options = _TELLTALE.intersection(key for group in record.groups for key in group.options)
        if options == _TELLTALE.intersection(key for group in optimizer.groups for key in group):
            return
        saved_name = f"an optimizer with the options [{', '.join(sorted(options))}]"
    if live == saved_name or (is_builtin(optimizer.basic) and family(live) == family(saved_name)):
        return
    raise MismatchError(
        f"{source} has the state of {saved_name}, and the optimizer is {live}. Nothing was loaded. "
        'Use the same optimizer, or start the new one without state, with fresh=["optimizer"].'
    )


def _restore_options(group: dict[str, Any], saved: dict[str, Any], *, same_class: bool) -> None:
    """A sibling class takes only the options that it has, and those of a scheduler.

    It also keeps its own `decoupled_weight_decay`, which is all that tells torch's AdamW from its Adam.
    """
    for key, encoded in saved.items():
        if key == LABEL and (group.get("moe") or str(encoded).startswith("ep_size_")):
            continue
        if same_class or is_scheduled(key) or (key in group and key != "decoupled_weight_decay"):
            set_option(group, key, decode(encoded))
