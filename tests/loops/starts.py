"""What one start of a script is told, and what each rank reports of it."""

from dataclasses import dataclass, field
from pathlib import Path

from tests.loops.scripts import Script


@dataclass(frozen=True)
class Start:
    script: Script
    # Who makes the checkpoints: "ours", "stock", or None in the unbroken run.
    saver: str | None
    number: int
    folder: Path

    @property
    def ranks(self):
        return self.script.ranks[self.number]

    @property
    def stop(self):
        return self.script.stops[self.number] if self.saver and self.number < len(self.script.stops) else None

    def seed(self, rank):
        """Each of our restarts begins with other weights and random states. Stock is given the first start's again."""
        return 100 * self.script.seed + 10 * (self.number if self.saver == "ours" else 0) + rank


@dataclass(frozen=True)
class Batch:
    # The optimizer steps before it, as the script counts them.
    step: int
    # Which of this start's passes over the loader it came in.
    in_pass: int
    ids: list[int]


@dataclass
class Trace:
    # "finished", "killed", "refused", "failed" or "hung"
    end: str = "finished"
    message: str = ""
    batches: list[Batch] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    step: int = 0
    passes: int = 0

    def note(self, ids):
        self.batches.append(Batch(self.step, self.passes, ids))


class Killed(BaseException):
    """Ends a start after its checkpoint."""
