"""A save deletes only what it can prove is a checkpoint's, and no sooner than stock would."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from accelerate.utils import ProjectConfiguration
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from dist_tiedsave.hosts.accelerate import ACCELERATE
from dist_tiedsave.storage.series import Series
from tests.storage.test_damage import edit
from tests.support.models import assert_same, digests, llama, stock_model, weights
from tests.support.ranks import run
from tests.support.training import job


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def alone(work):
    return run(lambda rank: work(), 1)[0]


def rotating(path, limit, **options):
    project = ProjectConfiguration(str(path), automatic_checkpoint_naming=True, total_limit=limit)
    return job("single", project_config=project, **options)


def export_over(folder):
    shutil.rmtree(folder)
    dts.save_model(llama(7), folder)


def stock_export_over(folder):
    shutil.rmtree(folder)
    llama(7).save_pretrained(folder)


INTACT = {
    "is an export": export_over,
    "is a stock export": stock_export_over,
    "has no optimizer folder": lambda folder: shutil.rmtree(folder / "optimizer"),
    "is a later release's": lambda folder: edit(folder / "tiedsave.json", lambda m: m.update(format_version=3)),
}
CHANGES = INTACT | {"lacks a file": lambda folder: (folder / "random_states_0.pkl").unlink()}


@pytest.mark.parametrize("change", CHANGES)
def test_an_odd_folder_is_counted_and_pruned_only_if_it_is_still_this_runs_checkpoint(tmp_path, change):
    checkpoints = tmp_path / "checkpoints"

    def work():
        accelerator = rotating(tmp_path, 10).accelerator
        for _ in range(3):
            accelerator.save_state()
        CHANGES[change](checkpoints / "checkpoint_1")
        before = digests(checkpoints / "checkpoint_1", "*")
        accelerator.save_state()
        assert len(names(checkpoints)) == 4 and digests(checkpoints / "checkpoint_1", "*") == before
        accelerator.project_configuration.total_limit = 3
        accelerator.save_state()
        left = (2, 3, 4) if change in ("has no optimizer folder", "lacks a file") else (1, 2, 3, 4)
        assert names(checkpoints) == [f"checkpoint_{number}" for number in left]

    alone(work)


@pytest.mark.parametrize("change", INTACT)
def test_an_intact_folder_that_does_not_resume_keeps_its_number(tmp_path, change):
    newest = tmp_path / "checkpoints/checkpoint_1"

    def work():
        accelerator = rotating(tmp_path, 10).accelerator
        accelerator.save_state()
        accelerator.save_state()
        INTACT[change](newest)
        before = digests(newest, "*")
        series = Series(newest.parent, ACCELERATE)
        assert series.fault(newest) is None and series.next_number([newest]) == 2
        accelerator.load_state(newest.with_name("checkpoint_0"))
        assert accelerator.save_state().name == "checkpoint_2" and digests(newest, "*") == before

    alone(work)


def plant(folder, *files):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("the user's")


@pytest.mark.parametrize("earlier", [None, "stock", "ours"])
@pytest.mark.parametrize("latest", ["folder", "checkpoint", "link", "text"])
def test_the_users_files_are_kept_whatever_their_names(tmp_path, latest, earlier):
    out = tmp_path / "out"

    def work():
        accelerator = job("single", register=None if earlier == "stock" else {}).accelerator
        if earlier:
            accelerator.save_state(out)
        dts.register(accelerator)
        before = digests(tmp_path, "*")
        plant(out, "pytorch_model/notes.txt", "optimizer_3/config.yaml", "zero_to_hero.py", "model_500.safetensors")
        if earlier != "stock":
            plant(out, "optimizer.bin", "sampler.bin")
        if latest in ("checkpoint", "link"):
            accelerator.save_state(out / "latest" if latest == "checkpoint" else out / "step_5")
        if latest == "link":
            (out / "latest").symlink_to("step_5")
        if latest in ("folder", "text"):
            plant(out, "latest/notes.txt" if latest == "folder" else "latest")
        theirs = {name: digest for name, digest in digests(tmp_path, "*").items() if name not in before}
        accelerator.save_state(out)
        assert theirs.items() <= digests(tmp_path, "*").items() and (out / "latest").exists()
        assert (out / "optimizer.bin").exists() == (earlier != "stock")
        accelerator.load_state(out)

    alone(work)


def test_a_stock_deepspeed_checkpoint_goes_but_for_what_the_user_added(tmp_path):
    def work(rank):
        live = job("zero2", register=None)
        live.accelerator.save_state(tmp_path / "out")
        live.accelerator.wait_for_everyone()
        plant(tmp_path / "out", "pytorch_model/notes.txt")
        dts.register(live.accelerator)
        live.accelerator.save_state(tmp_path / "out")
        live.accelerator.save_state(tmp_path / "new")

    run(work)
    assert digests(tmp_path / "out", "*").keys() == {*digests(tmp_path / "new", "*"), "pytorch_model/notes.txt"}


def test_nothing_is_deleted_through_a_link_or_inside_another_checkpoint(tmp_path):
    def work():
        live = job("single", register={"max_shard_size": "9KB"})
        live.train([0])
        live.accelerator.prepare(llama(1))
        live.accelerator.save_state(tmp_path)
        (tmp_path / "optimizer").rename(tmp_path / "kept")
        (tmp_path / "optimizer").symlink_to("kept")
        dts.save_model(llama(2), tmp_path / "model_1", max_shard_size="9KB")
        before = digests(tmp_path / "kept", "*"), digests(tmp_path / "model_1", "*")
        live.accelerator.free_memory()
        live.accelerator.prepare(llama(3))
        live.accelerator.save_state(tmp_path)
        assert (digests(tmp_path / "kept", "*"), digests(tmp_path / "model_1", "*")) == before

    alone(work)


def test_a_users_folder_under_a_name_that_the_save_needs_is_refused(tmp_path):
    plant(tmp_path, "config.json/notes.txt")
    with pytest.raises(dts.UsageError, match=r"config\.json is in the way.*Nothing was saved"):
        dts.save_model(llama(), tmp_path)
    assert list(digests(tmp_path, "*")) == ["config.json/notes.txt"]


def partly_frozen():
    model = llama(1)
    model.model.layers.requires_grad_(False)
    return model


@pytest.mark.parametrize("save", [dts.save_model, LlamaForCausalLM.save_pretrained])
def test_trainable_only_over_a_full_export_takes_its_config_away(tmp_path, save):
    save(llama(), tmp_path)
    plant(tmp_path, "tokenizer.json")
    dts.save_model(partly_frozen(), tmp_path, trainable_only=True)
    assert names(tmp_path) == ["model.safetensors", "tiedsave.json", "tokenizer.json"]

    llama().config.save_pretrained(tmp_path)  # now it is the user's own choice
    dts.save_model(partly_frozen(), tmp_path, trainable_only=True)
    assert (tmp_path / "config.json").exists()


def adapted():
    return get_peft_model(llama(), LoraConfig(init_lora_weights=False))


@pytest.mark.parametrize("order", [(llama, adapted), (adapted, llama)])
def test_an_adapter_and_a_full_model_in_one_folder_both_stay_with_a_warning(tmp_path, order, caplog):
    for build in order:
        dts.save_model(build(), tmp_path)
    assert "holds both a model and an adapter" in caplog.text
    assert PeftModel.from_pretrained(llama(), tmp_path).peft_config
    model = llama(9)
    dts.load_model(model, tmp_path)
    assert_same(weights(model), weights(llama()))


def test_a_checkpoint_of_a_full_model_over_an_adapters_leaves_no_adapter(tmp_path):
    for build in (lambda seed: adapted(), llama):
        alone(lambda build=build: job("single", model=build, seed=2).accelerator.save_state(tmp_path))
    assert not list(tmp_path.glob("adapter*"))
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path)), weights(llama(2)))


def test_an_older_pickle_of_the_weights_goes_only_as_part_of_a_stock_checkpoint(tmp_path, caplog):
    torch.save(llama(1).state_dict(), tmp_path / "pytorch_model.bin")
    dts.save_model(llama(2), tmp_path)
    assert "pytorch_model.bin is from an earlier save" in caplog.text and (tmp_path / "pytorch_model.bin").exists()
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path)), weights(llama(2)))

    def work():
        accelerator = job("single", register=None).accelerator
        accelerator.save_state(tmp_path / "state", safe_serialization=False)
        dts.register(accelerator)
        accelerator.save_state(tmp_path / "state")

    alone(work)
    assert not list((tmp_path / "state").glob("*.bin"))


@pytest.mark.parametrize("url", ["https://host/x", Path("hdfs://host/x"), "simplecache::s3://bucket/x", "hf://a/b"])
def test_a_url_of_no_bucket_is_refused_by_every_call(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for call in (
        lambda: dts.save_model(llama(), url),
        lambda: dts.load_model(llama(), url),
        lambda: dts.save_file({"a": torch.ones(1)}, url),
        lambda: dts.load_file(url),
    ):
        with pytest.raises(dts.UsageError, match="is a URL"):
            call()
    assert not names(tmp_path)


def test_such_a_url_is_refused_as_a_project_folder_and_a_colon_is_not(tmp_path):
    def work():
        os.chdir(tmp_path)
        accelerator = rotating("hdfs://host/x", 1).accelerator
        for call in (accelerator.save_state, accelerator.load_state):
            with pytest.raises(dts.UsageError, match="is a URL"):
                call()
        dts.save_model(llama(), "run-12:30/final")

    alone(work)
    assert names(tmp_path) == ["run-12:30"]
