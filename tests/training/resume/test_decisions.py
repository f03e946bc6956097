"""What a resume decides, as tables. Every front end and `verify` decide through these functions."""

from pathlib import Path

import pytest

from dist_tiedsave import Position, hosts
from dist_tiedsave.format.data_record import DataRecord
from dist_tiedsave.format.lineage import Lineage
from dist_tiedsave.format.run_state import EngineName, RunState
from dist_tiedsave.hosts.accelerate import ACCELERATE
from dist_tiedsave.hosts.checkpointer import CHECKPOINTER
from dist_tiedsave.hosts.trainer import TRAINER
from dist_tiedsave.storage.series import Checkpoint, in_order_of_choice, last_written_first
from dist_tiedsave.training.resume import decisions
from dist_tiedsave.training.resume.decisions import Count, Forgiven, Loader, Loaders, Outcome

OURS, STOCK, NOBODY = Loader.OURS, Loader.STOCK, Loader.NOBODY
PLAIN, ZERO_2, ZERO_3, FSDP2 = EngineName.PLAIN, EngineName.ZERO_2, EngineName.ZERO_3, EngineName.FSDP2


def saved(front_end="accelerate", engine=PLAIN, **fields):
    fields = {"ranks": 2, "native": None, "models": [""], "optimizers": 1, "schedulers": [], **fields}
    return RunState(engine=engine.value, front_end=front_end, **fields)


STOCK_FILES = {"native": "it was asked for"}
RANK_FILES = {**STOCK_FILES, "per_rank": True}
STOCK_WEIGHTS = {**STOCK_FILES, "stock_weights": "they are sparse", "models": [None]}


@pytest.mark.parametrize(
    ("state", "weights_only", "weights", "optimizers"),
    [
        (None, False, STOCK, STOCK),
        (saved(), False, OURS, OURS),
        (saved(engine=ZERO_3), False, OURS, OURS),
        (saved(engine=ZERO_3), True, OURS, NOBODY),
        (saved(**STOCK_FILES), False, OURS, STOCK),
        (saved(**RANK_FILES), False, OURS, OURS),
        (saved(engine=ZERO_2, **STOCK_FILES), False, STOCK, STOCK),
        (saved("trainer", FSDP2, **STOCK_FILES), False, STOCK, STOCK),
        (saved("trainer", FSDP2, **STOCK_FILES), True, OURS, NOBODY),
        (saved(engine=ZERO_2, models=[None], **STOCK_FILES), True, STOCK, NOBODY),
        (saved(**STOCK_WEIGHTS), False, STOCK, STOCK),
        (saved(per_rank=True, **STOCK_WEIGHTS), False, STOCK, OURS),
        (saved("checkpointer", ZERO_2, **RANK_FILES), False, OURS, OURS),
        (saved("checkpointer", per_rank=True, **STOCK_WEIGHTS), False, OURS, OURS),
    ],
)
def test_who_loads_the_weights_and_the_optimizers(state, weights_only, weights, optimizers):
    assert decisions.who_loads(state, weights_only=weights_only) == Loaders(weights, optimizers)


@pytest.mark.parametrize(
    ("state", "deleted", "cause"),
    [
        (None, False, None),
        (saved(), False, None),
        (saved("trainer", only_model=False), False, None),
        (saved(), True, "has had its optimizer state deleted"),
        (saved("trainer", only_model=True), False, "was saved with save_only_model"),
        (saved(thinned=True), True, "has had its optimizer state taken out by keep_state"),
    ],
)
def test_why_the_optimizer_starts_anew(state, deleted, cause):
    assert decisions.why_weights_only(state, optimizer_deleted=deleted) == cause


@pytest.mark.parametrize(
    ("state", "live", "weights_only", "misfit"),
    [
        (saved(engine=ZERO_3), (TRAINER, FSDP2, 5), False, None),
        (saved(engine=ZERO_2, **STOCK_FILES), (ACCELERATE, ZERO_2, 2), False, None),
        (saved(engine=FSDP2, **STOCK_FILES), (ACCELERATE, FSDP2, 3), False, None),
        (saved(**STOCK_FILES), (ACCELERATE, PLAIN, 3), False, None),
        (saved(engine=ZERO_2, **STOCK_FILES), (TRAINER, FSDP2, 3), True, None),
        (saved(**RANK_FILES), (ACCELERATE, PLAIN, 3), False, "from plain on 2 ranks, and this is plain on 3"),
        (saved(engine=ZERO_2, **STOCK_FILES), (ACCELERATE, ZERO_2, 1), False, "this is DeepSpeed ZeRO-2 on 1"),
        (saved(engine=ZERO_2, **STOCK_FILES), (ACCELERATE, ZERO_3, 2), False, "this is DeepSpeed ZeRO-3 on 2"),
        (saved(engine=ZERO_2, **STOCK_WEIGHTS), (ACCELERATE, FSDP2, 2), True, "this is FSDP2 on 2"),
        (saved(**STOCK_FILES), (TRAINER, PLAIN, 2), False, "laid out for accelerate, and this is trainer"),
    ],
)
def test_where_an_engines_own_files_fit(state, live, weights_only, misfit):
    found = decisions.misfit_of_own_files(state, *live, weights_only=weights_only)
    assert found is None if misfit is None else found.endswith(misfit)


ARGUMENTS, SCHEDULER, RNG = "training_args.bin", "scheduler.pt", "rng_state_1.pth"


@pytest.mark.parametrize(
    ("absent", "front_end", "lost_optimizer", "by_name", "expected"),
    [
        ([], "trainer", False, True, Forgiven([])),
        ([SCHEDULER, "notes.pt"], "trainer", True, False, Forgiven([SCHEDULER, "notes.pt"], True)),
        ([ARGUMENTS], "trainer", False, False, Forgiven([ARGUMENTS])),
        ([SCHEDULER], "trainer", False, True, Forgiven([SCHEDULER], False, (SCHEDULER,))),
        ([RNG, ARGUMENTS], "trainer", False, True, Forgiven([ARGUMENTS, RNG], False, (RNG,))),
        ([SCHEDULER, RNG], "trainer", False, False, Forgiven([])),
        (["scaler.pt"], "trainer", False, True, Forgiven([])),
        (["scheduler.bin", "random_states_0.pkl"], "accelerate", False, True, Forgiven([])),
        (["scheduler.bin", "rng/rank0.pt"], "checkpointer", False, True, Forgiven([])),
    ],
)
def test_which_absent_files_are_no_damage(absent, front_end, lost_optimizer, by_name, expected):
    assert decisions.forgive(absent, saved(front_end), has_lost_optimizer=lost_optimizer, by_name=by_name) == expected


@pytest.mark.parametrize(
    ("in_checkpoint", "live", "fresh", "may_lack_state", "expected"),
    [
        (2, 2, (), False, Count.EQUAL),
        (2, 1, (), False, Count.TOLERATED),
        (1, 2, (), False, Count.REFUSED),
        (1, 2, (1,), False, Count.TOLERATED),
        (1, 2, (0,), False, Count.REFUSED),
        (1, 3, (1,), False, Count.REFUSED),
        (0, 1, (), True, Count.TOLERATED),
    ],
)
def test_a_run_with_more_or_fewer_optimizers(in_checkpoint, live, fresh, may_lack_state, expected):
    assert decisions.compare_counts(in_checkpoint, live, fresh, may_lack_state=may_lack_state) is expected


def test_stock_loads_no_optimizer_without_its_scheduler():
    forgiven = decisions.forgive([SCHEDULER], saved("trainer", **STOCK_FILES), has_lost_optimizer=False, by_name=True)
    assert forgiven.optimizer_deleted and forgiven.scheduler_deleted


@pytest.mark.parametrize(
    ("is_left_out", "strict", "expected"),
    [
        (False, True, Outcome.REFUSED),
        (False, False, Outcome.NEAREST),
        (True, True, Outcome.AS_ASKED),
        (True, False, Outcome.AS_ASKED),
    ],
)
def test_a_part_that_cannot_get_its_state(is_left_out, strict, expected):
    assert decisions.outcome_of_loss(is_left_out=is_left_out, strict=strict) is expected


@pytest.mark.parametrize(
    ("state", "live", "was_sharded", "is_alike"),
    [
        (saved(sharding=[""]), (PLAIN, 2, [""]), False, True),
        (saved(sharding=[""]), (PLAIN, 3, [""]), False, False),
        (saved(sharding=[""]), (PLAIN, 2, ["a"]), False, False),
        (saved(sharding=["a"]), (FSDP2, 2, ["a"]), True, True),
        (saved(sharding=["a"]), (PLAIN, 2, ["b"]), True, False),
        (saved(engine=ZERO_2, sharding=[""]), (PLAIN, 2, [""]), True, False),
        (saved(engine=ZERO_3), (ZERO_3, 2, ["a"]), True, True),
        (saved(engine=ZERO_3), (FSDP2, 2, ["a"]), True, False),
    ],
)
def test_whether_each_rank_holds_the_share_that_it_held(state, live, was_sharded, is_alike):
    assert (decisions.was_sharded(state), decisions.is_sharded_alike(state, *live)) == (was_sharded, is_alike)


INSIDE = DataRecord("train", epoch=2, offset=8, samples=72, is_trained_on=True)
AT_END = DataRecord("train", epoch=2, offset=32, samples=96, is_trained_on=True, is_at_end=True)


@pytest.mark.parametrize(
    ("data", "front_end", "fresh", "epoch", "samples"),
    [
        ([], ACCELERATE, (), 0, 40),
        ([INSIDE], CHECKPOINTER, (), 2, 72),
        ([INSIDE], TRAINER, (), 2, 72),
        ([DataRecord("evaluation", epoch=9), INSIDE], CHECKPOINTER, (), 2, 72),
        ([AT_END], CHECKPOINTER, (), 2, 96),
        ([AT_END], TRAINER, (), 3, 96),
        ([INSIDE], TRAINER, ("data",), 0, 0),
        ([INSIDE], CHECKPOINTER, ("train",), 0, 0),
        ([INSIDE], CHECKPOINTER, ("optimizer",), 2, 72),
    ],
)
def test_the_position(data, front_end, fresh, epoch, samples):
    position = decisions.position_of(saved(data=data), front_end, fresh, Path("there"), step=5, samples=40)
    assert position == Position(5, epoch, samples, Path("there"))


@pytest.mark.parametrize(
    ("applied", "lacking", "spent"),
    [
        ([], [], set()),
        ([{"optimizer", "data"}], [], {"optimizer", "data"}),
        ([{"optimizer", "data"}, {"rng"}], [], {"optimizer", "data"}),
        ([{"optimizer", "data"}], ["optimizer"], {"data"}),
        ([{"optimizer"}, {"data"}], [], set()),
    ],
)
def test_which_part_of_fresh_is_not_applied_again(applied, lacking, spent):
    assert decisions.spent_fresh(frozenset({"optimizer", "data"}), applied, lacking) == spent


@pytest.mark.parametrize(
    ("is_its_own", "is_unsupported", "settles", "goes_to_stock"),
    [(False, True, True, False), (True, True, False, True), (True, False, True, True), (True, False, False, False)],
)
def test_a_stock_checkpoint_that_we_cannot_read(is_its_own, is_unsupported, settles, goes_to_stock):
    found = decisions.leaves_to_stock(is_its_own=is_its_own, is_unsupported=is_unsupported, settles_for_weights=settles)
    assert found == goes_to_stock


@pytest.mark.parametrize(
    ("state", "name"),
    [
        (saved("trainer"), "trainer"),
        (saved(None), "accelerate"),
        (saved(None, only_model=False), "trainer"),
        (saved("of a later release"), "of a later release"),
    ],
)
def test_which_front_end_saved(state, name):
    assert hosts.saved_through(state).name == name


def ours(name, written, *, has_only_weights=False, unrecorded=(), **fields):
    state = saved(lineage=Lineage("run", written, None, {}, list(unrecorded), []), **fields)
    return Checkpoint(Path(name), state, has_only_weights=has_only_weights)


@pytest.mark.parametrize(
    ("highest_first", "tried"),
    [
        ([ours("9", 2), ours("3", 1)], ["9", "3"]),
        ([ours("9", 1), ours("3", 2)], ["3", "9"]),
        ([ours("9", 2, non_finite=["weight"]), ours("3", 1)], ["3"]),
        ([ours("9", 2), ours("3", 1, thinned=True)], ["9"]),
        ([ours("9", 2, has_only_weights=True), ours("3", 1)], ["3", "9"]),
        ([ours("9", 2, has_only_weights=True, only_model=True), ours("3", 1)], ["9", "3"]),
        ([Checkpoint(Path("9")), ours("3", 1)], ["9", "3"]),
        ([Checkpoint(Path("9")), ours("3", 1, unrecorded=["9"])], ["3", "9"]),
    ],
)
def test_the_order_in_which_a_search_tries_checkpoints(highest_first, tried):
    assert [checkpoint.name for checkpoint in in_order_of_choice(last_written_first(highest_first))] == tried
