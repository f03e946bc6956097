"""The examples, through the launchers that users run."""

import json
import re
import shutil

import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file
from transformers import LlamaForCausalLM

from tests.support.launchers import ROOT, finished, launch, started
from tests.support.models import assert_same, optimizer_state, stock_model, stock_read
from tests.support.nodes import command_on, skip_without_namespaces
from tests.support.ranks import free_port

CONFIGS = ROOT / "launch_configs"
TRAIN = [ROOT / "examples/train.py", "--save-every", 2]


def accelerate(config, ranks, *script):
    options = ["--config_file", CONFIGS / f"{config}.yaml", "--num_processes", ranks]
    return launch("accelerate", "launch", *options, "--main_process_port", free_port(), *script)


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+) on \w+: loss (\S+)", output)}


def saved_by(folder):
    state = json.loads((folder / "tiedsave.json").read_text())["state"]
    return state["engine"], state["ranks"]


def test_accelerate_parses_every_config():
    loaded = {path.stem: load_config_from_file(str(path)) for path in CONFIGS.glob("*.yaml")}
    kinds = {name: config.distributed_type.value for name, config in loaded.items()}
    zero = {"deepspeed_single_gpu": 2, **{f"zero{stage}": stage for stage in range(4)}}
    assert kinds == {"ddp": "MULTI_GPU", "fsdp1": "FSDP", "fsdp2": "FSDP", **dict.fromkeys(zero, "DEEPSPEED")}
    assert {name: loaded[name].deepspeed_config["zero_stage"] for name in zero} == zero
    assert [loaded[f"fsdp{version}"].fsdp_config["fsdp_version"] for version in (1, 2)] == [1, 2]


def moments(checkpoint, kind):
    state = optimizer_state(checkpoint)
    return torch.cat([value.flatten() for name, value in sorted(state.items()) if name.startswith(f"{kind}/")])


@pytest.mark.launch
def test_a_ddp_run_goes_on_under_zero3_and_in_one_deepspeed_process_as_it_does_unbroken(tmp_path):
    """The checkpoints 1 and 2 are those of the steps 4 and 6. The tolerances allow for each engine's use of bf16."""

    def train(config, ranks, engine):
        output = tmp_path / config
        no_clipping = ["--gradient_clipping", 1e9]  # as under DDP
        found = losses(accelerate(config, ranks, *no_clipping, *TRAIN, "--output", output, "--steps", 6))
        last = output / "checkpoints/checkpoint_2"
        assert saved_by(last) == (engine, ranks)
        assert_same(stock_read(output / "final"), stock_read(last))
        assert stock_model(LlamaForCausalLM, output / "final")
        return found, last

    unbroken, unbroken_end = train("ddp", 2, "plain")
    assert list(unbroken) == [1, 2, 3, 4, 5, 6]
    midway = tmp_path / "ddp/checkpoints/checkpoint_1"
    for config in ("zero3", "deepspeed_single_gpu"):
        shutil.copytree(midway, tmp_path / config / "checkpoints/checkpoint_1")

    resumed, end = train("zero3", 2, "DeepSpeed ZeRO-3")
    assert resumed == pytest.approx({step: unbroken[step] for step in (5, 6)}, abs=0.005)
    for kind in ("exp_avg", "exp_avg_sq"):
        expected = moments(unbroken_end, kind)
        assert (moments(end, kind) - expected).norm() < 0.05 * expected.norm()

    # One process has half the global batch. Only its first batch is that of the unbroken run's rank 0.
    resumed, end = train("deepspeed_single_gpu", 1, "DeepSpeed ZeRO-2")
    assert list(resumed) == [5, 6] and resumed[5] == pytest.approx(unbroken[5], abs=0.005)
    # In two steps, Adam's second moment loses at most 0.2 %.
    assert (moments(end, "exp_avg_sq") >= 0.997 * moments(midway, "exp_avg_sq")).all()


@pytest.mark.launch
@pytest.mark.sweep
def test_a_run_goes_from_the_fsdp1_config_to_the_fsdp2_one(tmp_path):
    for index, config in enumerate(["fsdp1", "fsdp2"]):
        script = ["-m", "tests.support.fsdp_on_cpu", *TRAIN, "--output", tmp_path, "--steps", 2 * index + 2]
        assert list(losses(accelerate(config, 2, *script))) == [2 * index + 1, 2 * index + 2]
        assert saved_by(tmp_path / f"checkpoints/checkpoint_{index}") == (config.upper(), 2)


@pytest.mark.launch
def test_two_torchrun_nodes_with_separate_folders_lose_one_and_resume(tmp_path):
    skip_without_namespaces()

    def both_nodes():
        shared = {
            "NODES": 2,
            "GPUS_PER_NODE": 1,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": free_port(),
            "ENGINE": "zero3",
        }
        script = [CONFIGS / "multinode.sh", *TRAIN, "--steps", 4, "--output", tmp_path / "disk"]
        commands = [[*command_on(tmp_path, node), *script] for node in range(2)]
        with (
            started(*commands[0], NODE_RANK=0, **shared) as first,
            started(*commands[1], NODE_RANK=1, **shared) as second,
        ):
            output = finished(first)
            finished(second)
        return losses(output)

    unbroken, final = both_nodes(), stock_read(tmp_path / "node0/final")
    assert saved_by(tmp_path / "node0/checkpoints/checkpoint_0") == ("DeepSpeed ZeRO-3", 2)
    assert not list((tmp_path / "node1").iterdir())
    for lost in ("node1", "node0/checkpoints/checkpoint_1", "node0/final"):
        shutil.rmtree(tmp_path / lost)
    assert both_nodes() == {step: unbroken[step] for step in (3, 4)}
    assert_same(stock_read(tmp_path / "node0/final"), final)


@pytest.mark.launch
@pytest.mark.sweep
def test_the_trainer_example(tmp_path):
    script = [ROOT / "examples/train_with_trainer.py", "--output", tmp_path, "--steps", 10]
    accelerate("deepspeed_single_gpu", 1, *script)
    final = stock_read(tmp_path / "final")
    shutil.rmtree(tmp_path / "checkpoint-10")
    shutil.rmtree(tmp_path / "final")
    (tmp_path / "checkpoint-10/.tiedsave").mkdir(parents=True)  # stock would pick this, and fail
    accelerate("deepspeed_single_gpu", 1, *script)
    assert_same(stock_read(tmp_path / "final"), final)
