"""An optimizer's state by parameter name, out and back in.

Tensors go through the same pipeline as weights, as `<state key>/<parameter>` and `master/<parameter>`.
Groups, scalars and counters go in `groups.json`.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import torch

from dist_tiedsave.compat.dtensor import is_dtensor
from dist_tiedsave.core.names import natural
from dist_tiedsave.core.placement import Replicated
from dist_tiedsave.core.quantized import Quantized
from dist_tiedsave.core.stored import DTYPES, dtype_name
from dist_tiedsave.core.tensors import TensorSpec, torch_dtype
from dist_tiedsave.engines import muon
from dist_tiedsave.engines.model import DescribedModel, describe_value
from dist_tiedsave.engines.optimizer import DescribedOptimizer, describe_optimizer
from dist_tiedsave.engines.slots import NotPortableError, Slot
from dist_tiedsave.format.optimizer_record import LEVELS, SCALES, Alike, GroupRecord, OptimizerRecord, ParameterRecord
from dist_tiedsave.pipeline.save.replicas import digest_of
from dist_tiedsave.training.state import eight_bit
from dist_tiedsave.training.state.tagged_json import decode, encode

MASTER = "master"
# These choose a kernel or describe the live parameters. They are not part of the training.
NOT_SAVED = frozenset({"params", "param_names", "foreach", "fused", "capturable", "differentiable", "moe"})
# DeepSpeed moves experts into groups of their own, and names those after the number of ranks that share them.
LABEL = "name"
# Such state is saved once for each parameter of the buffer.
_MOST_ALIKE_IN_A_BUFFER = 1024
# What a scheduler adds to a group.
_SCHEDULED = re.compile(r"(initial|max|min|swa)_lr|(base|max)_momentum")


class ParameterNames:
    """The names and weights of the parameters that an optimizer steps, by their keys."""

    def __init__(self, models: Sequence[DescribedModel], optimizer: DescribedOptimizer) -> None:
        self.all: dict[Hashable, list[str]] = {}
        self.weight: dict[Hashable, TensorSpec] = {}
        for index, model in enumerate(models):
            for name, tensor in model.tensors.items():
                self.all.setdefault(tensor.key, []).append(f"{index}:{name}" if index else name)
                self.weight[tensor.key] = tensor
        self.stepped = [tensor.key for slot in optimizer.slots for tensor in slot.members]
        for position, key in enumerate(key for key in self.stepped if key not in self.weight):
            self.all[key] = [f"unnamed:{position}"]
        # Trained parameters that a model's state_dict() leaves out, as TRL's value head does with a LoRA adapter.
        self.left_out = {
            tensor.key: tensor
            for model in models
            for tensor in model.objects.values()
            if tensor.trainable and tensor.key in self.all and tensor.key not in self.weight
        }

    def __getitem__(self, key: Hashable) -> str:
        return self.all[key][0]


@dataclass(frozen=True)
class PortableOptimizer:
    optimizer: DescribedOptimizer
    names: ParameterNames
    groups: list[GroupRecord]
    states: dict[str, ParameterRecord]
    # Other ranks may step other parameters.
    is_split: bool = False


def read_optimizer(live: Any, models: Sequence[DescribedModel]) -> PortableOptimizer:
    """Raises NotPortableError. Local."""
    optimizer = describe_optimizer(live, models)
    basic, names = optimizer.basic, ParameterNames(models, optimizer)
    attributes = [item for owner in (basic, optimizer.redundancy or basic) for item in vars(owner).items()]
    has_hooks = any(hooks for name, hooks in attributes if re.fullmatch(r"_optimizer_.*state_dict.*", name))
    if has_hooks or optimizer.has_own_load_code:
        raise NotPortableError(f"{type(basic).__name__} has code of its own for saving or loading its state")
    is_split = any(model.split for model in models)
    return PortableOptimizer(optimizer, names, _read_groups(optimizer, names), _read_state(optimizer, names), is_split)


def optimizer_record(portable: PortableOptimizer, scaler: Any) -> OptimizerRecord:
    counters = portable.optimizer.counters()
    if scaler is not None:
        counters["cur_scale"] = scaler.get_scale()
    return OptimizerRecord(
        portable.optimizer.class_name, portable.groups, encode(counters, "a counter"), portable.states
    )


def saved_counters(record: OptimizerRecord) -> dict[str, Any]:
    """Where no engine has counted the steps, the parameters have."""
    steps = max(map(step_of, record.params.values()), default=0)
    return {"global_steps": int(steps), **decode(record.counters)}


def _read_state(optimizer: DescribedOptimizer, names: ParameterNames) -> dict[str, ParameterRecord]:
    """What this rank knows of each parameter's state. Raises NotPortableError. Local."""
    states = {}
    for slot in optimizer.slots:
        live = optimizer.state_of(slot)
        if not live:
            continue
        state = _read_slot(slot, live, type(optimizer.basic).__name__)
        quantized = {key: value for key, value in live.items() if isinstance(value, Quantized)}
        for member in (member for member in slot.members if member.pieces or not slot.is_patchy):
            blocks = {key: eight_bit.blocks_of(member, value) for key, value in quantized.items()}
            states[names[member.key]] = msgspec.structs.replace(state, blocks=blocks) if blocks else state
    strays = optimizer.basic.state.keys() - {slot.holder for slot in optimizer.slots}
    if any(not isinstance(key, torch.Tensor) for key in strays):
        raise NotPortableError(f"{type(optimizer.basic).__name__} keeps state that belongs to no parameter")
    return states


def _read_slot(slot: Slot, live: Mapping[Any, Any], owner: str) -> ParameterRecord:
    state = ParameterRecord(dtype_name(slot.like.dtype), {}, {})
    for key, value in live.items():
        what = f"{owner}'s state {key!r}"
        if not isinstance(key, str) or key == MASTER or key.endswith((SCALES, LEVELS)):
            raise NotPortableError(f"{what} has a name that cannot be used")
        if isinstance(value, Quantized):
            eight_bit.require_stripes(slot)
            state.tensors.update(eight_bit.dtypes_of(key))
        elif not isinstance(value, torch.Tensor) or key == "step" or (value.ndim == 0 and slot.like.ndim > 0):
            state.scalars[key] = encode(value, what)
        elif not _is_plain(value):
            raise NotPortableError(f"{what} is not a plain dense tensor")
        else:
            state.tensors[key] = dtype_name(value.dtype)
            if not _belongs_to_members(slot, key, value):
                state.alike[key] = _form_if_alike(slot, value, what)
    return state


def _belongs_to_members(slot: Slot, key: str, value: torch.Tensor) -> bool:
    """Whether each parameter of the slot has its own part of it."""
    if muon.overlaps(slot, key):
        return value.shape == muon.momentum_shape(slot)
    return slot.is_whole or (value.shape == slot.like.shape and is_dtensor(value) == is_dtensor(slot.like))


def _form_if_alike(slot: Slot, value: torch.Tensor, what: str) -> Alike:
    """Only several ranks can show, by having the same, that it is no statistic of their own shards."""
    has_others = not slot.is_patchy and slot.members and all(member.sharding for member in slot.members)
    if has_others and not slot.has_whole_matrices and isinstance(describe_value(value).placement, Replicated):
        if is_dtensor(slot.like):
            return "dtensor" if is_dtensor(value) else "plain"
        if value.numel() <= _MOST_ALIKE_IN_A_BUFFER:
            return "flat"
    raise NotPortableError(f"{what} is sharded, and not element-wise")


def _is_plain(value: torch.Tensor) -> bool:
    """A subclass, such as a quantized moment, would come back as an ordinary tensor."""
    local: Any = value.to_local() if is_dtensor(value) else value  # type: ignore[attr-defined]
    if type(local) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return local.layout == torch.strided and dtype_name(local.dtype) in DTYPES and not local.is_meta


def _read_groups(optimizer: DescribedOptimizer, names: ParameterNames) -> list[GroupRecord]:
    members: dict[int, list[str]] = {}
    for slot in optimizer.slots:
        members.setdefault(slot.group, []).extend(names[tensor.key] for tensor in slot.members)
    return [
        GroupRecord(
            {key: encode(value, f"the group option {key!r}") for key, value in group.items() if key not in NOT_SAVED},
            sorted(dict.fromkeys(members.get(index, [])), key=natural),
        )
        for index, group in enumerate(optimizer.groups)
    ]


def describe_state(portable: PortableOptimizer) -> list[TensorSpec]:
    optimizer, names, tensors = portable.optimizer, portable.names, []
    for slot in optimizer.slots:
        if not slot.members:
            continue
        if slot.is_master:
            for master in slot.members:
                weight = names.weight.get(master.key)
                if weight is None or weight.dtype != master.dtype:
                    tensors.append(master.but(name=f"{MASTER}/{names[master.key]}"))
        else:
            tensors += [t.but(name=f"{MASTER}/{names[t.key]}") for t in slot.members if t.key in names.left_out]
        if state := portable.states.get(names[slot.members[0].key]):
            found = _describe_slot(slot, state, optimizer.state_of(slot))
            tensors += [t.but(name=f"{key}/{names[t.key]}", kind="buffer") for key, t in found]
    return tensors


def _describe_slot(slot: Slot, state: ParameterRecord, live: Mapping[str, Any]) -> Iterator[tuple[str, TensorSpec]]:
    of_blocks = {name for key in state.blocks for name in eight_bit.dtypes_of(key)}
    for key in state.blocks:
        yield from eight_bit.describe_quantized(slot, key, live[key])
    for key, dtype in state.tensors.items():
        if key in of_blocks:
            continue
        if key in state.alike:
            tensors = [describe_value(live[key]).but(key=member.key) for member in slot.members]
        elif muon.overlaps(slot, key):
            tensors = muon.to_save(slot, live[key])
        else:
            # A rank that holds none of the parameter has no state for it, and must still describe the same tensors.
            tensors = slot.cut(live[key] if key in live else slot.like[:0].to(torch_dtype(dtype)))
        yield from ((key, tensor) for tensor in tensors)


def digests_of_alike(portable: PortableOptimizer) -> list[int | None]:
    """Of the state that is not element-wise, which is portable only if all ranks have the same."""
    digests = []
    for slot in (slot for slot in portable.optimizer.slots if slot.members):
        state = portable.states.get(portable.names[slot.members[0].key])
        for key in state.alike if state else ():
            digests.append(digest_of(describe_value(portable.optimizer.state_of(slot)[key].contiguous())))
    return digests


def bytes_to_come(portable: PortableOptimizer, ranks: int) -> int:
    """A guess at this rank's share of the moments of an optimizer that has not stepped yet."""
    if portable.states:
        return 0
    sharded, replicated = 0, [0]
    for slot in portable.optimizer.slots:
        if not (slot.is_master or slot.holder.requires_grad):
            continue
        options = portable.optimizer.groups[slot.group]
        moments = 2 if "betas" in options else int(bool(options.get("momentum")))
        for tensor in slot.members:
            if tensor.sharding or tensor.share:
                sharded += moments * tensor.dtype.itemsize * sum(piece.span.size for piece in tensor.pieces)
            else:
                replicated += [tensor.nbytes] * moments
    # Replicated tensors are dealt out whole, so a share can be one tensor over the mean.
    return sharded + min(sum(replicated), sum(replicated) // ranks + max(replicated))


def step_of(state: ParameterRecord | None) -> float:
    return float(decode(state.scalars.get("step", 0))) if state else 0.0


def same_options(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return first is second or first | {LABEL: None} == second | {LABEL: None}


def is_scheduled(option: str) -> bool:
    """Whether it is one that a scheduler adds to a group."""
    return bool(_SCHEDULED.fullmatch(option))


def is_builtin(optimizer: Any) -> bool:
    """Whether its class is one of torch's or DeepSpeed's own."""
    return type(optimizer).__module__.startswith(("torch.optim.", "deepspeed."))


def family(name: str) -> str:
    """torch's Adam and AdamW, and DeepSpeed's FusedAdam and DeepSpeedCPUAdam, keep the same state."""
    return re.sub(r"^(Fused|DeepSpeedCPU)", "", name).replace("AdamW", "Adam")
