"""Draws a training script from a seed. The tables give each choice's weight, as we judge real use to have it."""

import math
import random
from dataclasses import dataclass, fields, replace

FRONT_ENDS = {"checkpointer": 42, "accelerate": 42, "trainer": 16}
RANKS = {1: 40, 2: 45, 3: 15}
RESTARTS = {1: 55, 2: 30, 3: 15}
CHANGES_RANKS = 0.15
SOURCES = {
    "checkpointer": {
        "distributed": 40,
        "shuffled": 12,
        "sequential": 6,
        "generator": 6,
        "weighted": 6,
        "batch sampler": 6,
        "stream": 12,
        "datasets": 12,
    },
    "accelerate": {
        "shuffled": 38,
        "sequential": 10,
        "generator": 9,
        "weighted": 8,
        "batch sampler": 9,
        "stream": 12,
        "datasets": 14,
    },
    "trainer": {"shuffled": 50, "sequential": 7, "weighted": 7, "stream": 14, "datasets": 22},
}
WORKERS = {0: 91, 1: 3, 2: 6}
ACCUMULATION = {1: 60, 2: 22, 3: 14, 8: 4}
EVALUATIONS = {"never": 50, "each epoch": 26, "every 3 steps": 20, "on the training loader": 4}
SAVES = {"after the step": 65, "before the step": 20, "after the epoch": 15}
MADE = {"once": 76, "each epoch": 12, "late": 12}
SHARDS = 6


@dataclass(frozen=True)
class Script:
    seed: int
    front_end: str
    # Of each start: the first, and one for each restart.
    ranks: tuple[int, ...]
    source: str
    rows: int
    batch_size: int
    epochs: int
    optimizer: str = "adamw"
    workers: int = 0
    accumulation: int = 1
    evaluation: str = "never"
    save: str = "after the step"
    made: str = "once"
    stateful: bool = False
    random_collator: bool = False
    drop_last: bool = False
    # A stream that has another order in each epoch. That of `datasets` goes through a shuffle buffer.
    reshuffled: bool = False
    # Under Accelerate and Trainer, every rank reads the stream, where by default rank 0 reads for all.
    no_dispatch: bool = False
    # If this is set the run ends at that step, and not after `epochs`.
    max_steps: int | None = None
    # Where each start but the last saves and is killed: at these steps, or after these epochs if it saves there.
    stops: tuple[int, ...] = ()

    @property
    def is_stream(self):
        return self.source in ("stream", "datasets")

    @property
    def keeps_ranks(self):
        return len(set(self.ranks)) == 1

    @property
    def splits_by_hand(self):
        """Whether each rank takes `rows[rank::n]`, or its part of the stream, since nothing else would split them."""
        if self.front_end == "trainer":
            return self.stateful
        return self.front_end == "checkpointer" and self.source != "distributed"

    def __str__(self):
        chosen = [field.name for field in fields(self) if getattr(self, field.name) != field.default]
        return ", ".join(f"{name}={getattr(self, name)}" for name in chosen if name != "seed")


def draw(seed):
    dice = random.Random(seed)

    def pick(weights):
        return dice.choices(list(weights), list(weights.values()))[0]

    def chance(share):
        return dice.random() < share

    front_end = pick(FRONT_ENDS)
    ranks = [pick(RANKS)] * (1 + pick(RESTARTS))
    if chance(CHANGES_RANKS):
        while len(set(ranks)) == 1:
            ranks[1:] = [pick(RANKS) for _ in ranks[1:]]
    script = Script(
        seed,
        front_end,
        tuple(ranks),
        pick(SOURCES[front_end]),
        rows=dice.randint(14, 40),
        batch_size=dice.randint(2, 4),
        epochs=dice.randint(2, 3),
        optimizer=pick({"adamw": 70, "sgd": 30}),
        workers=pick(WORKERS),
        accumulation=pick(ACCUMULATION),
        evaluation=pick(EVALUATIONS),
        save=pick(SAVES),
        made=pick(MADE),
        stateful=chance(0.15),
        random_collator=chance(0.2),
        drop_last=chance(0.2),
        reshuffled=chance(0.5),
        no_dispatch=chance(0.3),
        max_steps=0 if chance(0.2) else None,
    )
    return _with_stops(_with_shares_that_train(_sensible(script)), dice)


def _sensible(script):
    """Takes out what the front end does not offer, and what no checkpoint could continue."""
    if not script.is_stream:
        script = replace(script, reshuffled=False)
    if script.front_end == "trainer":
        script = replace(script, made="once", stateful=script.stateful and script.source == "datasets")
        if script.save == "before the step" or script.is_stream:
            script = replace(script, save="after the step")
        if script.evaluation == "on the training loader":
            script = replace(script, evaluation="each epoch")
    if not script.is_stream or script.splits_by_hand:
        script = replace(script, no_dispatch=False)
    if script.front_end == "checkpointer" and script.save == "after the epoch":
        script = replace(script, accumulation=1)  # its count runs across epochs, and gradients are not saved
    if not script.keeps_ranks or script.source == "batch sampler":
        script = replace(script, drop_last=False)  # on other ranks, other samples would be dropped
    if not script.keeps_ranks or script.save == "after the epoch":
        script = replace(script, max_steps=None)
    if script.front_end == "trainer" and script.is_stream:
        script = replace(script, max_steps=0)
    return script


def _with_shares_that_train(script):
    """Ranks with unequal numbers of batches hang in DDP, unless the loop goes by steps and has no use for epochs."""
    if script.is_stream and (script.workers or script.source == "datasets"):
        return replace(script, rows=6 * SHARDS, batch_size=min(script.batch_size, 3))
    if not script.splits_by_hand:
        return script
    uses_epochs = script.reshuffled or script.source == "batch sampler" or script.made == "each epoch"
    if script.max_steps is not None and not uses_epochs:
        return script
    while any(_batches(script, script.rows // n) != _batches(script, math.ceil(script.rows / n)) for n in script.ranks):
        script = replace(script, rows=script.rows + 1)
    return script


def _batches(script, rows):
    return rows // script.batch_size if script.drop_last else math.ceil(rows / script.batch_size)


def _with_stops(script, dice):
    restarts = len(script.ranks) - 1
    if script.save == "after the epoch":
        epochs = max(script.epochs, restarts + 1)
        return replace(script, epochs=epochs, stops=tuple(sorted(dice.sample(range(1, epochs), restarts))))
    batches = _batches(script, script.rows // max(script.ranks))
    epochs = max(script.epochs, math.ceil((restarts + 1) * script.accumulation / batches))
    steps = epochs * batches // script.accumulation
    stops = tuple(sorted(dice.sample(range(1, steps), restarts)))
    return replace(script, epochs=epochs, stops=stops, max_steps=None if script.max_steps is None else steps)
