"""What commit dd40e91 wrote still loads, and gives the values that were recorded when it was written."""

import json
import pickle
import re
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest
import torch
from packaging.version import Version
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from tests.storage.format_1.write import tiny_llama
from tests.storage.format_1_dd40e91 import write
from tests.storage.format_1_dd40e91.write import HERE, SAVED_AT, STEPS
from tests.support import engines
from tests.support.launchers import ROOT
from tests.support.models import digest, stock_model, stock_read, weights
from tests.support.ranks import run, warnings
from tests.support.scripts import script

RECORDED = json.loads((HERE / "recorded.json").read_text())


def needs_the_writers(library):
    return pytest.mark.skipif(
        Version(version(library)) < Version(RECORDED["versions"][library]),
        reason=f"the pickle has the private attributes and classes of the {library} release that wrote it",
    )


def copy_of(name, folder):
    """A resume writes into its run's folder."""
    return shutil.copytree(HERE / name, folder / name)


def test_a_checkpointer_resumes_with_its_loader_and_its_object(tmp_path):
    def work(rank):
        engines.start_process_group("single")
        return write.run_loop(copy_of("checkpointer", tmp_path), seed=1)

    found, expected = run(work, 1)[0], RECORDED["checkpointer"]
    assert found == expected | {"average": pytest.approx(expected["average"], abs=1e-6)}


def test_a_registered_engine_resumes_with_its_client_state():
    def work(rank):
        live = script("zero2", model=tiny_llama, seed=1)
        dts.register(live.model)
        _, client_state = live.model.load_checkpoint(str(HERE / "engine"))
        assert client_state.items() >= write.CLIENT_STATE.items()
        assert (live.model.global_steps, digest(live.weights())) == (SAVED_AT, RECORDED["engine"]["weights"])
        return live.train(range(SAVED_AT, STEPS))

    assert run(work)[0] == pytest.approx(RECORDED["engine"]["losses"], abs=1e-5)


def test_a_thinned_checkpoint_gives_its_weights_and_its_successor_resumes(tmp_path):
    folder, expected = copy_of("thinned", tmp_path), RECORDED["thinned"]

    def work(rank):
        engines.start_process_group("single")
        live = script("single", model=tiny_llama, seed=1)
        with dts.Checkpointer(folder, live.state(), keep_state=1, strict=False) as checkpointer:
            checkpointer.resume(folder / "checkpoint-2")
            assert digest(live.weights()) == expected["weights"]["checkpoint-2"]
            assert not live.optimizer.state and "taken out by keep_state" in warnings[0]
            assert checkpointer.resume().step == SAVED_AT
            assert digest(live.weights()) == expected["weights"]["checkpoint-3"]
        return live.train(range(SAVED_AT, STEPS))

    assert run(work, 1)[0] == pytest.approx(expected["losses"], abs=1e-5)


@needs_the_writers("numpy")
def test_a_trainer_resumes_a_stream_whose_state_has_generators_and_containers(tmp_path):
    def work(rank):
        trainer = write.stream_trainer(tmp_path, seed=1)
        trainer.train(resume_from_checkpoint=str(HERE / f"stream/checkpoint-{SAVED_AT}"))
        return write.losses_after_the_save(trainer)

    # Trainer 4 rounds the losses that it logs to four places.
    assert run(work, 1)[0] == pytest.approx(RECORDED["stream"]["losses"], abs=1e-4)


@needs_the_writers("transformers")
def test_a_pickle_of_a_registered_model_still_saves_with_its_options(tmp_path):
    torch.load(HERE / "registered_model.pt", weights_only=False).save_pretrained(tmp_path)
    assert (tmp_path / "tiedsave.json").exists()
    assert len(list(tmp_path.glob("*.safetensors"))) > 1  # it was registered with max_shard_size=1000
    assert digest(weights(stock_model(LlamaForCausalLM, tmp_path))) == RECORDED["registered_model"]["weights"]


@needs_the_writers("accelerate")
def test_a_pickle_of_a_registered_accelerator_still_saves_and_loads_with_its_options(tmp_path):
    expected = RECORDED["registered_accelerator"]["weights"]

    def work(rank):
        engines.start("single")
        unpickled = torch.load(HERE / "registered_accelerator.pt", weights_only=False)
        accelerator, model, optimizer = (unpickled[name] for name in ("accelerator", "model", "optimizer"))
        accelerator.save_state(tmp_path)
        accelerator.backward(model(torch.ones(4, 1)).sum())
        optimizer.step()
        assert digest(weights(model)) != expected
        accelerator.load_state(tmp_path)
        assert digest(weights(model)) == expected

    run(work, 1)
    assert (tmp_path / "tiedsave.json").exists()
    assert len(list(tmp_path.glob("*.safetensors"))) > 1  # it was registered with max_shard_size=40
    assert digest(stock_read(tmp_path)) == expected


def test_no_fixture_has_a_path_of_the_machine_that_wrote_it():
    files = [path for path in HERE.rglob("*") if path.is_file() and path.suffix not in (".py", ".pyc")]
    assert files
    assert [path for path in files if re.search(rb"/(tmp|home|root|work|usr|opt)/", path.read_bytes())] == []


@needs_the_writers("accelerate")
def test_an_old_pickle_of_an_accelerator_can_be_registered_anew_and_pickled_without_us(tmp_path):
    def work(rank):
        engines.start("single")
        accelerator = torch.load(HERE / "registered_accelerator.pt", weights_only=False)["accelerator"]
        assert b"dist_tiedsave" not in pickle.dumps(accelerator)
        with dts.register(accelerator):
            accelerator.prepare(torch.utils.data.DataLoader([1, 2]))
            accelerator.save_state(tmp_path / "ours")
        accelerator.save_state(tmp_path / "stock")

    run(work, 1)
    assert len(list(tmp_path.glob("ours/model*.safetensors"))) == 1  # not the pickle's max_shard_size=40
    assert [path.parent.name for path in tmp_path.glob("*/tiedsave.json")] == ["ours"]


# Beside those in the fixtures: the bare hooks, a Trainer's Accelerator, and what our calls return.
OTHER_OLD_NAMES = [
    "hooks.accelerate.bare.LoadHook",
    "hooks.accelerate.bare.SaveHook",
    "hooks.prepare._Prepare",
    "pipeline.contents.Report",
    "training.position.Position",
]


@pytest.mark.parametrize("old_name", OTHER_OLD_NAMES)
def test_a_class_that_an_old_pickle_can_name_is_found(old_name):
    module, _, name = old_name.rpartition(".")
    assert isinstance(pickle.loads(f"cdist_tiedsave.{module}\n{name}\n.".encode()), type)


def test_an_old_module_is_found_by_a_process_that_has_not_imported_us_and_imports_no_torch():
    code = "import sys, dist_tiedsave.training.steps as old; old.StepCounter; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
