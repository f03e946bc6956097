"""What `verify` says of a run's folder. The oracle is the resume itself."""

import shutil

import pytest

import dist_tiedsave as dts
from tests.support.cli import cli, text
from tests.support.models import llama
from tests.support.ranks import run
from tests.support.trainers import make


@pytest.mark.parametrize(
    ("register", "only_model", "deleted", "cause"),
    [
        ({}, True, None, "was saved with save_only_model"),
        ({}, False, "optimizer", "has had its optimizer state deleted"),
        (None, True, None, "has no optimizer state"),
        (None, False, "scheduler.pt", "lacks scheduler.pt"),
    ],
)
def test_verify_does_not_name_a_checkpoint_that_the_resume_refuses(tmp_path, register, only_model, deleted, cause):
    checkpoint = tmp_path / "checkpoint-1"

    def work(rank):
        make("single", tmp_path, llama(), register=register, max_steps=1, save_only_model=only_model).train()
        if deleted == "optimizer":
            shutil.rmtree(checkpoint / deleted)
        elif deleted:
            (checkpoint / deleted).unlink()
        with pytest.raises(dts.MismatchError, match=f"checkpoint-1 {cause}"):
            make("single", tmp_path, llama()).train(True)

    run(work, 1)
    status = int(deleted == "optimizer")
    found = cli("verify", tmp_path, status=status)
    assert found["would_resume"] is None and found["would_refuse"].startswith(f"{checkpoint} {cause}")
    last = text("verify", tmp_path, status=status).splitlines()[-1]
    assert "would be refused" in last and 'fresh=["optimizer"]' in last
