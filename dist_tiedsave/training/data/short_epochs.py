"""Epochs that the script ends without reading its loader to the end, as with a limit on an epoch's steps.

A pass that is broken off may also be the end of the whole run, whose rest a longer run wants. So it takes evidence:

| the script                                                           | so the epoch is over              |
|----------------------------------------------------------------------|-----------------------------------|
| broke off an earlier pass there, and began the next at the same line | as soon as it leaves this one     |
| had left the pass before a save became due                           | at that save                      |
| leaves a resumed pass with no step, and begins one at the same line  | and that one is the next epoch    |
| has given set_epoch() the next epoch since the resume                | and the first pass is that epoch  |
"""

from __future__ import annotations

from typing import Any

from dist_tiedsave.core.log import logger
from dist_tiedsave.training.data import loader_state
from dist_tiedsave.training.data.call_site import Stack
from dist_tiedsave.training.data.one_pass import Pass
from dist_tiedsave.training.data.order import Order
from dist_tiedsave.training.data.place import Place
from dist_tiedsave.transfer.job_store import world


def start_after(start: Place, last: Pass | None, site: Stack, loader: Any, order: Order) -> Place:
    """Where a pass begins that the script asks for at `site`. `start` is where the passes that count have led."""
    if last and last.site == site:
        if last.is_trained_on and not last.is_exhausted and not last.record().is_at_end:
            return start.with_state(cut_at=last.record().offset)
        if last.start is start and last.is_resumed:
            return start.next_epoch()
    if start.is_inside_epoch and _is_told_next_epoch(start, loader, order):
        if loader_state.batches_left(loader, order, start.record) != 0 and world()[0] == 0:
            logger.warning(
                "The script has set the data loader %r to its next epoch, so the rest of epoch %d is left out.",
                start.record.name, start.record.epoch,
            )  # fmt: skip
        return start.next_epoch()
    return start


def _is_told_next_epoch(start: Place, loader: Any, order: Order) -> bool:
    """Some scripts give set_epoch() their step, which after the first one looks the same."""
    record, saved = start.record, dict(start.state)
    if record.samples <= record.batch_size * start.state.get("batches_per_step", 1):
        return False
    now = dict(loader_state.present_state(loader, order))
    return any(
        (saved.get(key), now.get(key)) == (record.epoch, record.epoch + 1) for key in ("sampler_epoch", "passes")
    )
