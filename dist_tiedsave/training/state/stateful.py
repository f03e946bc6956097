"""Any object with state_dict() and load_state_dict(), out and back in.

Its state is taken apart into tensors, which go through the pipeline by name, and a *frame*, which is all the rest
with a reference in the place of each tensor:

    objects/<name>/state.safetensors    rank 0's tensors, and the whole of those that are sharded
    objects/<name>/frame.pt             rank 0's frame
    objects/<name>/rank3.pt             the frame of a rank whose state differs, with the tensors that differ in it
"""

from __future__ import annotations

import copy
import functools
import io
import pickle
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

import numpy
import torch
from torch import nn

from dist_tiedsave.compat import deepspeed
from dist_tiedsave.compat.dtensor import is_dtensor
from dist_tiedsave.core.errors import MismatchError, UnsupportedError
from dist_tiedsave.core.options import Options
from dist_tiedsave.core.spans import Span
from dist_tiedsave.core.stored import DTYPES, Listing, Stored, dtype_name
from dist_tiedsave.core.tensors import Piece, TensorSet, TensorSpec, torch_dtype, whole
from dist_tiedsave.core.ties import find_ties
from dist_tiedsave.core.views import chunks, memory, read
from dist_tiedsave.engines.model import describe_value
from dist_tiedsave.layouts.plain import keep_once
from dist_tiedsave.pipeline.load.load_plan import LoadPlan
from dist_tiedsave.storage.checksums import crc32
from dist_tiedsave.training.state import placeholders

# A frame has (_REFERENCE, name, kind) for a tensor, and (_INLINE_ARRAY, tensor) for a numpy array that stays in it.
_REFERENCE, _INLINE_ARRAY = "tiedsave.tensor", "tiedsave.array"
_KINDS: dict[type, str] = {torch.Tensor: "tensor", torch.nn.Parameter: "parameter", numpy.ndarray: "array"}
# The whole frame of a rank whose state differed, and could not reach the folder.
_LOST = "tiedsave.lost"
# The name among the objects of DeepSpeed's client_state.
CLIENT_STATE = "client_state"

Visit = Callable[[str, Any], Any]


@dataclass(frozen=True)
class Captured:
    """One object's state on this rank."""

    name: str
    state: Any
    # The tensors that can go through the pipeline.
    tensors: dict[str, TensorSpec]
    # Whether the frame may be any pickle. Otherwise it has to load with weights_only=True.
    may_pickle: bool

    @property
    def is_sharded(self) -> bool:
        return any(tensor.sharding for tensor in self.tensors.values())


@dataclass
class ClientState:
    """Makes DeepSpeed's client_state stateful."""

    values: Any = field(default_factory=dict)

    def state_dict(self) -> Any:
        return self.values

    def load_state_dict(self, values: Any) -> None:
        self.values = values


class TensorSummary(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    crc32: int
    # The name under which its bytes are stored.
    kept: str


class Summary(NamedTuple):
    """What another rank needs to know of rank 0's state, to tell whether its own is the same."""

    frame_crc32: int
    # The tensors that are not sharded.
    tensors: dict[str, TensorSummary]


def stem_of(name: str) -> str:
    return f"objects/{name}/state"


def frame_file(name: str, rank: int = 0) -> str:
    return f"objects/{name}/rank{rank}.pt" if rank else f"objects/{name}/frame.pt"


def capture(name: str, stateful: Any, models: Sequence[torch.nn.Module] = (), *, may_pickle: bool) -> Captured:
    """`models` are those that are saved beside it. Local, unless the object's own state_dict() is collective."""
    state = stateful.state_dict()
    values = leaves(state)
    partitioned = placeholders.parameters_to_save(values, stateful, models)
    tensors: dict[str, TensorSpec] = {}
    for path, value in (values | partitioned).items():
        if (tensor := _described(value)) is not None:
            tensors[path] = replace(tensor, name=path, key=id(value), kind="buffer")
        elif path in partitioned:
            raise UnsupportedError(
                f"{path} of {type(stateful).__name__} is a ZeRO-3 parameter whose partitions cannot be read.",
                remedy="Let its state_dict() copy the weights inside deepspeed.zero.GatheredParameters.",
            )
    return Captured(name, state, tensors, may_pickle)


def summarize(captured: Captured) -> Summary:
    whole_ones = [tensor for tensor in captured.tensors.values() if not tensor.sharding]
    tensors: dict[str, TensorSummary] = {}
    for tie in find_ties(whole_ones):
        summary = TensorSummary(dtype_name(tie[0].dtype), tie[0].shape, _checksum(tie[0]), tie[0].name)
        tensors |= dict.fromkeys((tensor.name for tensor in tie), summary)
    return Summary(crc32(frame_of(captured, captured.tensors.keys())), tensors)


def tensor_set(captured: Captured, rank_0s: Summary | None = None) -> TensorSet:
    """The same set on every rank. A rank other than 0 is given `rank_0s`, since it may hold other tensors."""
    ties = find_ties(tensor for tensor in captured.tensors.values() if rank_0s is None or tensor.sharding)
    by_kept: dict[str, list[TensorSpec]] = {}
    for name, summary in (rank_0s.tensors if rank_0s else {}).items():
        tensor = TensorSpec(name, torch_dtype(summary.dtype), summary.shape, kind="buffer")
        pieces = (Piece(Span(0, tensor.numel), _supplied_by_rank_0),) if tensor.numel else ()
        by_kept.setdefault(summary.kept, []).append(replace(tensor, pieces=pieces))
    return replace(keep_once([*ties, *by_kept.values()], Options()), stem=stem_of(captured.name))


def own_frame(captured: Captured, rank_0s: Summary) -> bytes | None:
    """This rank's frame, or None if its state is rank 0's."""
    own = summarize(captured)
    same = {
        name
        for name, summary in own.tensors.items()
        if name in rank_0s.tensors and summary[:3] == rank_0s.tensors[name][:3]
    }
    if own.frame_crc32 == rank_0s.frame_crc32 and same == own.tensors.keys():
        return None
    return frame_of(captured, same | (captured.tensors.keys() - own.tensors.keys()))


def lost_frame() -> bytes:
    return pickled(_LOST)


def is_lost(frame: Any) -> bool:
    return isinstance(frame, str) and frame == _LOST


def leaves(state: Any) -> dict[str, Any]:
    """All that nested dicts, lists and tuples hold, by path."""
    values: dict[str, Any] = {}
    _map(state, values.setdefault)
    return values


def saved_shapes(frame: Any, listing: Listing) -> dict[str, tuple[int, ...]]:
    """Of the tensors that a frame holds or refers to."""
    stored, values = listing.by_any_name(), leaves(frame)
    shapes = {path: tuple(leaf.shape) for path, leaf in values.items() if type(leaf) in (torch.Tensor, nn.Parameter)}
    return shapes | {path: stored[leaf[1]].shape for path, leaf in values.items() if _is_marked(leaf, _REFERENCE)}


def frame_of(captured: Captured, referred: Collection[str]) -> bytes:
    """`referred` has the names of the tensors that are left out of the frame."""

    def visit(path: str, value: Any) -> Any:
        if path in referred:
            return (_REFERENCE, path, _KINDS.get(type(value), "dtensor"))
        return value if captured.may_pickle else _without_numpy(value)

    frame = _map(captured.state, visit)
    return pickled(frame) if captured.may_pickle else safely_pickled(frame, repr(captured.name))


def packed(value: object, what: str, *, may_pickle: bool) -> bytes:
    """A small value, with its tensors and arrays inside."""
    if may_pickle:
        return pickled(value)
    return safely_pickled(_map(value, lambda _, leaf: _without_numpy(leaf)), what)


def unpacked(loaded: Any) -> Any:
    return _map(loaded, lambda _, leaf: leaf[1].numpy() if _is_marked(leaf, _INLINE_ARRAY) else leaf)


def pickled(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def safely_pickled(value: object, what: str) -> bytes:
    """Refuses a value that torch.load would not give back with weights_only=True."""
    try:
        data = pickled(value)
        torch.load(io.BytesIO(data), map_location="meta", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        found = next((line.strip() for line in str(error).splitlines() if "Unsupported" in line), str(error))
        raise UnsupportedError(
            f"The state of {what} holds something that only a full pickle can, and loading one runs code "
            f"({found.partition(' was not')[0]}). Let its state_dict() give tensors, arrays, numbers, text, "
            "lists and dicts."
        ) from error
    return data


def with_python_numbers(value: Any) -> Any:
    """numpy's scalars need a full pickle. A schedule that calls numpy.cos has them as its rates."""
    return _map(value, lambda _, leaf: leaf.item() if isinstance(leaf, numpy.generic) else leaf)


def dtensors_by_shape(models: Sequence[torch.nn.Module]) -> dict[tuple[int, ...], Any]:
    """For each shape, one of the models' DTensors, if all of that shape are sharded alike."""
    found: dict[tuple[int, ...], list[Any]] = {}
    for param in (param for model in models for param in model.parameters() if is_dtensor(param)):
        found.setdefault(tuple(param.shape), []).append(param)
    return {
        shape: alike[0] for shape, alike in found.items() if len({(t.device_mesh, t.placements) for t in alike}) == 1
    }


def match(
    load_plan: LoadPlan,
    stateful: Any,
    frame: Any,
    listing: Listing,
    by_shape: Mapping[tuple[int, ...], Any],
    *,
    on_cpu: bool,
) -> Callable[[], Any]:
    """Adds an object's tensors to `load_plan`. Returns what gives its state dict, once that has run.

    A tensor is made like the one that the object has under that name: sharded as that is, and on its device unless
    `on_cpu`. An object may make its DTensors only at its first update. Those are made like the one of their shape
    in `by_shape`. Nothing live is written to, since the object may share those tensors with others. The exception is
    a ZeRO-3 parameter, which load_state_dict cannot fill: its partitions are filled, and the object is given it back.
    """
    live = leaves(stateful.state_dict()) if saved_shapes(frame, listing) else {}
    stored, made = listing.by_any_name(), dict[Stored, torch.Tensor]()
    partitioned = placeholders.parameters_behind(live, stateful)
    partitioned = {name: param for name, param in partitioned.items() if name in stored}
    _fill_partitions(load_plan, partitioned, stored)

    def allocate(_: str, leaf: Any) -> Any:
        if _is_marked(leaf, _REFERENCE) and leaf[1] not in partitioned and (source := stored[leaf[1]]) not in made:
            like = live.get(leaf[1])
            if like is None and leaf[2] == "dtensor":
                like = by_shape.get(source.shape)
            made[source] = _empty(source, like, on_cpu=on_cpu or leaf[2] == "array")
            load_plan.pairs.append((source, replace(describe_value(made[source]), name=source.name)))
        return leaf

    def resolve(path: str, leaf: Any) -> Any:
        if type(leaf) in (torch.Tensor, nn.Parameter):  # this rank's own, which was read onto the CPU
            moved = leaf.detach().to(_device_for(live.get(path), on_cpu=on_cpu))
            if type(leaf) is nn.Parameter:
                return leaf if moved.device == leaf.device else nn.Parameter(moved, leaf.requires_grad)
            return leaf if moved.device == leaf.device else moved
        if _is_marked(leaf, _INLINE_ARRAY):
            return leaf[1].numpy()
        if not _is_marked(leaf, _REFERENCE):
            return leaf
        if (param := partitioned.get(leaf[1])) is not None:
            return param if leaf[2] == "parameter" else param.detach()
        value = made[stored[leaf[1]]]
        if leaf[2] == "parameter":
            return torch.nn.Parameter(value, requires_grad=value.is_floating_point())
        return value.numpy() if leaf[2] == "array" else value

    _map(frame, allocate)
    return functools.partial(_map, frame, resolve)


def _fill_partitions(load_plan: LoadPlan, params: Mapping[str, Any], stored: Mapping[str, Stored]) -> None:
    for name, param in params.items():
        if any(id(param) in load.model.objects for load in load_plan.models):
            continue  # it is loaded with its model
        source, tensor = stored[name], describe_value(param)
        if source.shape == tensor.shape:
            load_plan.pairs.append((source, replace(tensor, name=name)))
            load_plan.after.append(functools.partial(deepspeed.drop_gathered_copy, param))
            load_plan.after.append(functools.partial(deepspeed.drop_secondary_copy, param))
        elif source.shape != (0,):
            raise MismatchError(
                f"{name} is {source.shape} in {source.file}, and {tensor.shape} in this run. "
                "Nothing was loaded. Build the object as it was saved."
            )
        elif load_plan.models:  # otherwise stock code loads the models, and it may be one of theirs
            raise MismatchError(
                f"{source.file} has only a ZeRO-3 placeholder for {name}, and not its weights. Nothing was loaded. "
                "Name the object in fresh=, or resume without it and add it afterwards."
            )


def _map(state: Any, visit: Visit) -> Any:
    """A copy of nested dicts, lists and tuples, with what `visit` gives for each leaf and its path."""
    taken: set[str] = set()

    def walk(value: Any, path: str) -> Any:
        if isinstance(value, dict):
            result = copy.copy(value)  # keeps the class, and the attribute in which torch has its modules' versions
            for key, item in value.items():
                result[key] = walk(item, f"{path}.{key}")
            return result
        if type(value) in (list, tuple) and not _is_marked(value, _REFERENCE, _INLINE_ARRAY):
            return type(value)(walk(item, f"{path}.{index}") for index, item in enumerate(value))
        name = path.removeprefix(".") or "value"
        while name in taken:  # as with the keys 1 and "1"
            name += "'"
        taken.add(name)
        return visit(name, value)

    return walk(state, "")


def _is_marked(value: object, *marks: str) -> bool:
    return type(value) is tuple and bool(value) and isinstance(value[0], str) and value[0] in marks


def _described(value: Any) -> TensorSpec | None:
    """None for what stays in the frame."""
    if type(value) is numpy.ndarray and value.dtype.name in DTYPES and value.dtype.isnative:
        return whole("", torch.from_numpy(value.copy()))
    if not is_dtensor(value) and (type(value) not in _KINDS or not isinstance(value, torch.Tensor)):
        return None
    tensor = describe_value(value)
    return None if tensor.problem or dtype_name(tensor.dtype) not in DTYPES else tensor


def _without_numpy(value: Any) -> Any:
    if type(value) is numpy.ndarray and _described(value):
        return (_INLINE_ARRAY, torch.from_numpy(value.copy()))
    return with_python_numbers(value)


def _checksum(tensor: TensorSpec) -> int:
    crc = 0
    for low, high in chunks(tensor):
        crc = crc32(memory(read(tensor, low, high).view(torch.uint8)), crc)
    return crc


def _supplied_by_rank_0() -> NoReturn:
    raise AssertionError("only rank 0 supplies a tensor that is not sharded")


def _empty(source: Stored, live: Any, *, on_cpu: bool) -> torch.Tensor:
    dtype = torch_dtype(source.dtype)
    if is_dtensor(live):
        if tuple(live.shape) != source.shape:
            raise MismatchError(
                f"{source.name} is {source.shape} in {source.file}, and {tuple(live.shape)} in this run. "
                "Nothing was loaded. Build the object as it was saved."
            )
        return torch.empty_like(live.detach(), dtype=dtype)
    return torch.empty(source.shape, dtype=dtype, device=_device_for(live, on_cpu=on_cpu))


def _device_for(live: Any, *, on_cpu: bool) -> torch.device:
    return live.device if isinstance(live, torch.Tensor) and not on_cpu and not live.is_meta else torch.device("cpu")
