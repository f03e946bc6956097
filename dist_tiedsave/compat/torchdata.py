"""The insides of the state_dict() of torchdata's StatefulDataLoader."""

from __future__ import annotations

from typing import Any

from dist_tiedsave.compat.base import loaded

_COUNTS = ("_num_yielded", "_sampler_iter_yielded", "_snapshot_step", "_steps_since_snapshot")
_SNAPSHOTS = ("_snapshot", "_main_snapshot")


def has_torchdatas_state(loader: Any) -> bool:
    kinds = loaded("torchdata.stateful_dataloader", "StatefulDataLoader")
    return any(getattr(type(loader), "state_dict", None) is kind.state_dict for kind in kinds)


def batch_counts(state: Any) -> dict[str, Any]:
    """Its counts of batches, by key. The loader may read that many batches again to get back to its place."""
    if not isinstance(state, dict):
        return {}
    counts = {key: state[key] for key in _COUNTS if key in state}
    for key in _SNAPSHOTS:
        counts |= batch_counts(state.get(key))
    return counts
