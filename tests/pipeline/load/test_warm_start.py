"""load_model into a model that was built with no values. The oracle is from_pretrained."""

import copy

import pytest
import torch
from accelerate import init_empty_weights
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from torch import nn
from transformers import (
    BertForMaskedLM,
    BertModel,
    LlamaForCausalLM,
    LlamaForSequenceClassification,
)

import dist_tiedsave as dts
from tests.support import models
from tests.support.warm_starts import (
    assert_same_buffers,
    emptied,
    loss_after_a_step,
    old_weights,
    on_meta,
    pointers,
    said,
    zeros,
)


@pytest.mark.parametrize("context", [lambda: torch.device("meta"), init_empty_weights])
@pytest.mark.parametrize("make", [models.llama, models.bert, models.t5, models.mixtral, models.gemma3])
def test_a_model_on_the_meta_device_loads_as_from_pretrained_does(make, context, caplog):
    reference = make()
    with context():
        model = type(reference)(copy.deepcopy(reference.config))
    state = torch.get_rng_state()

    assert dts.load_model(model, reference.name_or_path) == ([], [])

    assert torch.equal(torch.get_rng_state(), state)
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in reference.named_parameters()]
    assert_same_buffers(model, reference)
    assert torch.equal(models.logits(model), models.logits(reference))
    assert not caplog.messages


def test_parameters_stay_the_objects_that_they_were():
    reference = models.llama()
    model = on_meta(reference)
    model.model.norm.weight.requires_grad_(False)
    reference.model.norm.weight.requires_grad_(False)
    head, seen = model.lm_head.weight, []
    head.label = "mine"
    head.register_hook(lambda _: seen.append("gradient"))
    head.register_post_accumulate_grad_hook(lambda _: seen.append("accumulated"))
    optimizer = torch.optim.AdamW(model.parameters())

    dts.load_model(model, reference.name_or_path)

    assert model.lm_head.weight is head is model.model.embed_tokens.weight
    assert type(head) is nn.Parameter and head.label == "mine" and not model.model.norm.weight.requires_grad
    assert loss_after_a_step(model, optimizer) == loss_after_a_step(
        reference, torch.optim.AdamW(reference.parameters())
    )
    assert seen == ["gradient", "accumulated"]


def test_an_optimizer_keeps_both_halves_of_a_tie_that_init_empty_weights_has_split():
    reference = models.llama()
    with init_empty_weights():
        model = LlamaForCausalLM(reference.config)
    optimizer = torch.optim.SGD(model.parameters())

    dts.load_model(model, reference.name_or_path)

    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
    assert model.lm_head.weight.data_ptr() == model.model.embed_tokens.weight.data_ptr()
    assert torch.equal(models.logits(model), models.logits(reference))


def test_a_refused_load_leaves_the_model_on_the_meta_device():
    reference = models.llama()
    with init_empty_weights():
        model = LlamaForCausalLM(reference.config)
    before = dict(model.named_parameters(remove_duplicate=False))

    with pytest.raises(dts.MismatchError, match="Misshapen"):
        dts.load_model(model, models.llama(intermediate_size=29).name_or_path)

    assert all(
        param is before[name] and param.is_meta for name, param in model.named_parameters(remove_duplicate=False)
    )
    dts.load_model(model, reference.name_or_path)
    assert torch.equal(models.logits(model), models.logits(reference))


def test_a_new_head_is_initialized_as_its_model_would(caplog):
    reference = models.llama(num_labels=300, initializer_range=0.5)
    for prepare in (lambda model: model, lambda model: emptied(model, zeros), lambda model: emptied(model, pointers)):
        caplog.clear()
        model = prepare(on_meta(reference, LlamaForSequenceClassification))
        with pytest.raises(dts.MismatchError, match=r"Missing: score\.weight"):
            dts.load_model(model, reference.name_or_path)

        assert dts.load_model(model, reference.name_or_path, strict=False).missing_keys == ["score.weight"]

        assert model.score.weight.std().item() == pytest.approx(0.5, rel=0.05)
        assert said("lacks score.weight, which the model's own code has initialized", caplog.messages)


def test_weights_with_ordinary_values_are_never_replaced(tmp_path, caplog):
    reference = models.llama(tied=False)
    save_file({"lm_head.weight": reference.lm_head.weight.detach()}, tmp_path / "head.safetensors")
    with torch.no_grad():
        reference.model.norm.weight.zero_()
    save_file({f"model.{n}": v for n, v in models.weights(reference.model).items()}, tmp_path / "body.safetensors")

    model = emptied(on_meta(reference), old_weights)
    dts.load_model(model, tmp_path / "body.safetensors", strict=False)
    assert torch.equal(model.lm_head.weight, old_weights(model.lm_head.weight))
    assert said("no values for lm_head.weight, and the model looks as it does after to_empty()", caplog.messages)

    for model in (model, on_meta(reference), emptied(on_meta(reference), zeros)):  # noqa: B020
        dts.load_model(model, tmp_path / "body.safetensors", strict=False)
        dts.load_model(model, tmp_path / "head.safetensors", strict=False)
        models.assert_same(models.weights(model), models.weights(reference))


def test_a_missing_parameter_that_no_code_sets_is_nan_and_named(tmp_path, caplog):
    dts.save_model(nn.Sequential(nn.Linear(3, 3)), tmp_path)
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3))
        model.gain = nn.Parameter(torch.ones(3))

    dts.load_model(model, tmp_path, strict=False)

    assert model[1].weight.eq(1).all() and model[1].bias.eq(0).all() and model.gain.isnan().all()
    assert said("values for gain. They are now NaN", caplog.messages)


def test_the_base_of_an_adapter_is_not_filled_with_noise(tmp_path, caplog):
    def with_adapter(base):
        return get_peft_model(base, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))

    reference = with_adapter(models.llama())
    dts.save_model(reference, tmp_path)
    model = with_adapter(on_meta(models.llama()))

    dts.load_model(model, tmp_path)

    for name, param in model.named_parameters():
        assert torch.equal(param, reference.get_parameter(name)) if "lora_" in name else param.is_meta
    assert said("which stay on the meta device", caplog.messages)
    dts.load_model(model.get_base_model(), models.llama().name_or_path, strict=False)
    assert torch.equal(models.logits(model), models.logits(reference))


def test_frozen_weights_that_a_save_left_out_are_not_filled_with_noise(tmp_path, caplog):
    reference = models.llama(tied=False)
    model = on_meta(reference)
    for frozen in (reference, model):
        frozen.model.requires_grad_(False)
    dts.save_model(reference, tmp_path, trainable_only=True)

    dts.load_model(model, tmp_path)

    assert all(param.is_meta for param in model.model.parameters())
    assert said("which stay on the meta device", caplog.messages)
    dts.load_model(model.model, reference.name_or_path, strict=False)
    assert torch.equal(models.logits(model), models.logits(reference))


def test_old_files_load_as_from_pretrained_loads_them(tmp_path):
    reference = models.bert()
    stored = models.stock_read(reference.name_or_path)
    old = {n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v for n, v in stored.items()}
    old["bert.embeddings.position_ids"] = torch.arange(11)[None]
    base = {name.removeprefix("bert."): value for name, value in old.items() if name.startswith("bert.")}
    for cls, tensors in ((BertForMaskedLM, old), (BertModel, old), (BertForMaskedLM, base)):
        folder = tmp_path / f"{cls.__name__}-{len(tensors)}"
        reference.config.save_pretrained(folder)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        expected, info = cls.from_pretrained(folder, output_loading_info=True)
        model = on_meta(reference, cls)

        loaded = dts.load_model(model, folder, strict=False)

        assert set(loaded.missing_keys) <= set(info["missing_keys"])
        assert len(loaded.unexpected_keys) == len(info["unexpected_keys"])
        assert_same_buffers(model, expected)
        for name, value in model.state_dict().items():
            assert value.isfinite().all() if name in info["missing_keys"] else value.equal(expected.state_dict()[name])
