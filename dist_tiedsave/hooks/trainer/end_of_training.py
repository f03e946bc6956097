"""At the end of training, stock deletes all but the best checkpoint. It must delete only this run's own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from dist_tiedsave.compat.trainer import trainer_module
from dist_tiedsave.core.patches import patched
from dist_tiedsave.hooks.trainer.shared import Hooked
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.disk import as_path
from dist_tiedsave.storage.pruning import delete_checkpoint, own_checkpoints
from dist_tiedsave.storage.series import Series, checkpoint_at, in_order_of_choice


def keep_only_best(ours: Hooked, trial: Any) -> None:
    """Stock does this at the end of training, but finds no checkpoints in a bucket."""
    series, best = ours.series(trial), ours.trainer.state.best_model_checkpoint
    if best and ours.args.save_total_limit == 1 and not disk.traits(series.parent).has_real_paths:
        with ours.saver.loading("the end of training", series.parent) as team:
            deletable = _may_delete(ours, series) if team.rank == 0 else []
            for path in deletable:
                if path != as_path(best):
                    delete_checkpoint(path, team.tick)


def _may_delete(ours: Hooked, series: Series) -> list[Path]:
    """The checkpoints of this run. Empty if the best one that would be left is not finite or not there."""
    lineage, best = ours.saver.lineage, ours.trainer.state.best_model_checkpoint
    left = checkpoint_at(as_path(best)) if best else None
    if lineage is None or (best and (left is None or left.is_non_finite)):
        return []
    own = own_checkpoints(series, lineage)
    if left and left.is_state_dropped:
        own = [c for c in own if c not in in_order_of_choice(own)[:1]]  # one has to be left to resume from
    return [checkpoint.path for checkpoint in own if not checkpoint.is_milestone(ours.saver.policy.keep_every)]


def _only_own(ours: Hooked, stock: Callable[..., list[str]], *args: Any, **kwargs: Any) -> list[str]:
    """Stands in for the function that lists checkpoints for stock to delete."""
    listed = stock(*args, **kwargs)
    if not listed or ours.args.save_total_limit is None:
        return listed
    own = _may_delete(ours, replace(ours.series(), parent=as_path(listed[0]).parent))
    return [name for name in listed if as_path(name) in own]


def finalize_training(ours: Hooked, *args: Any, **kwargs: Any) -> Any:
    """Stock deletes checkpoints here."""
    ours.shared.late_callbacks.run(ours.saver)
    module = trainer_module()
    with patched(module, sort_checkpoints=functools.partial(_only_own, ours, module.sort_checkpoints)):
        return ours.stock._finalize_training(*args, **kwargs)


def sorted_checkpoints(ours: Hooked, *args: Any, **kwargs: Any) -> Any:
    """The same, in transformers 4."""
    if ours.shared.checkpointing:
        return []
    ours.shared.late_callbacks.run(ours.saver)
    return _only_own(ours, ours.stock._sorted_checkpoints, *args, **kwargs)
