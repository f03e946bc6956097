"""The examples that use neither Accelerate nor Trainer, through torchrun.

Each runs to its end once. All that it wrote after step 2 is then deleted, as if it had stopped there.
"""

import shutil

import pytest
import torch
from transformers import LlamaForCausalLM

from tests.launch.test_launchers import losses, saved_by
from tests.support.launchers import ROOT, launch
from tests.support.models import assert_same, stock_model, stock_read, weights
from tests.support.ranks import free_port

pytestmark = pytest.mark.launch


def torchrun(ranks, script, output, *more):
    options = ["--nproc-per-node", ranks, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    arguments = ["--output", output, "--steps", 5, "--save-every", 2, *more]
    return losses(launch("torchrun", *options, ROOT / "examples" / script, *arguments))


@pytest.mark.sweep
def test_the_fsdp2_script_resumes_with_its_moving_average_on_another_number_of_ranks(tmp_path):
    unbroken = torchrun(2, "train_with_fsdp2.py", tmp_path)
    average = weights(stock_model(LlamaForCausalLM, tmp_path / "final"))
    assert list(unbroken) == [1, 2, 3, 4, 5]
    for later in ("checkpoint-4", "final"):
        shutil.rmtree(tmp_path / later)

    resumed = torchrun(1, "train_with_fsdp2.py", tmp_path)
    assert resumed == pytest.approx({step: unbroken[step] for step in (3, 4, 5)}, abs=1e-5)
    assert [saved_by(tmp_path / f"checkpoint-{step}")[1] for step in (2, 4)] == [2, 1]
    # An average that started anew would lack the first two steps, and be about 3e-5 away.
    torch.testing.assert_close(weights(stock_model(LlamaForCausalLM, tmp_path / "final")), average, rtol=0, atol=1e-5)


@pytest.mark.sweep
def test_the_deepspeed_script_resumes_bit_for_bit(tmp_path):
    unbroken = torchrun(2, "train_with_deepspeed.py", tmp_path)
    final = stock_read(tmp_path / "final")
    assert list(unbroken) == [1, 2, 3, 4, 5]
    assert (tmp_path / "latest").read_text() == "global_step4"
    assert saved_by(tmp_path / "global_step2") == ("DeepSpeed ZeRO-3", 2)
    for later in ("global_step4", "final"):
        shutil.rmtree(tmp_path / later)
    (tmp_path / "latest").write_text("global_step2")

    assert torchrun(2, "train_with_deepspeed.py", tmp_path) == {step: unbroken[step] for step in (3, 4, 5)}
    assert_same(stock_read(tmp_path / "final"), final)
    assert stock_model(LlamaForCausalLM, tmp_path / "global_step4")


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["autotp", "autoep", "pipeline"])
def test_the_model_parallel_script_resumes_bit_for_bit_under_each_config(tmp_path, kind):
    config = ROOT / f"launch_configs/{kind}.json"
    unbroken, final = torchrun(2, "train_model_parallel.py", tmp_path, config), stock_read(tmp_path / "final")
    shutil.rmtree(tmp_path / "final")
    assert torchrun(2, "train_model_parallel.py", tmp_path, config) == {5: unbroken[5]}
    assert_same(stock_read(tmp_path / "final"), final)
