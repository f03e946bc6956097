"""load_model from the folders that stock code writes. The oracle is the model that was saved."""

import shutil

import deepspeed
import pytest
import torch
from safetensors.torch import save_file
from transformers import LlamaForCausalLM, LlamaForSequenceClassification

import dist_tiedsave as dts
from tests.layouts.test_peft import adapted
from tests.support import engines, models
from tests.support.marks import sweep
from tests.support.ranks import run, warnings
from tests.support.training import job
from tests.support.warm_starts import on_meta, said, sharded

FROM_THE_ENGINE = "the engine's own files there are loaded"


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """A folder for each format, and each holds `models.llama()`. `adapter` has one of placeholders."""
    root = tmp_path_factory.mktemp("stock")

    def with_deepspeed(rank):
        for engine in ("zero2", "zero3"):
            job(engine, register=None).accelerator.save_state(root / engine)
            engines.forget_accelerator()
        live = job("zero3", model=lambda _: adapted("modules to save"), register=None)
        live.accelerator.save_state(root / "adapter")
        model = live.model.module
        model.save_pretrained(root / "adapter", is_main_process=rank == 0, state_dict=model.state_dict())

    def with_fsdp(rank):
        accelerator = job("fsdp2", register=None, fsdp={"state_dict_type": "SHARDED_STATE_DICT"}).accelerator
        accelerator.save_state(root / "sharded")
        plugin = accelerator.state.fsdp_plugin
        plugin.state_dict_config = plugin.optim_state_dict_config = None
        plugin.set_state_dict_type("FULL_STATE_DICT")
        accelerator.save_state(root / "full")

    run(with_deepspeed)
    run(with_fsdp)
    (root / "bin").mkdir()
    torch.save(models.llama().state_dict(), root / "bin/pytorch_model.bin")
    return root


@pytest.mark.parametrize("engine", ["fsdp2", sweep("zero3")])
def test_a_sharded_model_with_no_values_starts_from_every_format(stock, engine):
    def work(rank):
        engines.start_process_group(engine)
        reference, config = models.llama(), engines.zero_config(3)
        for source in ("zero2", "zero3", "sharded", "full", "bin", "bin/pytorch_model.bin"):
            if engine == "fsdp2":
                model = sharded(on_meta(reference))
            else:
                with deepspeed.zero.Init(config_dict_or_path=config):
                    model = LlamaForCausalLM(reference.config)

            assert dts.load_model(model, stock / source) == ([], [])

            models.assert_same(engines.gathered(model), models.weights(reference))
            models.assert_same(dict(model.named_buffers()), dict(reference.named_buffers()))
        assert not warnings

    run(work, 3)


def placeholders(weights):
    return {name: torch.empty(0) for name in weights}


def first_name_alone(weights):
    return dict([next(iter(weights.items()))])


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("broken", [placeholders, first_name_alone])
@pytest.mark.parametrize("source", ["zero3", "sharded"])
def test_the_engines_files_stand_in_for_broken_weight_files(stock, tmp_path, source, broken, file, caplog):
    reference, folder = models.llama(), shutil.copytree(stock / source, tmp_path / "copy")
    write = save_file if file.endswith(".safetensors") else torch.save
    write(broken(models.weights(reference)), folder / file)

    model = on_meta(reference)
    assert dts.load_model(model, folder) == ([], [])
    assert torch.equal(models.logits(model), models.logits(reference))

    classifier = on_meta(reference, LlamaForSequenceClassification)
    assert dts.load_model(classifier, folder, strict=False).missing_keys == ["score.weight"]
    models.assert_same(models.weights(classifier.model), models.weights(reference.model))
    assert len(said(FROM_THE_ENGINE, caplog.messages)) == 2


def test_all_ranks_turn_to_the_engines_files_together(stock, tmp_path):
    folder = shutil.copytree(stock / "zero3", tmp_path / "copy")
    save_file(placeholders(models.weights(models.llama())), folder / "model.safetensors")

    def work(rank):
        engines.start_process_group("fsdp2")
        model = sharded(on_meta(models.llama()))
        dts.load_model(model, folder)
        assert torch.equal(models.logits(model), models.logits(models.llama()))
        return len(said(FROM_THE_ENGINE, warnings))

    assert run(work) == [1, 0]


def test_intact_weight_files_win_over_the_engines(stock, tmp_path, caplog):
    newer, folder = models.llama(1), shutil.copytree(stock / "zero3", tmp_path / "copy")
    newer.save_pretrained(folder)
    for cls in (LlamaForCausalLM, LlamaForSequenceClassification):
        model = on_meta(newer, cls)
        dts.load_model(model, folder, strict=False)
        models.assert_same(models.weights(model.model), models.weights(newer.model))
    with pytest.raises(dts.MismatchError, match="Misshapen"):
        dts.load_model(models.llama(intermediate_size=29), folder)
    assert not said(FROM_THE_ENGINE, caplog.messages)


def test_an_adapter_of_placeholders_comes_from_the_engines_files(stock, caplog):
    reference, model = adapted("modules to save"), adapted("modules to save")
    for param in model.parameters():
        if param.requires_grad:
            param.data.zero_()

    dts.load_model(model, stock / "adapter")

    models.assert_same(models.weights(model), models.weights(reference))
    assert said(FROM_THE_ENGINE, caplog.messages)
