"""Resuming under transformers' and Accelerate's tensor and expert parallelism, with FSDP2."""

import pytest
import torch.distributed as dist
from accelerate import Accelerator, ParallelismConfig
from transformers import AutoModelForCausalLM

import dist_tiedsave as dts
from dist_tiedsave.compat.base import at_least
from tests.support import engines, parallel, scripts
from tests.support.marks import sweep
from tests.support.models import assert_same
from tests.support.ranks import run, warnings
from tests.support.training import batch

pytestmark = pytest.mark.skipif(not at_least("transformers", "5.27"), reason="DistributedConfig lacks some sizes")

# transformers' FSDP trains on a stale copy of a tied embedding whose rows do not divide by the ranks.
MODELS = {
    "dense": lambda seed: parallel.llama(seed, intermediate_size=28, num_key_value_heads=2, vocab_size=40),
    "experts": lambda seed: parallel.mixtral(seed, vocab_size=40),
}


def split(folder, sizes):
    from transformers.distributed import DistributedConfig

    return AutoModelForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(**sizes)).train()


def train(model, optimizer, steps):
    for step in steps:
        model(**batch(step)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def whole_state(model, optimizer):
    """The weights and the moments, as torch gathers them."""
    found = dict(model.named_parameters())
    for name, param in model.named_parameters():
        found |= {f"{key}/{name}": value for key, value in optimizer.state[param].items()}
    return {name: getattr(value, "full_tensor", value.detach)().detach().clone() for name, value in found.items()}


def through_one_process(tmp_path, kind):
    """Resumes the checkpoint `split`, and saves it again as `whole`."""

    def work(rank):
        model = MODELS[kind](2)
        state = {"model": model, "optimizer": scripts.adamw(model)}
        dts.Checkpointer(tmp_path / "whole", state).resume(tmp_path / "split/checkpoint-2")
        dts.Checkpointer(tmp_path / "whole", state).save(2)
        return whole_state(*state.values())

    return run(work, 1)[0]


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [("dense", {"tp_size": 2, "fsdp_size": 2}), sweep("experts", {"ep_size": 2, "fsdp_size": 4})],
    ids=["tensor", "experts"],
)
def test_a_run_goes_to_one_process_and_back(tmp_path, kind, sizes):
    def work(seed):
        dist.init_process_group("gloo")
        model = split(tmp_path / f"in{seed}", sizes)
        state = {"model": model, "optimizer": scripts.adamw(model)}
        with dts.Checkpointer(tmp_path / ("whole" if seed else "split"), state, background=True) as checkpointer:
            train(*state.values(), range(checkpointer.resume().step, 2))
            saved = whole_state(*state.values())
            if not seed:
                checkpointer.save(2)
            train(*state.values(), range(2, 4))
        assert not warnings
        return saved, whole_state(*state.values())

    for seed in range(2):
        MODELS[kind](seed).save_pretrained(tmp_path / f"in{seed}")
    saved, unbroken = run(lambda rank: work(0), 4)[0]
    assert_same(through_one_process(tmp_path, kind), saved)
    assert_same(run(lambda rank: work(1), 4)[0][1], unbroken)


def test_accelerates_tensor_parallelism(tmp_path):
    def work(seed):
        engines.start_process_group("fsdp2")
        model = split(tmp_path / f"in{seed}", {"tp_size": 2})
        accelerator = Accelerator(parallelism_config=ParallelismConfig(tp_size=2))
        dts.register(accelerator)
        model, optimizer = accelerator.prepare(model, scripts.adamw(model))
        if seed:
            accelerator.load_state(tmp_path / "whole/checkpoint-2")
        else:
            train(model, optimizer, range(2))
            accelerator.save_state(tmp_path / "split/checkpoint-2")
        saved = whole_state(model, optimizer)
        train(model, optimizer, range(2, 4))
        assert not warnings
        return saved, whole_state(model, optimizer)

    for seed in range(2):
        MODELS["dense"](seed).save_pretrained(tmp_path / f"in{seed}")
    saved, unbroken = run(lambda rank: work(0))[0]
    assert_same(through_one_process(tmp_path, "dense"), saved)
    assert_same(run(lambda rank: work(1))[0][1], unbroken)
