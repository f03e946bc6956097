"""register(engine), against what the stock engine does with the same calls."""

import argparse
import threading

import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from dist_tiedsave.pipeline.save import phases
from tests.support.marks import sweep
from tests.support.models import assert_same, llama, stock_model, weights
from tests.support.ranks import run
from tests.support.scripts import script

BEFORE, AFTER = range(3), range(3, 6)
CLIENT = {"epoch": 2, "args": argparse.Namespace(lr=0.1)}


def started(engine, register, **options):
    """With `register=None` it is stock; otherwise that has the options of dts.register."""
    live = script(engine, **options)
    if register is not None:
        dts.register(live.model, **register)
    return live


def save_and_go_on(path, engine, register):
    def work(rank):
        live = started(engine, register)
        live.train(BEFORE)
        returned = live.model.save_checkpoint(str(path), client_state=dict(CLIENT))
        return returned, live.weights(), live.train(AFTER)

    return run(work)[0]


def resume(path, engine, register, **flags):
    def work(rank):
        live = started(engine, register, seed=1)
        where, client = live.model.load_checkpoint(str(path), **flags)
        counts = live.model.global_steps, live.model.global_samples, live.scheduler.last_epoch
        return where, {key: client[key] for key in CLIENT}, counts, live.train(AFTER)

    return run(work)[0]


@pytest.mark.parametrize("engine, options", [sweep("zero0", {}), ("zero3", {}), ("zero2", {"native": True})])
def test_tags_latest_client_state_and_return_values_are_those_of_stock(tmp_path, engine, options):
    stock_returned, _, unbroken = save_and_go_on(tmp_path / "stock", engine, None)
    returned, saved, losses = save_and_go_on(tmp_path / "ours", engine, options)
    assert (returned, losses) == (stock_returned, unbroken)
    assert (tmp_path / "ours/latest").read_text() == (tmp_path / "stock/latest").read_text() == "global_step3"
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / "ours/global_step3")), saved)

    # The second is a stock checkpoint, and the third is read with no help from this package.
    readers = [("ours", options), ("stock", options)] + ([("ours", None)] if options else [])
    for folder, register in readers:
        where, *rest = resume(tmp_path / folder, engine, register)
        assert where.startswith(str(tmp_path / folder / "global_step3"))
        assert rest == [CLIENT, (3, 6, 3), unbroken]


@pytest.mark.parametrize("flag", [{"load_module_only": True}, {"load_lr_scheduler_states": False}])
def test_a_flag_leaves_out_what_it_does_in_stock(tmp_path, flag):
    found = {}
    for name, register in {"stock": None, "ours": {}}.items():
        save_and_go_on(tmp_path / name, "zero0", register)
        found[name] = resume(tmp_path / name, "zero0", register, **flag)[1:]
    assert found["ours"] == found["stock"]


def test_without_the_optimizer_states_the_masters_and_the_counts_are_still_loaded(tmp_path):
    def masters(engine):
        return {name: safe_get_full_fp32_param(param) for name, param in engine.module.named_parameters()}

    def first(rank):
        live = started("zero2", {}, precision="bf16")
        live.train(BEFORE)
        live.model.save_checkpoint(tmp_path)
        return masters(live.model)

    def second(rank):
        engine = started("zero2", {}, precision="bf16", seed=1).model
        engine.load_checkpoint(tmp_path, load_optimizer_states=False)
        assert (engine.global_steps, engine.global_samples) == (3, 6)
        assert not any(state["exp_avg"].any() for state in engine.basic_optimizer.state.values())
        return masters(engine)

    expected = run(first)[0]
    assert_same(run(second)[0], expected)


@pytest.mark.parametrize("options", [{}, {"native": True}])
def test_dropout_goes_on_as_in_the_unbroken_run(tmp_path, options):
    def work(rank):
        live = started("zero2", options, model=lambda seed: llama(seed, attention_dropout=0.3))
        live.train(BEFORE)
        live.model.save_checkpoint(tmp_path)
        unbroken = live.train(AFTER)
        live.model.load_checkpoint(tmp_path)
        assert live.train(AFTER) == unbroken
        random_state = torch.get_rng_state()
        live.model.load_checkpoint(tmp_path, load_module_only=True)
        assert torch.equal(torch.get_rng_state(), random_state)

    run(work)


def test_tags_and_a_folder_with_no_checkpoint(tmp_path):
    def work(rank):
        engine = started("zero2", {}).model
        assert engine.load_checkpoint(str(tmp_path / "none")) == (None, None)
        engine.save_checkpoint(tmp_path, tag="first", client_state={"rank": rank})
        engine.save_checkpoint(tmp_path, tag=7, client_state={"rank": -1}, save_latest=False)
        by_latest, by_tag = engine.load_checkpoint(tmp_path)[1], engine.load_checkpoint(tmp_path, tag=7)[1]
        return by_latest["rank"], by_tag["rank"]

    assert run(work) == [(0, -1), (1, -1)]


def test_latest_as_an_editor_saves_it_is_followed(tmp_path):
    *_, unbroken = save_and_go_on(tmp_path, "zero1", {})
    (tmp_path / "latest").write_bytes(b"\xef\xbb\xbfglobal_step3\r\n")
    assert resume(tmp_path, "zero1", {})[-1] == unbroken


def hold_the_commit():
    """A save sets the first event when all but its commit is done, and then waits for the second."""
    is_held, go_on, commit = threading.Event(), threading.Event(), phases.commit

    def held(*args):
        is_held.set()
        go_on.wait()
        return commit(*args)

    phases.commit = held
    return is_held, go_on


def test_latest_names_a_background_save_only_once_it_is_whole(tmp_path):
    def work(rank):
        live = script("zero3")
        with dts.register(live.model, background=True) as handle:
            live.train(BEFORE)
            live.model.save_checkpoint(tmp_path, tag="earlier")
            handle.wait()
            is_held, go_on = hold_the_commit()
            try:
                live.model.save_checkpoint(tmp_path, client_state=CLIENT)
                losses = live.train(AFTER)
                assert is_held.wait(60)
                assert not (tmp_path / "global_step3/tiedsave.json").exists()
                assert (tmp_path / "latest").read_text() == "earlier"
                dist.barrier()
            finally:
                go_on.set()
        assert (tmp_path / "latest").read_text() == "global_step3"
        assert "save_checkpoint" not in vars(live.model)
        return losses

    assert run(work)[0] == resume(tmp_path, "zero3", {})[-1]


@pytest.mark.parametrize("gathers", [False, True])
def test_save_16bit_model_and_save_pretrained_give_the_whole_model(tmp_path, gathers):
    def work(rank):
        live = started("zero3", {}, precision="bf16", zero={"stage3_gather_16bit_weights_on_model_save": gathers})
        assert live.model.save_16bit_model(str(tmp_path / "16bit")) is True
        whole = live.weights()
        if rank == 0:
            live.model.module.save_pretrained(tmp_path / "pretrained", state_dict=whole)

    run(work)
    for name in ("16bit", "pretrained"):
        assert (tmp_path / name / "tiedsave.json").exists()
        assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / name)), weights(llama()), torch.bfloat16)
    if gathers:  # then stock writes this file, and scripts go on to read it
        assert_same(torch.load(tmp_path / "16bit/pytorch_model.bin"), weights(llama()), torch.bfloat16)
