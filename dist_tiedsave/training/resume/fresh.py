"""Leaves parts of a run as the script built them, whichever code has loaded the checkpoint."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.core.log import logger
from dist_tiedsave.engines.optimizer import innermost
from dist_tiedsave.training.run import Run
from dist_tiedsave.training.state import schedulers
from dist_tiedsave.training.state.optimizers import is_scheduled
from dist_tiedsave.transfer.job_store import world


@dataclass(frozen=True)
class _Optimizer:
    basic: Any
    # Each group's options. The state is kept only of an optimizer that is fresh.
    options: list[dict[str, Any]]
    state: dict[Any, Any]


class AsBuilt:
    """Make it before a load, and call `put_back` after.

    | fresh     | the groups' options        | the scheduler                                        |
    |-----------|----------------------------|------------------------------------------------------|
    | nothing   | the saved ones             | as saved. If the script has another rate, it says so |
    | lr        | the script's               | the script's, taken to the saved position            |
    | optimizer | the script's, and no state | the same                                             |
    | scheduler | the saved, but the rates   | the script's, from its start                         |
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._optimizers = []
        for index, basic in enumerate(map(innermost, run.real_optimizers())):
            state = dict(basic.state) if index in run.fresh_optimizers else {}
            self._optimizers.append(_Optimizer(basic, [_options_of(group) for group in basic.param_groups], state))
        self._schedulers = [schedule.scheduler for schedule in run.schedules or ()]
        self._states = [dict(scheduler.state_dict()) for scheduler in self._schedulers] if run.fresh else []
        self._rates = [self._base_rates(built.basic) for built in self._optimizers]

    def put_back(self, path: Path) -> None:
        run = self._run
        if run.fresh and world()[0] == 0:
            logger.warning("Resuming from %s with fresh=%s, which stay as built.", path, sorted(run.fresh))
        for index, built in enumerate(self._optimizers):
            numbers = self._schedulers_of(built.basic)
            is_fresh = index in run.fresh_optimizers
            if is_fresh:
                built.basic.state.clear()
                built.basic.state.update(built.state)
            if is_fresh or "lr" in run.fresh:
                _put_options(built, only_rates=False)
                for number in set(numbers) - run.fresh_schedulers:
                    schedulers.rebuild(self._schedulers[number], self._states[number])
            elif run.fresh_schedulers.intersection(numbers):
                _put_options(built, only_rates=True)
            else:
                self._mention_other_rates(index)
        for number in run.fresh_schedulers:
            self._schedulers[number].load_state_dict(self._states[number])

    def _schedulers_of(self, basic: Any) -> list[int]:
        stepped = [getattr(scheduler, "optimizer", None) for scheduler in self._schedulers]
        return [number for number, other in enumerate(stepped) if other is not None and innermost(other) is basic]

    def _base_rates(self, basic: Any) -> list[float]:
        """The rates that the script names, and not those that a schedule has made of them."""
        groups = [group for group in basic.param_groups if group["params"]]
        numbers = self._schedulers_of(basic)
        if not numbers:
            return [float(group["lr"]) for group in groups if group.get("lr") is not None]
        if all("initial_lr" in group for group in groups):
            # OneCycleLR sets `max_lr`. Some optimizers have an option of that name, and any rate may be None.
            rates = (group.get("max_lr") or group["initial_lr"] for group in groups)
            return [float(rate) for rate in rates if rate is not None]
        return [float(rate) for rate in getattr(self._schedulers[numbers[0]], "max_lrs", ())]  # DeepSpeed's

    def _mention_other_rates(self, index: int) -> None:
        built, now = self._rates[index], self._base_rates(self._optimizers[index].basic)
        if built and now and built != now and world()[0] == 0:
            logger.warning(
                "The script sets the learning rate to %s, and the checkpoint has %s, which is kept. "
                'To go on with the script\'s, give fresh=["lr"].',
                _shown(built), _shown(now),
            )  # fmt: skip


def _options_of(group: dict[str, Any]) -> dict[str, Any]:
    """A load fills a tensor in place."""
    return {k: v.clone() if isinstance(v, torch.Tensor) else v for k, v in group.items() if k != "params"}


def _put_options(built: _Optimizer, *, only_rates: bool) -> None:
    for group, options in zip(built.basic.param_groups, built.options, strict=True):
        for key in {*group, *options} - {"params"}:
            if only_rates and key != "lr" and not is_scheduled(key):
                continue
            if key in options:
                schedulers.set_option(group, key, options[key])
            else:
                del group[key]


def _shown(rates: list[float]) -> str:
    return ", ".join(f"{rate:g}" for rate in dict.fromkeys(rates))
