"""Checks what a rank has kept of a data loader."""

from __future__ import annotations

from typing import Any

import msgspec

from dist_tiedsave.compat import loaders
from dist_tiedsave.format.data_record import DataRecord
from dist_tiedsave.format.malformed import require, require_count
from dist_tiedsave.training.data.place import OwnRecord
from dist_tiedsave.training.data.priming import MOST_AHEAD
from dist_tiedsave.training.data.shuffle import SETTINGS
from dist_tiedsave.training.resume.checks.random_states import check_cpu_states, check_generator_state

# How many batches a loader's own count may be ahead of the manifest's, which has only those that were trained on.
_MOST_AHEAD = 10**7
# Samplers seed torch with their epoch and seed, and torch takes no more.
_SEEDS = {"least": -(2**63), "most": 2**64 - 1}


def check_rank_state(state: Any, record: DataRecord) -> None:
    """For use inside `decoding`. The keys are those of RankState."""
    require(isinstance(state, dict), f"the state of the loader {record.name!r}", state, "a dict")
    for key, value in state.items():
        if key in ("shuffle", "stream"):
            _check_shuffle(value, key)
        elif key in ("before_fetch", "before_first_fetch"):
            check_cpu_states(value)
        elif key == "before_fetches":
            require(isinstance(value, list), repr(key), value, "a list")
            for states in value:
                check_cpu_states(states)
        elif key == "worker_states":
            _check_worker_states(value)
        elif key == "record":
            _check_own_record(value, record)
        elif key == "digests":
            require(_is_pair_of_digests(value), repr(key), value, "two digests")
        elif key == "earlier_digests":
            is_by_position = isinstance(value, dict) and all(map(_is_pair_of_digests, value.values()))
            require(is_by_position, repr(key), value, "a dict of digests")
        elif key in ("has_begun", "is_replaced", "has_unknown_lead", "has_lost_gradients"):
            require(type(value) is bool, repr(key), value, "True or False")
        elif key == "lead":
            require_count(value, repr(key), most=MOST_AHEAD)
        elif key == "state_at":
            require_count(value, repr(key), most=state.get("record", {}).get("offset", record.offset))
        elif key in ("loader_generator", "sampler_generator", "sampler_generator_at_start"):
            check_generator_state(value, repr(key))
        elif key in ("batches_per_step", "passes", "drawn", "cut_at"):
            require_count(value, repr(key))
        elif key == "sampler_epoch":
            require_count(value, repr(key), **_SEEDS)
        elif key == "opening":
            is_indices = isinstance(value, dict) and all(type(n) is int for item in value.items() for n in item)
            require(is_indices, repr(key), value, "a dict of whole numbers")
        elif key == "pickled_own_state":
            require(isinstance(value, bytes), repr(key), value, "bytes")


def _check_worker_states(states: Any) -> None:
    require(isinstance(states, list), "'worker_states'", states, "a list")
    for state in states:
        if state is not None:
            is_whole = isinstance(state, dict) and state.keys() == {"dataset", "generators"}
            require(is_whole, "a worker's state", state, "a dict with dataset, generators")
            check_cpu_states(state["generators"])


def _is_pair_of_digests(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and all(type(n) is int or n is None for n in value)


def _check_own_record(own: Any, record: DataRecord) -> None:
    keys = OwnRecord.__required_keys__
    require(isinstance(own, dict) and own.keys() == keys, "'record'", own, f"a dict with {', '.join(sorted(keys))}")
    msgspec.convert({"name": record.name, **own}, DataRecord)


def check_own_state(own_state: Any, record: DataRecord, loader: Any) -> None:
    """Only of torchdata's loader do we know what its state is like."""
    if not loaders.has_torchdatas_state(loader):
        return
    counts = loaders.batch_counts(own_state)
    require(bool(counts), "'own_state'", own_state, "the state of a StatefulDataLoader")
    for key, count in counts.items():
        require_count(count, f"{key!r} of 'own_state'", most=max(record.samples, record.offset) + _MOST_AHEAD)


def _check_shuffle(shuffle: Any, key: str) -> None:
    parts = {"random_states", "settings", "generator", "has_generator"}
    is_whole = isinstance(shuffle, dict) and parts <= shuffle.keys()
    require(is_whole, repr(key), shuffle, f"a dict with {', '.join(sorted(parts))}")
    check_cpu_states(shuffle["random_states"])
    check_generator_state(shuffle["generator"], f"the generator of {key!r}")
    require(type(shuffle["has_generator"]) is bool, "'has_generator'", shuffle["has_generator"], "True or False")
    for name, value in shuffle["settings"].items():
        require(name in SETTINGS, f"a setting of {key!r}", name, f"one of {', '.join(SETTINGS)}")
        require(type(value) is int, f"the {name} of {key!r}", value, "a whole number")
        if name == "batch_size":
            require_count(value, f"the {name} of {key!r}")
        elif name == "epoch":
            require_count(value, f"the {name} of {key!r}", **_SEEDS)
