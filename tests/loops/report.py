"""The sweep's page."""

from collections import Counter

from tests.loops.check import OUTCOMES
from tests.support.reports import table, versions

MOST_REFUSED = 0.05
KINDS = {
    "Checkpointer": lambda script: script.front_end == "checkpointer",
    "Accelerate": lambda script: script.front_end == "accelerate",
    "Trainer": lambda script: script.front_end == "trainer",
    "always 1 rank": lambda script: set(script.ranks) == {1},
    "always 2 ranks": lambda script: set(script.ranks) == {2},
    "always 3 ranks": lambda script: set(script.ranks) == {3},
    "a restart on other ranks": lambda script: not script.keeps_ranks,
    "two or three restarts": lambda script: len(script.stops) > 1,
    "sequential": lambda script: script.source == "sequential",
    "shuffled": lambda script: script.source == "shuffled",
    "shuffled by its own generator": lambda script: script.source == "generator",
    "weighted": lambda script: script.source == "weighted",
    "`DistributedSampler`": lambda script: script.source == "distributed",
    "a batch sampler": lambda script: script.source == "batch sampler",
    "a plain stream": lambda script: script.source == "stream",
    "a `datasets` stream": lambda script: script.source == "datasets",
    "split by hand, as `rows[rank::n]`": lambda script: script.splits_by_hand and max(script.ranks) > 1,
    "a stateful loader": lambda script: script.stateful,
    "workers": lambda script: script.workers > 0,
    "accumulation": lambda script: script.accumulation > 1,
    "evaluations": lambda script: script.evaluation != "never",
    "a random collator": lambda script: script.random_collator,
    "saves before the step": lambda script: script.save == "before the step",
    "saves after the epoch": lambda script: script.save == "after the epoch",
    "a new loader each epoch": lambda script: script.made == "each epoch",
    "a loader made after `resume()`": lambda script: script.made == "late",
    "**all**": lambda script: True,
}


def share_refused(results):
    return sum(result.outcome == "refused" for result in results) / len(results)


def summary(results):
    counts = Counter(result.outcome for result in results)
    outcomes = ", ".join(f"{counts[outcome]:,} {outcome}" for outcome in dict.fromkeys([*OUTCOMES, *counts]))
    stock = [result.stock for result in results if result.stock]
    return (
        f"Of {len(results):,} scripts: {outcomes}. The share that is refused is {share_refused(results):.1%}.\n"
        f"Of those, stock resumes {sum(result.outcome == 'exact' for result in stock)} exactly, "
        f"and {sum(result.has_right_samples and result.outcome != 'exact' for result in stock)} "
        "with the right samples but other weights."
    )


def page(results):
    kinds = []
    for name, is_of_kind in KINDS.items():
        counts = Counter(result.outcome for result in results if is_of_kind(result.script))
        kinds.append([name, counts.total(), *(counts[outcome] for outcome in OUTCOMES)])
    faults = [[one.script.seed, one.outcome, " ".join(one.reason.split())] for one in results if one.is_fault]
    refused = {}
    for result in results:
        if result.outcome == "refused":
            script = result.script
            kind = script.front_end, script.source, "the same" if script.keeps_ranks else "other"
            refused.setdefault(kind, []).append(str(script.seed))
    return f"""# Training loops

`make sweep-loops` writes this page. [Reports](README.md#training-loops) says what it checks.
It ran on the CPU with {versions(["torch", "accelerate", "transformers", "datasets", "torchdata"])}.

{summary(results)}

{table(["scripts with", "scripts", *OUTCOMES], kinds)}

## Wrong, hung, or refused where stock is exact

{table(["seed", "outcome", "reason"], faults)}

## Refused

`python -m tests.loops --seed N` shows a script and its error.

{table(["front end", "data", "ranks", "seeds"], [[*kind, ", ".join(seeds)] for kind, seeds in sorted(refused.items())])}
"""
