"""save_pretrained on registered models: overrides, copies, sharded models, and the calls that go to stock code."""

import copy
import inspect
import json
from pathlib import Path

import deepspeed
import peft
import pytest
import torch
import transformers
from transformers import LlamaForCausalLM, PreTrainedModel

import dist_tiedsave as dts
from dist_tiedsave.hooks.overrides import overrides_save_pretrained
from dist_tiedsave.pipeline.export.one_model import export
from dist_tiedsave.transfer.arrival import deferred_exports
from tests.support import engines, models, peft_methods
from tests.support.models import assert_same, llama, stock_model, stock_read, weights
from tests.support.ranks import run
from tests.support.training import job

pytestmark = pytest.mark.filterwarnings("ignore")


class WithNote(LlamaForCausalLM):
    def save_pretrained(self, where, note="a note", **kwargs):
        super().save_pretrained(where, **kwargs)
        Path(where, "note.txt").write_text(note)
        return where


class NoteMixin:
    def save_pretrained(self, *args, **kwargs):
        Path(args[0]).mkdir()
        Path(args[0], "note.txt").write_text("a note")
        super().save_pretrained(*args, **kwargs)
        return args[0]


class WithMixin(NoteMixin, LlamaForCausalLM):
    pass


class NamesItsBase(LlamaForCausalLM):
    def save_pretrained(self, save_directory):
        PreTrainedModel.save_pretrained(self, save_directory=save_directory)
        Path(save_directory, "note.txt").write_text("a note")
        return save_directory


class PeftWithNote(NoteMixin, peft.PeftModelForCausalLM):
    pass


def build(cls):
    if cls is PeftWithNote:
        torch.manual_seed(0)
        return cls(models.llama(), peft_methods.config("lora")).train()
    return cls.from_pretrained(models.llama().name_or_path).train()


@pytest.mark.parametrize("cls", [WithNote, WithMixin, NamesItsBase, PeftWithNote])
def test_an_override_runs_and_its_super_call_reaches_our_writer(tmp_path, cls):
    stock_methods = PreTrainedModel.save_pretrained, peft.PeftModel.save_pretrained
    build(cls).save_pretrained(tmp_path / "stock")
    model = build(cls)
    dts.register(model)
    assert overrides_save_pretrained(model)
    assert model.save_pretrained(tmp_path / "ours") == tmp_path / "ours"
    ours, stock = ({path.name for path in (tmp_path / name).iterdir()} for name in ("ours", "stock"))
    assert ours == stock | {"tiedsave.json"} and "note.txt" in ours
    assert_same(stock_read(tmp_path / "ours"), stock_read(tmp_path / "stock"))
    assert (PreTrainedModel.save_pretrained, peft.PeftModel.save_pretrained) == stock_methods


def test_an_override_leaves_other_models_to_stock_and_may_raise(tmp_path):
    class SavesItsTeacher(LlamaForCausalLM):
        def save_pretrained(self, folder):
            models.llama(1).save_pretrained(folder)
            raise KeyError("no student")

    model, stock = build(SavesItsTeacher), PreTrainedModel.save_pretrained
    dts.register(model)
    with pytest.raises(KeyError, match="no student"):
        model.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").exists() and not (tmp_path / "tiedsave.json").exists()
    assert PreTrainedModel.save_pretrained is stock


def test_a_method_set_on_the_instance_runs_and_is_given_back(tmp_path):
    model = models.llama()
    assert not overrides_save_pretrained(model)

    def own(folder):
        type(model).save_pretrained(model, folder / "inner")

    model.save_pretrained = own
    with dts.register(model):
        model.save_pretrained(tmp_path)
    assert (tmp_path / "inner" / "tiedsave.json").exists() and model.save_pretrained is own


def test_a_copy_saves_its_own_weights_through_its_override(tmp_path):
    model = WithNote(models.llama().config)
    dts.register(model)
    twin = models.randomized(copy.deepcopy(model), 5)
    twin.save_pretrained(where=tmp_path, note="twin")
    assert (tmp_path / "note.txt").read_text() == "twin" and (tmp_path / "tiedsave.json").exists()
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path)), weights(twin))


@pytest.mark.parametrize("cls", [LlamaForCausalLM, WithNote])
def test_a_shallow_copy_saves_itself_and_leaves_the_original_registered(tmp_path, cls):
    model = build(cls)
    dts.register(model)
    twin = copy.copy(copy.copy(model))
    twin._modules = dict(llama(1)._modules)
    twin.save_pretrained(tmp_path / "twin")
    dts.register(twin).remove()
    model.save_pretrained(tmp_path / "original")
    for folder, seed in (("twin", 1), ("original", 0)):
        assert (tmp_path / folder / "tiedsave.json").exists()
        assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / folder)), weights(llama(seed)))


def test_nothing_is_left_on_a_model_whose_handle_is_removed():
    model = llama()
    before = set(vars(model))
    dts.register(model).remove()
    assert set(vars(model)) == before


@pytest.mark.skipif(not models.TRANSFORMERS_5, reason="transformers 4 has no DistributedConfig for this")
@pytest.mark.parametrize("kind", ["tp_size", "fsdp_size"])
def test_every_rank_saves_a_model_that_transformers_sharded(tmp_path, kind):
    whole = models.llama(tied=False, vocab_size=38, intermediate_size=24)
    source = whole.name_or_path

    def work(rank):
        torch.distributed.init_process_group("gloo")
        config = transformers.distributed.DistributedConfig(**{kind: 2})
        model = LlamaForCausalLM.from_pretrained(source, distributed_config=config).train()
        dts.register(model)
        model.save_pretrained(tmp_path)
        return sorted(path.name for path in tmp_path.glob("*.safetensors"))

    assert run(work) == [["model.safetensors"]] * 2
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path)), weights(whole))


@pytest.mark.parametrize("engine", ["fsdp2", "zero3"])
def test_an_adapter_is_saved_wherever_stock_can_gather_it(tmp_path, engine):
    """PEFT gathers DTensors itself. Under ZeRO-3, scripts gather the adapter and leave the base in shards."""
    peft_methods.build("lora").save_pretrained(tmp_path / "stock")

    def work(rank):
        model = job(engine, model=lambda seed: peft_methods.build("lora")).model
        with deepspeed.zero.GatheredParameters([param for param in model.parameters() if param.requires_grad]):
            model.save_pretrained(tmp_path / "ours")

    run(work)
    assert_same(stock_read(tmp_path / "ours"), stock_read(tmp_path / "stock"))


def test_calls_that_need_the_other_ranks_can_be_deferred(tmp_path):
    def work(rank):
        model = job("zero3", model=lambda seed: build(WithNote)).model.module
        whole = engines.gathered(model)
        given = {"none": None, "empty": {}, "placeholders": model.state_dict(), "whole": whole}
        with deferred_exports() as exports:
            for name, state_dict in given.items():
                model.save_pretrained(tmp_path / name, state_dict=state_dict, is_main_process=rank == 0)
                torch.distributed.barrier()
        listed = [deferred.path.name for deferred in exports]
        export(model, tmp_path / "none", exports[0].options if exports else model.save_pretrained.options)
        return listed

    for name in ("none", "empty", "placeholders", "whole"):
        (tmp_path / name).mkdir()  # the override writes its note on every rank
    assert run(work) == [["none", "empty", "placeholders"], []]
    for name in ("none", "whole"):
        assert (tmp_path / name / "note.txt").exists()
        assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / name)), weights(models.llama()))


def test_stock_pickles_over_our_folder_are_what_loads(tmp_path):
    model = peft_methods.build("lora")
    dts.register(model)
    model.save_pretrained(tmp_path)
    for param in (param for param in model.parameters() if param.requires_grad):
        param.data.add_(1)
    model.save_pretrained(tmp_path, safe_serialization=False)
    assert not (tmp_path / "tiedsave.json").exists()
    assert torch.equal(models.logits(peft.PeftModel.from_pretrained(models.llama(), tmp_path)), models.logits(model))


def test_a_method_that_reads_the_base_weights_goes_to_stock_code(tmp_path, monkeypatch, caplog):
    stock = peft.get_peft_model_state_dict

    def checks_the_base(model, state_dict=None, *args, **kwargs):
        model.get_input_embeddings().weight.sum().item()
        return stock(model, state_dict, *args, **kwargs)

    for module in ("peft.peft_model", "dist_tiedsave.layouts.peft_survey"):
        monkeypatch.setattr(f"{module}.get_peft_model_state_dict", checks_the_base)
    model = peft_methods.build("lora")
    with pytest.raises(dts.UnsupportedError, match="PEFT cannot say what this model's files hold"):
        dts.save_model(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    dts.register(model)
    model.save_pretrained(tmp_path / "out")
    assert "goes to the stock code" in caplog.text
    loaded = peft.PeftModel.from_pretrained(models.llama(), tmp_path / "out")
    assert torch.equal(models.logits(loaded), models.logits(model))


def test_a_model_card_in_the_folder_is_added_to_as_in_stock(tmp_path):
    model = peft_methods.build("lora")
    for name in ("stock", "ours"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "README.md").write_text("---\nlicense: mit\n---\nMy own words.\n")
        model.save_pretrained(tmp_path / name)
        dts.register(model)
    assert (tmp_path / "ours" / "README.md").read_text() == (tmp_path / "stock" / "README.md").read_text()
    assert "adapter_model" in json.loads((tmp_path / "ours" / "tiedsave.json").read_text())["sets"]


def test_the_method_keeps_its_name_and_its_signature():
    model = llama()
    stock = inspect.signature(model.save_pretrained)
    dts.register(model)
    assert (model.save_pretrained.__name__, inspect.signature(model.save_pretrained)) == ("save_pretrained", stock)
