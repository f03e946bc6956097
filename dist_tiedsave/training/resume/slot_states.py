"""Makes the state of each tensor that an optimizer steps, from the saved state of the parameters that it holds."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import torch

from dist_tiedsave.compat.deepspeed_optimizers import adam_half
from dist_tiedsave.compat.dtensor import is_dtensor, replicated_like
from dist_tiedsave.core.errors import MismatchError
from dist_tiedsave.core.stored import Listing, Stored
from dist_tiedsave.core.tensors import torch_dtype
from dist_tiedsave.engines import muon
from dist_tiedsave.engines.model import describe_value
from dist_tiedsave.engines.optimizer import DescribedOptimizer
from dist_tiedsave.engines.slots import Slot
from dist_tiedsave.format.optimizer_record import Alike, OptimizerRecord, ParameterRecord
from dist_tiedsave.pipeline.load.load_plan import LoadPlan
from dist_tiedsave.training.resume import eight_bit
from dist_tiedsave.training.state.optimizers import step_of
from dist_tiedsave.training.state.tagged_json import decode


class SlotStates:
    """Their tensors are added to `load_plan`, and are the live ones where those fit."""

    def __init__(
        self, load_plan: LoadPlan, optimizer: DescribedOptimizer, record: OptimizerRecord, listing: Listing
    ) -> None:
        self._load_plan, self._optimizer, self._record, self._listing = load_plan, optimizer, record, listing
        self._is_eight_bit = eight_bit.makes_own_state(optimizer, record)

    def match(self, slot: Slot, names: Mapping[Hashable, str]) -> dict[str, Any]:
        """`names` has the saved name of each of its members that has state."""
        if (slot.is_patchy or slot.has_whole_matrices) and not any(member.pieces for member in slot.members):
            return {}
        saved = {member: (name, self._record.params[name]) for member, name in names.items()}
        newest = max((record for _, record in saved.values()), key=step_of)
        state = {key: self._scalar(slot, key, decode(value)) for key, value in newest.scalars.items()}
        # Whatever is not filled has to be zero, so then the live tensors cannot be used again.
        is_filled = all(member.key in names and member.key not in self._load_plan.grown for member in slot.members)
        live = self._optimizer.basic.state.get(slot.holder, {}) if is_filled else {}
        if self._is_eight_bit:
            return state | eight_bit.match_moments(self._load_plan, self._optimizer, slot, saved, self._listing, live)
        for key in newest.tensors:
            found = {member: self._listing.tensors.get(f"{key}/{name}") for member, name in names.items()}
            sources = {member: source for member, source in found.items() if source}
            if form := None if slot.is_whole else newest.alike.get(key):
                state[key] = self._alike(slot, form, next(iter(sources.values())))
            else:
                state[key] = self._tensor(slot, key, newest, sources, live.get(key))
        return state

    def _tensor(
        self, slot: Slot, key: str, record: ParameterRecord, sources: Mapping[Hashable, Stored], value: Any
    ) -> torch.Tensor:
        grown, saved_dtype = self._load_plan.grown, record.tensors[key]
        dtype = self._optimizer.state_dtype(
            slot, key, torch_dtype(saved_dtype), had_parameters_dtype=saved_dtype == record.dtype
        )
        shape = tuple(slot.like.shape)
        if muon.overlaps(slot, key):
            shape = muon.momentum_shape(slot)
        elif slot.is_whole and grown.keys().isdisjoint(sources):
            shape = next(iter(sources.values())).shape
        is_reusable = isinstance(value, torch.Tensor) and (value.shape, value.dtype) == (shape, dtype)
        made: torch.Tensor = value if is_reusable else self._optimizer.new_state(slot, shape, dtype)
        for tensor in muon.to_fill(slot, made) if muon.overlaps(slot, key) else slot.cut(made):
            if source := sources.get(tensor.key):
                if source.shape != grown.get(tensor.key, tensor.shape):
                    raise _not_element_wise(source, f"needs {tensor.shape}")
                self._load_plan.pairs.append((source, replace(tensor, name=source.name)))
        return made

    def _alike(self, slot: Slot, form: Alike, source: Stored) -> torch.Tensor:
        """Every rank gets all of it."""
        if form != "flat" and not is_dtensor(slot.like):
            raise _not_element_wise(source, "keeps one state for many parameters")
        value = torch.empty(source.shape, dtype=torch_dtype(source.dtype), device=slot.like.device)
        self._load_plan.pairs.append((source, describe_value(value).but(name=source.name)))
        return replicated_like(value, slot.like) if form == "dtensor" else value

    def _scalar(self, slot: Slot, key: str, value: Any) -> Any:
        """torch's optimizers count steps in a tensor, and DeepSpeed's in an int."""
        origin = type(adam_half(self._optimizer.basic)).__module__
        if key == "step" and origin.startswith("deepspeed."):
            return int(value)
        if key == "step" and origin.startswith("torch.optim.") and not isinstance(value, torch.Tensor):
            value = torch.tensor(float(value), dtype=torch.float32, device="cpu")
        group = self._optimizer.groups[slot.group]
        on_device = group.get("fused") or group.get("capturable") or (key != "step" and not origin.startswith("torch."))
        return value.to(slot.like.device) if isinstance(value, torch.Tensor) and on_device else value


def _not_element_wise(source: Stored, fault: str) -> MismatchError:
    return MismatchError(
        f"{source.name} has shape {source.shape}, and this engine {fault}. "
        "Nothing was loaded. State that is not element-wise resumes only without sharding, or as it was sharded."
    )
