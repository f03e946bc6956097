"""What release 0.1.0 wrote still loads, and gives the values that were recorded when it was written."""

import json
import re
from importlib.metadata import version

import peft
import pytest
import torch
from packaging.version import Version
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from tests.storage.format_1 import write
from tests.storage.format_1.write import HERE, SAVED_AT, STEPS, Notes, tiny_llama, tiny_lora
from tests.support.models import digest, stock_model, weights
from tests.support.ranks import run

RECORDED = json.loads((HERE / "recorded.json").read_text())


def resume_with_accelerate(name, engine, ranks, build):
    def work(rank):
        notes = Notes({})
        live = write.accelerate_job(engine, build, 1, notes)
        live.accelerator.load_state(HERE / name)
        assert digest(live.weights()) == RECORDED[name]["weights"]
        assert (notes.values["best"], notes.values["seen"].tolist()) == (0.25, [0, 1, 2, 3, 4])
        return live.train(range(SAVED_AT, STEPS))

    return run(work, ranks)[0]


@pytest.mark.parametrize(("engine", "ranks"), [("single", 1), ("zero2", 2)])
def test_a_released_trainer_checkpoint_resumes(tmp_path, engine, ranks):
    folder = HERE / f"trainer/checkpoint-{SAVED_AT}"

    def work(rank):
        trainer = write.trainer_job(engine, tmp_path, 1)
        trainer.train(resume_from_checkpoint=str(folder))
        return write.losses_after_the_save(trainer)

    # Trainer 4 rounds the losses that it logs to four places.
    assert run(work, ranks)[0] == pytest.approx(RECORDED["trainer"]["losses"], abs=1e-4)
    assert digest(weights(stock_model(LlamaForCausalLM, folder))) == RECORDED["trainer"]["weights"]


def test_a_released_peft_checkpoint_resumes_and_opens_in_peft():
    losses = resume_with_accelerate("peft", "ddp", 2, tiny_lora)
    assert losses == pytest.approx(RECORDED["peft"]["losses"], abs=1e-5)
    model = peft.PeftModel.from_pretrained(write.tiny_base(), HERE / "peft")
    assert digest(weights(model)) == RECORDED["peft"]["weights"]


def test_a_released_native_checkpoint_resumes():
    losses = resume_with_accelerate("native", "zero2", 2, tiny_llama)
    assert losses == pytest.approx(RECORDED["native"]["losses"], abs=1e-5)
    assert digest(weights(stock_model(LlamaForCausalLM, HERE / "native"))) == RECORDED["native"]["weights"]


@pytest.mark.skipif(
    Version(version("transformers")) < Version(RECORDED["versions"]["transformers"]),
    reason="the pickle has the private attributes and classes of the transformers release that wrote it",
)
def test_a_released_pickle_of_a_registered_model_still_saves_with_its_options(tmp_path):
    pickled = (HERE / "registered_model.pt").read_bytes()
    for name in (b"hooks.pretrained\nSavePretrained", b"hooks.handle\nHandle", b"core.options\nOptions"):
        assert b"dist_tiedsave." + name in pickled
    model = torch.load(HERE / "registered_model.pt", weights_only=False)
    model.save_pretrained(tmp_path / "small")
    with dts.register(model):
        model.save_pretrained(tmp_path / "whole")
    assert len(list(tmp_path.glob("small/*.safetensors"))) > 1  # it was registered with max_shard_size=1000
    assert len(list(tmp_path.glob("whole/*.safetensors"))) == 1
    for folder in (tmp_path / "small", tmp_path / "whole"):
        assert (folder / "tiedsave.json").exists()
        assert digest(weights(stock_model(LlamaForCausalLM, folder))) == RECORDED["registered_model"]["weights"]


def test_no_fixture_has_a_path_of_the_machine_that_wrote_it():
    files = [path for path in HERE.rglob("*") if path.is_file() and path.suffix not in (".py", ".pyc")]
    assert files
    assert [path for path in files if re.search(rb"/(tmp|home|root|work|usr|opt)/", path.read_bytes())] == []
