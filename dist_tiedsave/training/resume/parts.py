"""Which parts of a checkpoint one call loads."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from dist_tiedsave.training.run import Run


@dataclass(frozen=True)
class Parts:
    """What the caller wants loaded. The defaults take everything."""

    optimizers: bool = True
    schedulers: bool = True
    # Whether the optimizers get their master weights, even if the rest of their state is left out.
    masters: bool = True
    # Whether the checkpoint and a model must have the same tensors.
    strict: bool = True
    # Whether the checkpoint may all the same have more, such as a buffer that only a forward pass registers.
    may_drop: bool = False
    # The numbers of the models that other code has loaded.
    skipped_models: Collection[int] = ()
    # Whether the script goes on from the count of steps that it is given.
    step: bool = True
    # False stands in for `strict=False` where the front end has no such option: other ranks' state will do.
    exact: bool = True

    def leaves_out_optimizers(self, run: Run) -> bool:
        if not self.optimizers or "optimizer" in run.fresh:
            return True
        if run.optimizers is None:  # they are not made yet
            return not run.front_end.needs_optimizer
        return len(run.fresh_optimizers) == len(run.real_optimizers())

    def leaves_out_schedulers(self, run: Run) -> bool:
        if not self.schedulers or "scheduler" in run.fresh:
            return True
        return run.schedules is not None and len(run.fresh_schedulers) == len(run.schedules)
