"""The tensors that a load gives memory to, and for which the files have no values under their names.

The model's own code has to set them. Each gets its initial values or a mark before any load code runs, so that code
never reads uninitialized memory, and the marks that are left show what it did not set.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import torch

from dist_tiedsave.compat.modules import non_persistent_buffers_of
from dist_tiedsave.core import views
from dist_tiedsave.core.errors import MismatchError, abbreviate
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.core.ties import identity
from dist_tiedsave.engines.initial import InitialValues, draw_seed
from dist_tiedsave.engines.load_hooks import Site
from dist_tiedsave.engines.memory import NewMemory
from dist_tiedsave.engines.model import describe_value
from dist_tiedsave.engines.stand_ins import Held, held_by, snapshot
from dist_tiedsave.pipeline.load.load_plan import ModelLoad
from dist_tiedsave.pipeline.load.uninitialized import can_be_read
from dist_tiedsave.transfer.team import Team

# A float's mark is NaN. Any other tensor has this in each of its bytes.
_MARK = 0x5A
UNSET = (
    "Neither the checkpoint nor the model's own code has values for %s. They are now NaN, or 0 if they are not "
    "floats. Set them after the load, or give their module a reset_parameters() that does."
)


class Unfilled:
    """Make it once the model is matched and before it is filled, and call `check` after all load code has run."""

    def __init__(self, team: Team, load: ModelLoad, memory: NewMemory) -> None:
        """Refuses a strict load at once if it has a tensor that no code could set. Collective."""
        self._team, self._load = team, load
        root = Site("", load.model.given)
        held = held_by(load.model, root)
        filled = {identity(tie[0]) for _, tie in load.offer.found} | {identity(t) for _, t in load.offer.unnamed}
        new = [p for p in held if memory.is_untouched(p.live) and p.tensor.numel and identity(p.tensor) not in filled]
        self._persistent = _each_once(place for place in new if _is_persistent(place))
        buffers = [place for place in new if not _is_persistent(place)]
        for place in new:
            _mark(place.tensor)
        initial = InitialValues(load.model, team.lead(draw_seed))
        with team.ticking_while(lambda: 0, silent=True):
            for place, value in initial_values(initial, buffers):
                if value is not None:
                    views.write(place.tensor, value)
            # An adapting module may find its tensors under other names, and all of them would be made in vain.
            asked = [place for place in self._persistent if load.strict and not load.code.takes(place.tensor.name)]
            unknown = [place for place, value in initial_values(initial, asked) if value is None]
        # The tensors that only load code can set.
        self._awaited = [place for place in buffers if _has_marks(place)]
        if load.strict:
            may_be_set = {id(p.live) for p in (*self._awaited, *unknown) if load.code.may_set(_owner(p))}
            self._refuse(self._names(p for p in (*self._awaited, *unknown) if id(p.live) not in may_be_set))
        self._undo: Callable[[], None] = lambda: None
        if load.strict and (self._awaited or unknown or len(asked) < len(self._persistent)):
            self._undo = snapshot(root, [place for place in held if not memory.is_untouched(place.live)])

    def to_initialize(self) -> list[Held]:
        """The parameters and persistent buffers that no adapting module has set. Collective."""
        is_set = set(self._names(place for place in self._persistent if not all(m.all() for m in _marks(place))))
        return [place for place in self._persistent if place.tensor.name not in is_set]

    def leave_to_load_code(self, place: Held) -> None:
        """For one that no initializer sets."""
        _mark(place.tensor)
        self._awaited.append(place)

    def check(self, take_memory_back: Callable[[], object]) -> None:
        """If a tensor is still unset, a strict load is undone and refused. Collective."""
        unset = [place for place in self._awaited if _has_marks(place)]
        names = self._names(unset)
        if names and self._load.strict:
            self._undo()
            take_memory_back()
            self._refuse(names)
        for place in unset:
            for data in _own_data(place):
                if not _has_nan(data):
                    _as_bits(data).masked_fill_(_is_marked(data), 0)
        if names and self._team.rank == 0:
            logger.warning(UNSET, abbreviate(names))

    def _names(self, places: Iterable[Held]) -> list[str]:
        """Those of all ranks, since each sees only its own shards."""
        own = [place.tensor.name for place in places]
        names: list[str] = self._team.decide(own, lambda ranks: list(dict.fromkeys(n for r in ranks for n in r)))
        return names

    def _refuse(self, names: Sequence[str]) -> None:
        if names:
            raise MismatchError(
                f"Neither {self._load.where} nor the model's own code has values for {abbreviate(names)}, on the meta "
                "device. Nothing was loaded. Set them before the load, or give their module a reset_parameters() that "
                "does. To set them afterwards, give strict=False."
            )


def initial_values(initial: InitialValues, places: Iterable[Held]) -> Iterator[tuple[Held, torch.Tensor | None]]:
    """Every rank makes the same whole tensors, a module at a time. None stands where no code gives one."""
    by_module: dict[str, list[Held]] = {}
    for place in places:
        by_module.setdefault(_owner(place), []).append(place)
    for owner, own in by_module.items():
        values = initial.of(owner, [place.attribute for place in own])
        yield from ((place, values.get(place.attribute)) for place in own)


def _each_once(places: Iterable[Held]) -> list[Held]:
    """A tied tensor is under its first name."""
    first: dict[Hashable, Held] = {}
    for place in places:
        first.setdefault(identity(place.tensor), place)
    return list(first.values())


def _owner(place: Held) -> str:
    return place.tensor.name.rpartition(".")[0]


def _is_persistent(place: Held) -> bool:
    return place.attribute not in non_persistent_buffers_of(place.module)


def _mark(tensor: TensorSpec) -> None:
    for piece in tensor.pieces:
        data = piece.data.data  # which has a count of writes of its own
        if _has_nan(data):
            data.fill_(torch.nan)
        else:
            _as_bits(data).fill_(_mark_for(data))


def _has_marks(place: Held) -> bool:
    """A table of bytes may hold the mark as one value among others."""
    is_table_of_bytes = place.tensor.dtype in (torch.uint8, torch.int8)
    return any(marks.all() if is_table_of_bytes else marks.any() for marks in _marks(place))


def _marks(place: Held) -> Iterator[torch.Tensor]:
    return (_is_marked(data) for data in _own_data(place) if data.numel())


def _own_data(place: Held) -> list[torch.Tensor]:
    """This rank's pieces. Load code may have put another tensor in its place, or none."""
    live, tensor = getattr(place.module, place.attribute, None), place.tensor
    if live is not place.live:
        if not isinstance(live, torch.Tensor):
            return []
        tensor = describe_value(live)
    return [piece.data for piece in tensor.pieces] if can_be_read(tensor) else []


def _is_marked(data: torch.Tensor) -> torch.Tensor:
    return data != data if _has_nan(data) else _as_bits(data) == _mark_for(data)


def _has_nan(data: torch.Tensor) -> bool:
    return data.is_floating_point() or data.is_complex()


def _as_bits(data: torch.Tensor) -> torch.Tensor:
    return data.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[data.itemsize])


def _mark_for(data: torch.Tensor) -> int:
    return int.from_bytes(bytes([_MARK]) * data.itemsize, "little")
