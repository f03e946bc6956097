"""The first checkpoints of format version 2 still load, and give the values that were recorded with them."""

import json

import pytest
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from tests.storage.format_2 import write_quantized
from tests.storage.format_2.write import HERE, RANKS, SAVED_AT, STEPS, tiny_job
from tests.support.cli import cli
from tests.support.models import digest, stock_model, weights
from tests.support.ranks import run

RECORDED = json.loads((HERE / "recorded.json").read_text())


@pytest.mark.parametrize("saved", RANKS)
@pytest.mark.parametrize(("engine", "ranks"), [("single", 1), ("zero3", 2)])
def test_stripes_resume_on_another_engine(saved, engine, ranks):
    def work(rank):
        live = tiny_job(engine, 1)
        live.accelerator.load_state(HERE / saved)
        assert digest(live.weights()) == RECORDED[saved]["weights"]
        return live.train(range(SAVED_AT, STEPS))

    assert run(work, ranks)[0] == pytest.approx(RECORDED[saved]["losses"], abs=1e-5)


@pytest.mark.parametrize("saved", RANKS)
def test_they_verify_and_open_in_transformers(saved):
    assert json.loads((HERE / saved / "tiedsave.json").read_text())["format_version"] == 2
    cli("verify", HERE / saved)
    assert digest(weights(stock_model(LlamaForCausalLM, HERE / saved))) == RECORDED[saved]["weights"]


def test_quantized_state_resumes_bit_for_bit(tmp_path):
    pytest.importorskip("bitsandbytes")
    live, saved = write_quantized.tiny_run(), HERE / "quantized/checkpoint-3"
    assert json.loads((saved / "tiedsave.json").read_text())["format_version"] == 2
    cli("verify", saved)
    assert dts.Checkpointer(tmp_path, live).resume(saved).step == 3
    assert write_quantized.digest_of_state(live) == json.loads((HERE / "quantized.json").read_text())
