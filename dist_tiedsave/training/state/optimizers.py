"""An optimizer's state by parameter name, out and back in.

Tensors go through the same pipeline as weights, as `<state key>/<parameter>` and `master/<parameter>`.
Groups, scalars and counters go in `groups.json`.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dist_tiedsave.compat.dtensor import is_dtensor
from dist_tiedsave.core.names import natural
from dist_tiedsave.core.stored import DTYPES, dtype_name
from dist_tiedsave.core.tensors import TensorSpec, torch_dtype
from dist_tiedsave.engines.model import DescribedModel
from dist_tiedsave.engines.optimizer import DescribedOptimizer, describe_optimizer
from dist_tiedsave.engines.slots import NotPortableError
from dist_tiedsave.format.optimizer_record import GroupRecord, OptimizerRecord, ParameterRecord
from dist_tiedsave.training.state.tagged_json import decode, encode

MASTER = "master"
# These choose a kernel or describe the live parameters. They are not part of the training.
NOT_SAVED = frozenset({"params", "param_names", "foreach", "fused", "capturable", "differentiable", "moe"})
# DeepSpeed moves experts into groups of their own, and names those after the number of ranks that share them.
LABEL = "name"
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
    has_hooks = any(hooks for name, hooks in vars(basic).items() if re.fullmatch(r"_optimizer_.*state_dict.*", name))
    if has_hooks or optimizer.has_own_load_code:
        raise NotPortableError(f"{type(basic).__name__} has code of its own for saving or loading its state")
    is_split = any(model.split for model in models)
    return PortableOptimizer(optimizer, names, _read_groups(optimizer, names), _read_state(optimizer, names), is_split)


def optimizer_record(portable: PortableOptimizer, scaler: Any) -> OptimizerRecord:
    counters = portable.optimizer.counters()
    if scaler is not None:
        counters["cur_scale"] = scaler.get_scale()
    name = type(portable.optimizer.basic).__name__
    return OptimizerRecord(name, portable.groups, encode(counters, "a counter"), portable.states)


def saved_counters(record: OptimizerRecord) -> dict[str, Any]:
    """Where no engine has counted the steps, the parameters have."""
    steps = max(map(step_of, record.params.values()), default=0)
    return {"global_steps": int(steps), **decode(record.counters)}


def _read_state(optimizer: DescribedOptimizer, names: ParameterNames) -> dict[str, ParameterRecord]:
    """What this rank knows of each parameter's state. Raises NotPortableError. Local."""
    states = {}
    for slot in optimizer.slots:
        tensors, scalars = {}, {}
        for key, value in optimizer.state_of(slot).items():
            what = f"{type(optimizer.basic).__name__}'s state {key!r}"
            if not isinstance(key, str) or key == MASTER:
                raise NotPortableError(f"{what} has a name that cannot be used")
            if not isinstance(value, torch.Tensor) or key == "step" or (value.ndim == 0 and slot.like.ndim > 0):
                scalars[key] = encode(value, what)
            elif not _is_plain(value):
                raise NotPortableError(f"{what} is not a plain dense tensor")
            elif slot.is_whole or (value.shape == slot.like.shape and is_dtensor(value) == is_dtensor(slot.like)):
                tensors[key] = dtype_name(value.dtype)
            else:
                raise NotPortableError(f"{what} is sharded, and not element-wise")
        if tensors or scalars:
            state = ParameterRecord(dtype_name(slot.like.dtype), tensors, scalars)
            states.update({names[t.key]: state for t in slot.members if t.pieces or not slot.is_patchy})
    strays = optimizer.basic.state.keys() - {slot.holder for slot in optimizer.slots}
    if any(not isinstance(key, torch.Tensor) for key in strays):
        raise NotPortableError(f"{type(optimizer.basic).__name__} keeps state that belongs to no parameter")
    return states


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
        for index, group in enumerate(optimizer.basic.param_groups)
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
        live = optimizer.basic.state.get(slot.holder, {})
        state = portable.states.get(names[slot.members[0].key])
        if state is None:
            continue
        for key, dtype in state.tensors.items():
            # A rank that holds none of the parameter has no state for it, and must still describe the same tensors.
            value = live[key] if key in live else slot.like[:0].to(torch_dtype(dtype))
            tensors += [t.but(name=f"{key}/{names[t.key]}", kind="buffer") for t in slot.cut(value)]
    return tensors


def bytes_to_come(portable: PortableOptimizer, ranks: int) -> int:
    """A guess at this rank's share of the moments of an optimizer that has not stepped yet."""
    if portable.states:
        return 0
    sharded, replicated = 0, [0]
    for slot in portable.optimizer.slots:
        if not (slot.is_master or slot.holder.requires_grad):
            continue
        options = portable.optimizer.basic.param_groups[slot.group]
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
