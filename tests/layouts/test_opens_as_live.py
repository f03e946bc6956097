"""Exports around PEFT that from_pretrained could open as another model. The live model's logits are the oracle."""

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, LlamaForCausalLM

import dist_tiedsave as dts
from tests.support import models, peft_methods, scripts
from tests.support.adapters import CASES, LORA, adapted, assert_merged, trained
from tests.support.cli import text
from tests.support.marks import matrix
from tests.support.models import assert_same, digests, llama, logits, stock_model, weights
from tests.support.ranks import run
from tests.support.training import job

pytestmark = pytest.mark.filterwarnings("ignore")


def save_pretrained(model, folder):
    dts.register(model)
    model.save_pretrained(folder)


@pytest.mark.parametrize("save", [dts.save_model, save_pretrained])
def test_a_merged_model_is_refused_beside_its_adapter(tmp_path, save):
    model = adapted("lora")
    model.save_pretrained(tmp_path)
    before = digests(tmp_path, "*")
    with pytest.raises(dts.UsageError, match=r"holds an adapter, which .* would apply again.*another folder"):
        save(model.merge_and_unload(), tmp_path)
    assert digests(tmp_path, "*") == before


def test_an_adapter_is_refused_beside_its_merged_model(tmp_path):
    adapted("lora").merge_and_unload().save_pretrained(tmp_path / "merged")
    with pytest.raises(dts.UsageError, match=r"not this adapter's base, since its model\.layers\.0\..*_proj\.weight"):
        dts.save_model(adapted("lora"), tmp_path / "merged")
    torch.testing.assert_close(logits(stock_model(LlamaForCausalLM, tmp_path / "merged")), logits(adapted("lora")))
    adapted("lora").save_pretrained(tmp_path / "adapter")
    assert "would apply again" in text("consolidate", tmp_path / "merged", tmp_path / "adapter", status=2)


@pytest.mark.parametrize("case", ["lora", "renamed in the files"])
def test_an_adapter_and_its_base_share_a_folder_in_either_order(tmp_path, case):
    model, base = adapted(case), adapted(case).unload()
    for folder, order in (("first", (model, base, model)), ("second", (base, model))):
        for saved in order:
            dts.save_model(saved, tmp_path / folder, dtype=torch.bfloat16)
        opened = AutoModelForCausalLM.from_pretrained(tmp_path / folder, dtype=torch.float32)
        torch.testing.assert_close(logits(opened), logits(model))


@pytest.mark.parametrize(("engine",), matrix(["zero3", "fsdp1", "fsdp2"], quick=[("zero3",)]))
def test_sharded_models_are_told_from_the_base_and_merged(tmp_path, engine):
    adapted("lora").save_pretrained(tmp_path / "adapter")

    def work(rank):
        live = job(engine, model=lambda seed: adapted("lora").merge_and_unload().requires_grad_(), register=None)
        with pytest.raises(dts.UsageError, match="would apply again"):
            dts.save_model(live.model, tmp_path / "adapter")
        dts.load_model(live.model, llama().name_or_path)
        dts.save_model(live.model, tmp_path / "adapter")

    def inside(rank):
        model = adapted("lora")
        live = job(engine, model=lambda seed: model, register=None)
        dts.save_model(getattr(live.model, "module", live.model).get_base_model(), tmp_path / "inside")

    run(work)
    if engine != "fsdp1":  # its flat parameters are out of an inner module's reach
        run(inside)
        assert_merged(tmp_path / "inside", "lora")


@pytest.mark.parametrize(("case",), matrix(CASES, quick=[("lora",), ("modules to save",), ("renamed in the files",)]))
def test_the_base_inside_a_peft_model_opens_as_it_computes_and_loads_as_it_is(tmp_path, case):
    model = adapted(case)
    save_pretrained(model.get_base_model(), tmp_path)
    assert_merged(tmp_path, case)
    other = trained(adapted(case), seed=1)
    dts.load_model(other.get_base_model(), tmp_path)
    assert_same(weights(other), weights(model))


def test_the_merged_form_loads_into_a_plain_model(tmp_path):
    dts.save_model(adapted("dora").get_base_model(), tmp_path)
    plain = llama(1)
    assert dts.load_model(plain, tmp_path) == ([], [])
    torch.testing.assert_close(logits(plain), logits(adapted("dora")))


def test_a_base_whose_layers_cannot_be_merged_is_refused(tmp_path):
    base = adapted("lora").to(torch.float8_e4m3fn).get_base_model()
    with pytest.raises(dts.UnsupportedError, match=r"has PEFT's layers in it.*quantized values.*Save the PeftModel"):
        save_pretrained(base, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_disabled_adapter_is_not_merged(tmp_path):
    model = adapted("modules to save")
    with model.disable_adapter():
        dts.save_model(model.get_base_model(), tmp_path)
    assert torch.equal(logits(stock_model(LlamaForCausalLM, tmp_path)), logits(llama()))


def test_accelerates_export_of_an_injected_model_keeps_the_live_names_too(tmp_path):
    def build(seed):
        return trained(peft.inject_adapter_in_model(peft.LoraConfig(**LORA), llama(tied=False)), seed)

    def work(rank):
        live = job("single", model=build)
        live.accelerator.save_model(live.model, tmp_path)

    run(work, 1)
    by_stock, by_us = build(1), build(1)
    assert not by_stock.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False).missing_keys
    dts.load_model(by_us, tmp_path)
    for loaded in (by_stock, by_us):
        assert_same(weights(loaded), weights(build(0)))
    torch.testing.assert_close(logits(LlamaForCausalLM.from_pretrained(tmp_path)), logits(build(0)))


class Subclass(LlamaForCausalLM):
    pass


class BuiltWithLora(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        peft.inject_adapter_in_model(peft.LoraConfig(**LORA), self)


def test_a_class_of_the_users_is_saved_as_its_constructor_builds_it(tmp_path):
    own = trained(BuiltWithLora(llama(tied=False).config))
    dts.save_model(own, tmp_path / "own")
    assert_same(models.stock_read(tmp_path / "own"), weights(own))
    later = trained(peft.get_peft_model(Subclass.from_pretrained(llama().name_or_path), peft.LoraConfig(**LORA)))
    dts.save_model(later.get_base_model(), tmp_path / "later")
    torch.testing.assert_close(logits(stock_model(Subclass, tmp_path / "later")), logits(later))


def test_a_state_dict_that_the_script_has_renamed_is_written_as_it_is(tmp_path):
    base = adapted("lora").get_base_model()
    dts.save_model(base, tmp_path, state_dict=weights(llama(tied=True)))
    assert torch.equal(logits(stock_model(LlamaForCausalLM, tmp_path)), logits(llama()))


def test_cpt_under_fsdp2_is_exported_and_resumed_as_it_computes(tmp_path):
    def start(seed):
        model = peft_methods.build("cpt", seed)
        scripts.give_cpu_streams_events()
        fully_shard(model)
        optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=0.01)
        live = scripts.Script(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
        return live, dts.Checkpointer(tmp_path / "run", live.state())

    def work(rank):
        torch.distributed.init_process_group("gloo")
        live, checkpointer = start(0)
        live.train(range(2))
        checkpointer.save(2)
        dts.save_model(live.model, tmp_path / "out")
        expected = peft_methods.logits("cpt", live.model)
        live.model.train()
        unbroken = live.train(range(2, 4))

        live, checkpointer = start(1)
        live.train([0])  # this one has a stray copy of its own by now
        checkpointer.resume()
        return expected, unbroken, live.train(range(2, 4))

    expected, unbroken, resumed = run(work)[0]
    opened = peft.PeftModel.from_pretrained(llama(), tmp_path / "out")
    torch.testing.assert_close(peft_methods.logits("cpt", opened), expected)
    assert resumed == pytest.approx(unbroken, abs=1e-6)
