"""A sample of the sweep of training loops, and controls that show that its oracle can fail."""

import pytest

from tests.loops import oracle, rank  # noqa: F401  (so that the fork server imports it for all jobs)
from tests.loops.check import check_all
from tests.loops.scripts import Script, draw
from tests.loops.starts import Batch, Trace
from tests.support.marks import sweep


@pytest.mark.parametrize("first", [0, sweep(20)])
def test_generated_scripts_resume_exactly_or_are_refused(first):
    results = list(check_all(map(draw, range(first, first + 20)), limit=90))
    faults = [str(result) for result in results if result.is_fault]
    assert not faults, "\n".join(faults)
    assert sum(result.outcome == "refused" for result in results) <= 3


def test_a_stateful_loader_that_is_made_after_the_resume_has_the_next_epochs_shuffle():
    """Few drawn scripts have all of this at once."""
    common = {"rows": 9, "batch_size": 2, "epochs": 3, "stateful": True, "save": "after the epoch", "stops": (1, 2)}
    scripts = [
        Script(0, front_end, (1, 1, 1), "shuffled", made=made, **common)
        for front_end in ("checkpointer", "accelerate")
        for made in ("late", "each epoch")
    ]
    assert [str(result) for result in check_all(scripts, limit=90) if result.outcome != "exact"] == []


def start(*ranks, weight=0.0):
    """Each rank's batches, in one pass."""
    return [Trace(batches=[Batch(0, 1, ids) for ids in batches], weights=[weight]) for batches in ranks]


def script_on(*ranks):
    return Script(0, "checkpointer", ranks, "sequential", rows=5, batch_size=1, epochs=1)


def test_on_the_same_ranks_the_oracle_finds_a_lost_batch_and_other_weights():
    script, unbroken = script_on(1, 1), start([[0], [1], [2]])
    assert oracle.wrong_samples(script, unbroken, [start([[0]]), start([[1], [2]])]) is None
    assert "batch 1 of rank 0" in oracle.wrong_samples(script, unbroken, [start([[0]]), start([[2]])])
    assert "batch 2 of rank 0" in oracle.wrong_samples(script, unbroken, [start([[0]]), start([[1]])])
    assert "off by 1.0e-06" in oracle.wrong_weights(script, unbroken, [start([], weight=1e-6)])


@pytest.mark.parametrize(
    ("ranks", "fault"),
    [
        (([[2], [4]], [[3], [0]]), None),
        (([[1], [3]], [[2], [4]]), "epoch 0 repeats [1] while other samples are still to come"),
        (([[3]], [[4]]), "epoch 0 has 4 samples, and lacks [2]"),
        (([[2], [4], [1]], [[3], [0], [2]]), "epoch 0 has 8 samples for 5 rows"),
    ],
)
def test_on_other_ranks_the_oracle_lets_only_padding_pass(ranks, fault):
    assert oracle.wrong_samples(script_on(1, 2), None, [start([[0], [1]]), start(*ranks)]) == fault
