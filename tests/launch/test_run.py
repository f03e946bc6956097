"""`dist-tiedsave run` around scripts that train, through real launchers."""

import json
import sys

import pytest
from transformers import LlamaForCausalLM

from tests.support import parallel
from tests.support.launchers import ROOT, launch, started
from tests.support.models import assert_same, stock_model, stock_read, weights
from tests.support.ranks import free_port

pytestmark = pytest.mark.launch

JOB = ROOT / "tests/launch/unchanged_job.py"
SHOWN = {"TRANSFORMERS_VERBOSITY": "warning", "PYTHONPATH": ROOT}


def torchrun(ranks):
    return ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks]


def run(*command):
    return launch("dist-tiedsave", "run", *command, **SHOWN)


def refused(*command):
    with started("dist-tiedsave", "run", *command, **SHOWN) as process:
        output = process.communicate(timeout=300)[0]
    assert process.returncode == 1
    return output


def front_end_of(checkpoint):
    assert stock_model(LlamaForCausalLM, checkpoint)
    return json.loads((checkpoint / "tiedsave.json").read_text())["state"]["front_end"]


@pytest.mark.parametrize("kind", ["trainer", "split"])
def test_a_trainer_resumes_under_torchrun_to_stocks_weights(tmp_path, kind):
    """Stock's constructor refuses to checkpoint the optimizer of a model that `DistributedConfig` has split."""
    parallel.llama(0, vocab_size=40, attention_dropout=0.3).save_pretrained(tmp_path / "model")
    job = [*torchrun(2), JOB, kind]
    launch(*job, tmp_path / "stock", 6, **SHOWN)
    first, second = (run("--resume", "--background", "--", *job, tmp_path / "ours", steps) for steps in (3, 6))
    assert (first.count("dist-tiedsave: Saved"), first.count("Resumed"), second.count("Resumed")) == (1, 0, 1)
    assert "nothing was registered" not in first + second
    assert_same(*(weights(stock_model(LlamaForCausalLM, tmp_path / name / "final")) for name in ("ours", "stock")))


def test_an_accelerator_is_reached_through_accelerate_launch(tmp_path):
    launcher = ["accelerate", "launch", "--config_file", ROOT / "launch_configs/ddp.yaml", "--num_processes", 2]
    run("--", *launcher, "--main_process_port", free_port(), JOB, "accelerator", tmp_path, 1)
    assert front_end_of(tmp_path / "state") == "accelerate"


def test_an_engine_is_reached_through_deepspeeds_launcher(tmp_path):
    launcher = ["deepspeed", "--num_accelerators", 2, "--master_port", free_port(), "--no_local_rank"]
    run("--ties", "copy", "--", *launcher, JOB, "engine", tmp_path, 1)
    assert front_end_of(tmp_path / "state") == "deepspeed" and "lm_head.weight" in stock_read(tmp_path / "state")


@pytest.mark.parametrize(
    ("flags", "kind", "cause"),
    [
        (["--every", "1h"], "accelerator", "--every can act only in a Trainer's train()"),
        (["--keep-every", "5"], "engine", "--keep-every cannot act on a DeepSpeed engine"),
        (["--resume"], "trainer_twice", "train() is called a second time"),
        (["--resume"], "only_model", "save_only_model leaves no optimizer state"),
    ],
)
def test_an_option_that_cannot_act_stops_the_run(tmp_path, flags, kind, cause):
    assert cause in refused(*flags, "--", *torchrun(1), JOB, kind, tmp_path, 3)
    assert not (tmp_path / "state").exists()


def test_a_plain_loop_is_stopped_at_its_first_step():
    step = "torch.optim.SGD(torch.nn.Linear(1, 1).parameters()).step()"
    code = f"import torch, transformers.trainer; {step}; print('went on')"
    output = refused("--signals", "TERM", "--", sys.executable, "-c", code)
    assert "--signals can act only in a Trainer's train()" in output and "went on\n" not in output


def test_a_copy_of_a_trainer_is_registered_too(tmp_path):
    run("--resume", "--", sys.executable, JOB, "copied", tmp_path, 6)
    assert front_end_of(tmp_path / "checkpoint-6") == "trainer"


def test_the_scripts_own_register_wins(tmp_path):
    output = run("--folder", tmp_path / "flag", "--", *torchrun(1), JOB, "own_register", tmp_path, 3)
    assert "its own options hold, and not --folder" in output
    assert front_end_of(tmp_path / "own/checkpoint-3") == "trainer" and not (tmp_path / "flag").exists()
