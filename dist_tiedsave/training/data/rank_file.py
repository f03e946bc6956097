"""loaders/rank<N>.pt, out and back in. No front end runs code to read it.

A loader's own state can hold anything, and a framework's stock save does not fail on that. So under a framework:

| the loader's state_dict() holds          | it is stored       | a resume                                   |
|------------------------------------------|--------------------|--------------------------------------------|
| tensors, numbers, text, lists and dicts  | as it is           | takes it                                   |
| numpy's and Python's other plain data    | pickled on its own | takes it                                   |
| plain classes that the live state has    | pickled on its own | takes it                                   |
| anything else                            | pickled on its own | reads the epoch's batches again, as stock  |
| something that cannot be pickled         | not at all         | the same                                   |
"""

from __future__ import annotations

import io
import pickle
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dist_tiedsave.core.errors import DamagedError, UnsupportedError
from dist_tiedsave.core.log import warn_once
from dist_tiedsave.format.malformed import decoding, require
from dist_tiedsave.format.run_state import RunState
from dist_tiedsave.storage import disk
from dist_tiedsave.training.data.order import has_own_state
from dist_tiedsave.training.data.place import RankState
from dist_tiedsave.training.resume.checks.loader import check_rank_state
from dist_tiedsave.training.state import rng, stateful
from dist_tiedsave.training.state.pickles import load_safely


def name_of(rank: int) -> str:
    return f"loaders/rank{rank}.pt"


def encode(states: dict[str, RankState], *, refuses_objects: bool) -> bytes:
    states = {name: _with_plain_dataset_state(state) for name, state in states.items()}
    if refuses_objects:
        return stateful.packed(states, "a data loader", may_pickle=False)
    return stateful.pickled({name: _with_own_state_apart(state) for name, state in states.items()})


def _with_plain_dataset_state(state: RankState) -> RankState:
    """A dataset's state only spares a resume the reading, so one that is not plain data is left out."""
    plain: Any = state.copy()
    for key in plain.keys() & {"dataset_state", "worker_states"}:
        try:
            stateful.packed(plain[key], "a dataset", may_pickle=False)
        except Exception:  # an object's own code for pickling may raise anything
            del plain[key]
    result: RankState = plain
    return result


def _with_own_state_apart(state: RankState) -> RankState:
    if "own_state" not in state:
        return state
    with suppress(Exception):  # an object's own code for pickling may raise anything
        stateful.safely_pickled(state["own_state"], "a data loader")
        return state
    apart = state.copy()
    with suppress(Exception):
        apart["pickled_own_state"] = stateful.pickled(apart.pop("own_state"))
    return apart


def read(path: Path, run_state: RunState, sources: Sequence[Any]) -> dict[str, RankState]:
    """Each loader's state, checked. `sources` are the live datasets and samplers."""
    loaded = _load(path, sources)
    with decoding(path):
        states = stateful.unpacked(loaded)
        records = {record.name: record for record in run_state.data}
        is_by_name = isinstance(states, dict) and bool(states) and states.keys() <= records.keys()
        require(is_by_name, "it", states, f"a dict by the names of the manifest's loaders, {list(records)}")
        for name, state in states.items():
            check_rank_state(state, records[name])
    return {name: _with_own_state_back(state, path, sources) for name, state in states.items()}


def _with_own_state_back(state: RankState, path: Path, sources: Sequence[Any]) -> RankState:
    if "pickled_own_state" not in state:
        return state
    with tempfile.TemporaryDirectory() as scratch:
        inner = Path(scratch, "own_state.pt")
        disk.write_synced(inner, state.pop("pickled_own_state"))
        try:
            state["own_state"] = _load(inner, sources)
        except (UnsupportedError, DamagedError) as error:
            cause = str(error).replace(str(inner), f"The data loader's own state in {path}")
            warn_once(f"{cause} The loader gets to its place without that state, by reading the epoch again.")
    return state


def _load(path: Path, sources: Sequence[Any]) -> Any:
    try:
        return load_safely(path)
    except UnsupportedError:
        return load_safely(path, _plain_classes_in_state_of(sources))


def _plain_classes_in_state_of(sources: Iterable[Any]) -> list[type]:
    """The script's own records, such as a dataclass for a cursor. The file has no say in which those are."""
    finder = _ClassFinder()
    for source in filter(has_own_state, sources):
        with suppress(Exception), rng.kept():  # it may have no state before its first pass
            finder.dump(source.state_dict())
    return [kind for kind in finder.classes if _is_plain(kind)]


def _is_plain(kind: Any) -> bool:
    """Unpickling one only sets its attributes."""
    if kind.__module__ == "builtins" or issubclass(kind, type) or hasattr(kind, "__setstate__"):
        return False
    return kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__


class _ClassFinder(pickle.Pickler):
    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.classes: set[type] = set()

    def reducer_override(self, value: Any) -> Any:
        self.classes.add(type(value))
        return NotImplemented
