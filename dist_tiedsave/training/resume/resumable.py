"""A checkpoint that has been found and verified."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dist_tiedsave.core.log import logger
from dist_tiedsave.core.names import numbered
from dist_tiedsave.format.optimizer_record import GROUPS, OptimizerRecord
from dist_tiedsave.format.run_state import RunState, StateKind
from dist_tiedsave.pipeline.open.reader import CheckpointReader
from dist_tiedsave.storage.records import read_optimizer_record
from dist_tiedsave.training.history import Origin
from dist_tiedsave.training.resume.decisions import Loaders, who_loads, why_weights_only
from dist_tiedsave.training.state.optimizers import saved_counters
from dist_tiedsave.transfer.job_store import world

_STOCK_WEIGHTS = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)|.*_states\.pt")


@dataclass(frozen=True)
class Translated:
    """What a stock checkpoint would have in its small files, if it were ours."""

    state: RunState
    optimizers: list[OptimizerRecord]
    schedulers: list[dict[str, Any]]


@dataclass(frozen=True)
class Resumable:
    path: Path
    opened: CheckpointReader
    # None for a folder that stock code wrote, unless it has been `translated`.
    state: RunState | None
    optimizer_deleted: bool = False
    # Newer checkpoints that are damaged or unfinished.
    skipped: tuple[Path, ...] = ()
    translated: Translated | None = None
    origin: Origin = field(default_factory=Origin)
    scheduler_deleted: bool = False

    @property
    def weights_only(self) -> bool:
        return why_weights_only(self.state, optimizer_deleted=self.optimizer_deleted) is not None

    @property
    def lacks_schedulers(self) -> bool:
        """Without the optimizer state, only those of a portable checkpoint can be loaded."""
        if self.state is None or not self.weights_only:
            return self.scheduler_deleted
        return self.scheduler_deleted or not self.state.schedulers or self.state.kind is not StateKind.PORTABLE

    @property
    def loaders(self) -> Loaders:
        return who_loads(self.state, weights_only=self.weights_only)

    @property
    def has_portable_optimizer(self) -> bool:
        if self.state is None or self.weights_only:
            return False
        return self.state.optimizers > 0 and self.state.kind is StateKind.PORTABLE

    def is_read_by_pieces(self, name: str) -> bool:
        """Whether this is one of the files that no rank needs a copy of."""
        if self.state and not self.state.has_our_weights:
            return False
        if self.translated and _STOCK_WEIGHTS.fullmatch(name):
            return True  # a second copy, beside the engine's
        return any(name in listing.files for listing in self.opened.listings.values())

    def optimizer_record(self, index: int, files: Path) -> OptimizerRecord:
        if self.translated:
            return self.translated.optimizers[index]
        return read_optimizer_record(files / numbered("optimizer", index) / GROUPS)

    def has_uncounted_steps(self, files: Path) -> bool:
        """Whether its optimizer has state, such as SGD's momentum, and nothing tells after how many steps."""
        state = self.state
        if state is None or state.global_step is not None or state.schedulers or not self.has_portable_optimizer:
            return False
        record = self.optimizer_record(0, files)
        is_counted = saved_counters(record)["global_steps"] or any("step" in p.scalars for p in record.params.values())
        return not is_counted and any(param.tensors for param in record.params.values())

    def steps_and_samples(self, files: Path) -> tuple[int, int]:
        """The optimizer steps and the samples that were done, or 0 where the checkpoint does not tell."""
        state, steps, samples = self.state, 0, 0
        assert state
        if self.has_portable_optimizer:
            counters = saved_counters(self.optimizer_record(0, files))
            steps, samples = counters["global_steps"], counters.get("global_samples", 0)
        if state.global_step is not None:
            return state.global_step, samples
        # Release 0.1.0 counted no steps under Accelerate, and nor does an optimizer such as SGD.
        if not steps and state.schedulers:
            steps = state.schedulers[0].position // state.schedulers[0].pace
        elif not steps and world()[0] == 0:
            logger.warning("%s does not tell how many steps were done, so they are counted from 0.", self.path)
        return steps, samples
