"""Gives memory to the tensors of a model that are on the meta device, in a way that can be taken back.

Each tensor stays the object that it was, so ties hold, and so does an optimizer that was made earlier.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from dist_tiedsave.compat import dtensor
from dist_tiedsave.compat.base import instances
from dist_tiedsave.compat.modules import buffers_of, parameters_of
from dist_tiedsave.compat.tensors import count_writes, storage_id, swap_contents
from dist_tiedsave.core.errors import UnsupportedError
from dist_tiedsave.engines.model import DescribedModel
from dist_tiedsave.engines.plain import is_wrapper


@dataclass(frozen=True)
class MetaTensor:
    """A parameter or buffer that has no values anywhere, at one of the places where a live module has it."""

    name: str
    # The module's own table of parameters or of buffers.
    table: dict[str, Any]
    attribute: str

    @property
    def live(self) -> Any:
        return self.table[self.attribute]


def meta_tensors(model: DescribedModel) -> list[MetaTensor]:
    """Offloaded tensors are on the meta device too, but they have values, and are not among these."""
    found = []
    for name, module in model.modules.items():
        prefix = f"{name}." if name else ""
        for table in (parameters_of(module), buffers_of(module)):
            for attribute, value in table.items():
                if value is None or not value.is_meta or nn.parameter.is_lazy(value):
                    continue
                if not model.engines.offload.find(value, prefix, attribute):
                    found.append(MetaTensor(prefix + attribute, table, attribute))
    return found


class NewMemory:
    """The memory that one load gives. Unless `keep` is called, the end of the `with` block takes it back."""

    def __init__(self) -> None:
        # Until `keep`, it undoes what the load has done to the model's parameters.
        self.at_exit = ExitStack()
        # The names that the config ties, and that the files have values of their own for.
        self.untied: set[str] = set()
        # By id, each tensor with its count of writes when it got its memory.
        self._given: dict[int, tuple[torch.Tensor, int]] = {}
        self._fsdp2: dict[int, Any] = {}

    def __enter__(self) -> NewMemory:
        return self

    def __exit__(self, *_: object) -> None:
        self.at_exit.close()

    def give(self, model: DescribedModel, places: Collection[MetaTensor], declared_ties: Mapping[str, str]) -> None:
        """Gives each of `places` memory. Describe the model again afterwards. Local."""
        self._retie(places, {alias: kept for alias, kept in declared_ties.items() if alias not in self.untied})
        tensors = {id(place.live): (place.name, place.live) for place in places}
        self._fsdp2 = dtensor.fsdp2_records({key for key, (_, live) in tensors.items() if dtensor.is_dtensor(live)})
        home = home_device(model)
        by_view: dict[Hashable, torch.Tensor] = {}
        for name, live in tensors.values():
            view = _view_of(live)
            if view not in by_view:
                by_view[view] = torch.empty_like(live.detach(), device=self._device_for(live, home))
            self._swap_in(name, live, by_view[view])

    def keep(self) -> None:
        """From here on the model has its memory, whatever fails.

        FSDP2 hears of it only at the end of the block, since it may move a shard whose pieces are still to be written.
        """
        self.at_exit.pop_all()
        for record in self._fsdp2.values():
            self.at_exit.callback(dtensor.notice_new_memory, record)

    def is_untouched(self, live: object) -> bool:
        """Whether it got its memory here, and no module's code has written to it. Our own writes are not counted."""
        tensor, writes = self._given.get(id(live), (None, 0))
        return tensor is not None and count_writes(tensor) == writes

    def gave(self, live: object) -> bool:
        return id(live) in self._given

    def has_any(self) -> bool:
        return bool(self._given)

    def has_parameters(self) -> bool:
        return any(isinstance(tensor, nn.Parameter) for tensor, _ in self._given.values())

    def _retie(self, places: Collection[MetaTensor], declared_ties: Mapping[str, str]) -> None:
        """Accelerate's init_empty_weights turns each tie into two parameters, which mostly view one meta storage.

        Where no pair does, the script has parted them on purpose.
        """
        by_name = {place.name: place for place in places if not is_wrapper(place.live)}
        pairs = [(by_name[a], by_name[s].live) for a, s in declared_ties.items() if a in by_name and s in by_name]
        apart = [(place, kept) for place, kept in pairs if place.live is not kept and place.live.shape == kept.shape]
        if not any(_view_of(place.live) == _view_of(kept) for place, kept in apart):
            return
        for place, kept in apart:
            if not is_optimized(place.live):
                self.at_exit.callback(place.table.__setitem__, place.attribute, place.live)
                place.table[place.attribute] = kept

    def _device_for(self, live: Any, home: torch.device) -> torch.device:
        if not dtensor.is_dtensor(live):
            return home
        record = self._fsdp2.get(id(live))
        return torch.device("cpu") if record and dtensor.is_offloaded(record) else _mesh_device(live)

    def _swap_in(self, name: str, live: torch.Tensor, memory: torch.Tensor) -> None:
        other = memory.detach() if is_wrapper(live) else memory.detach().as_subclass(type(live))
        other.requires_grad_(live.requires_grad)
        # A wrapper's own attributes are the tensors inside it, and those must be the new ones.
        other.__dict__ = {**vars(live), **vars(other)}
        try:
            swap_contents(live, other)
        except RuntimeError as error:
            raise UnsupportedError(
                f"{name} is on the meta device, and torch cannot give it memory in place ({error})",
                remedy="Nothing was loaded. Drop what was computed from it, or call to_empty() on the model first.",
            ) from error
        self.at_exit.callback(swap_contents, live, other)
        self._given[id(live)] = (live, count_writes(live))


def _view_of(live: torch.Tensor) -> Hashable:
    """Equal for two tensors that are the same view of one meta storage, and so are to share their memory."""
    if is_wrapper(live):
        return id(live)
    return storage_id(live), live.storage_offset(), live.shape, live.stride(), live.dtype


def is_optimized(param: torch.Tensor) -> bool:
    def holds(optimizer: Any) -> bool:
        return any(held is param for group in vars(optimizer).get("param_groups", ()) for held in group["params"])

    return bool(instances((torch.optim.Optimizer,), holds))


def home_device(model: DescribedModel) -> torch.device:
    """Where the model computes: on its mesh, or where it has parameters already, or else on torch's default device."""
    params = list(_parameters(model))
    if sharded := [param for param in params if dtensor.is_dtensor(param)]:
        return _mesh_device(sharded[0])
    devices = [*(param.device for param in params), torch.get_default_device()]
    return next((device for device in devices if device.type != "meta"), torch.device("cpu"))


def _parameters(model: DescribedModel) -> Iterator[torch.Tensor]:
    for module in model.modules.values():
        yield from (param for param in parameters_of(module).values() if param is not None)


def _mesh_device(value: Any) -> torch.device:
    kind = value.device_mesh.device_type
    return torch.device(kind) if kind == "cpu" else torch.device(kind, torch.get_device_module(kind).current_device())
