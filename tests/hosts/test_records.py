import pickle

import pytest

from dist_tiedsave import hosts
from dist_tiedsave.hosts import Role
from dist_tiedsave.hosts.accelerate import ACCELERATE
from dist_tiedsave.hosts.checkpointer import CHECKPOINTER
from dist_tiedsave.hosts.trainer import TRAINER


@pytest.mark.parametrize(
    ("name", "is_optimizers", "is_for_training"),
    [
        ("optimizer/state.safetensors", True, True),
        ("optimizer_1/rank3.pt", True, True),
        ("optimizer.pt", True, True),
        ("optimizer_0/__0_0.distcp", True, True),
        ("global_step5/zero_pp_rank_0_mp_rank_00_optim_states.pt", True, True),
        ("global_step5/mp_rank_00_model_states.pt", False, True),
        ("pytorch_model_fsdp.bin", False, True),
        ("latest", False, True),
        ("scheduler_1.bin", False, True),
        ("rng_state_12.pth", False, True),
        ("rng/rank0.pt", False, True),
        ("loaders/rank0.pt", False, True),
        ("model.safetensors", False, False),
        ("model_1.safetensors", False, False),
        ("trainer_state.json", False, False),
        ("custom_checkpoint_0.pkl", False, False),
        # What a user's hook may write.
        ("latest/notes.txt", False, False),
        ("ema/optimizer.pt", False, False),
        ("optimizer_notes.txt", False, False),
    ],
)
def test_the_role_of_a_file(name, is_optimizers, is_for_training):
    assert (hosts.is_optimizer_file(name), hosts.is_training_file(name)) == (is_optimizers, is_for_training)


def test_a_front_end_knows_only_its_own_stock_files():
    assert TRAINER.role_of("scheduler.pt") is Role.SCHEDULER
    assert ACCELERATE.role_of("scheduler.pt") is None
    assert [ACCELERATE.stock_writes(name) for name in ("pytorch_model", "global_step3")] == [True, False]
    assert not CHECKPOINTER.stock_writes("optimizer")


@pytest.mark.parametrize(
    ("name", "is_late"),
    [
        ("random_states_1.pkl", True),
        ("tiedsave.rank10.json", True),
        ("random_states_0.pkl", False),
        ("random_states_01.pkl", False),
        ("rng_state_1.pth", False),
    ],
)
def test_which_files_may_come_after_the_commit(name, is_late):
    assert hosts.is_late_file(name) == is_late


@pytest.mark.parametrize("front_end", hosts.FRONT_ENDS, ids=lambda front_end: front_end.name)
def test_a_record_that_is_sent_to_another_rank_arrives_as_that_ranks_own(front_end):
    assert pickle.loads(pickle.dumps(front_end)) is front_end
