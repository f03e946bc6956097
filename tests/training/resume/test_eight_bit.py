"""8-bit optimizers on other ranks. The oracles are the unbroken run, and bitsandbytes' own dequantization."""

import functools

import pytest
import torch

import dist_tiedsave as dts
from tests.support import engines
from tests.support.marks import sweep
from tests.support.models import llama
from tests.support.ranks import run
from tests.support.training import job
from tests.training.resume.test_other_optimizers import assert_portable
from tests.training.resume.test_resume import AFTER, BEFORE, resumed_run, saved_run

# Other blocks round each later step in another way, whether or not there was a resume.
BOUND = 1e-4


def wide(seed):
    """On two ranks torchao quantizes the MLP's moments. Other parameters are too small, and keep plain ones."""
    return llama(seed, hidden_size=64, intermediate_size=128)


def bitsandbytes(name):
    return lambda model: getattr(pytest.importorskip("bitsandbytes").optim, name)(model.parameters(), lr=0.003)


def torchao(model):
    torch.compiler.set_stance("force_eager")  # its step is compiled, which takes a minute
    return pytest.importorskip("torchao.optim").AdamW8bit(model.parameters(), lr=0.003)


@pytest.mark.parametrize(
    ("optimizer", "engine", "others"),
    [
        (bitsandbytes("AdamW8bit"), "zero3", [("zero2", 3), ("single", 1)]),
        sweep(torchao, "fsdp2", [("fsdp2", 3)]),
        sweep(torchao, "fsdp2", [("single", 1), ("zero3", 3)]),
        sweep(torchao, "ddp", [("fsdp2", 2)]),
        sweep(bitsandbytes("AdamW8bit"), "zero2", [("zero3", 3), ("single", 1)]),
        sweep(bitsandbytes("AdamW8bit"), "ddp", [("zero3", 3)]),
        sweep(bitsandbytes("AdamW8bit"), "fsdp1-flat", [("fsdp1-flat", 3)]),
        sweep(bitsandbytes("AdamW32bit"), "zero2", [("single", 1)]),
    ],
)
def test_it_is_bit_exact_as_it_was_sharded_and_close_on_other_ranks(tmp_path, optimizer, engine, others):
    options = {"optimizer": optimizer, "model": wide, "zero": {"sub_group_size": 10_000}}
    unbroken = saved_run(tmp_path, engine, 2, **options)
    assert_portable(tmp_path)
    assert resumed_run(tmp_path, engine, 2, **options) == unbroken
    for other, ranks in others:
        assert resumed_run(tmp_path, other, ranks, **options) == pytest.approx(unbroken, abs=BOUND)
    control = resumed_run(tmp_path, "single", 1, **options, register={"fresh": ["optimizer"]})
    assert control != pytest.approx(unbroken, abs=10 * BOUND)


def dequantized(state, number):
    from bitsandbytes.functional import dequantize_blockwise

    values = state[f"state{number}"]
    if values.dtype != torch.uint8:
        return values.flatten(), None
    scales, levels = state[f"absmax{number}"], state[f"qmap{number}"]
    steps = (scales * levels.diff().max()).repeat_interleave(256)[: values.numel()]
    return dequantize_blockwise(values.flatten(), absmax=scales, code=levels, blocksize=256), steps


def test_a_block_that_is_cut_anew_stays_within_one_step(tmp_path):
    options = {
        "optimizer": bitsandbytes("AdamW8bit"),
        "model": functools.partial(llama, hidden_size=60, intermediate_size=71),
    }

    def moments(engine, *, load=None, save=None):
        def work(rank):
            live = job(engine, **options)
            live.accelerator.load_state(tmp_path / load) if load else live.train(BEFORE)
            live.accelerator.save_state(tmp_path / save)
            basic = live.model.basic_optimizer if engine in engines.ZERO else live.optimizer.optimizer
            params = [param for group in basic.param_groups for param in group["params"]]
            return [[dequantized(basic.state[param], number) for param in params] for number in (1, 2)]

        by_rank = run(work, 1 if engine == "single" else 3)
        return [[pair for own in by_rank for pair in own[moment]] for moment in (0, 1)]

    saved, flat = moments("single", save="whole"), moments("zero2", load="whole", save="flat")
    back = moments("single", load="flat", save="back")
    for before, after in ((saved, flat), (flat, back)):
        for old, new in zip(before, after, strict=True):
            count = sum(len(values) for values, _ in saved[0])
            steps = torch.cat([torch.zeros_like(values) if own is None else own for values, own in new])[:count]
            errors = (torch.cat([v for v, _ in new])[:count] - torch.cat([v for v, _ in old])[:count]).abs()
            assert errors.any() and (errors <= steps).all()


def test_torchs_adam_and_bitsandbytes_adam_do_not_take_each_others_state(tmp_path):
    def work(rank):
        model = llama()
        optimizers = [torch.optim.AdamW(model.parameters()), bitsandbytes("AdamW")(model)]
        for number, optimizer in enumerate(optimizers):
            model(torch.ones(1, 2, dtype=torch.long)).logits.sum().backward()
            optimizer.step()
            dts.Checkpointer(tmp_path / str(number), {"model": model, "optimizer": optimizer}).save(len(AFTER))
        for number, optimizer in enumerate(reversed(optimizers)):
            with pytest.raises(dts.MismatchError, match=r"bitsandbytes\.AdamW"):
                dts.Checkpointer(tmp_path / str(number), {"model": model, "optimizer": optimizer}).resume()

    run(work, 1)
