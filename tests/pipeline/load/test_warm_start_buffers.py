"""The buffers that no checkpoint holds, in a model that was built with no values or has been emptied."""

import pytest
import torch
from torch import nn
from transformers import (
    PretrainedConfig,
)

import dist_tiedsave as dts
from tests.support import models
from tests.support.warm_starts import (
    RemoteCode,
    Resettable,
    Scaled,
    assert_same_buffers,
    emptied,
    old_weights,
    on_meta,
    pointers,
    said,
    zeros,
)


@pytest.mark.parametrize("garbage", [zeros, pointers, old_weights, lambda like: torch.full_like(like, torch.nan)])
def test_buffers_are_rebuilt_after_to_empty_and_the_broken_tie_is_named(garbage, caplog):
    reference = models.llama()
    model = emptied(on_meta(reference), garbage)

    dts.load_model(model, reference.name_or_path)

    assert_same_buffers(model, reference)
    assert torch.equal(models.logits(model), models.logits(reference))
    (message,) = caplog.messages
    assert "ties lm_head.weight to model.embed_tokens.weight" in message and "tie_weights()" in message


def test_buffers_are_rebuilt_in_a_model_that_had_values_before_to_empty():
    reference = models.llama(tied=False)
    model = emptied(models.llama(1, tied=False), pointers)
    dts.load_model(model, reference.name_or_path)
    assert_same_buffers(model, reference)


CHANGES = {
    "scaled": lambda rotary, right: setattr(rotary, "inv_freq", right / 4),
    "written": lambda rotary, right: rotary.inv_freq.copy_(right.flip(0)),
    "zeroed": lambda rotary, right: rotary.inv_freq.zero_(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_buffer_that_the_script_has_set_is_kept(change, caplog):
    reference = models.llama(tied=False)
    right = reference.model.rotary_emb.inv_freq
    for model, is_named in ((models.llama(1, tied=False), False), (emptied(on_meta(reference), pointers), True)):
        CHANGES[change](model.model.rotary_emb, right)
        chosen = model.model.rotary_emb.inv_freq.clone()

        dts.load_model(model, reference.name_or_path)

        assert torch.equal(model.model.rotary_emb.inv_freq, chosen)
        assert bool(said("model.rotary_emb.inv_freq", caplog.messages)) == is_named


def test_any_buffer_is_kept_in_a_model_that_was_never_emptied(caplog):
    reference = models.llama()
    for model in (models.llama(1), on_meta(reference)):
        for chosen in (torch.zeros(5), old_weights(torch.zeros(5))):
            model.model.rotary_emb.inv_freq = chosen.clone()
            dts.load_model(model, reference.name_or_path)
            assert torch.equal(model.model.rotary_emb.inv_freq, chosen)
    assert not caplog.messages


def test_a_buffer_that_the_script_has_filled_with_nan_is_no_sign_of_to_empty(tmp_path, caplog):
    model = Resettable()
    dts.save_model(model, tmp_path)
    model.scale.fill_(torch.nan)
    dts.load_model(model, tmp_path)
    assert model.scale.isnan().all() and not caplog.messages


def test_a_plain_module_rebuilds_a_buffer_with_reset_parameters(tmp_path, caplog):
    dts.save_model(Resettable(), tmp_path)
    for prepare in (lambda model: model, lambda model: emptied(model, zeros), lambda model: emptied(model, pointers)):
        with torch.device("meta"):
            model = Resettable()
        dts.load_model(prepare(model), tmp_path)
        assert torch.equal(model.scale, torch.arange(1.0, 65.0))
    assert not caplog.messages


def test_a_buffer_that_cannot_be_rebuilt_is_named(tmp_path, caplog):
    dts.save_model(Scaled(), tmp_path)
    dts.load_model(Scaled(), tmp_path)
    assert not caplog.messages
    with torch.device("meta"):
        model, second, third = Scaled(), Scaled(), Scaled()

    model.register_buffer("positions", torch.arange(9, device="meta"), persistent=False)
    with pytest.raises(dts.MismatchError, match=r"values for scale, positions.*reset_parameters.*strict=False"):
        dts.load_model(model, tmp_path)
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))

    model.positions = torch.arange(9)
    dts.load_model(model, tmp_path, strict=False)
    assert model.scale.isnan().all() and model.positions.tolist() == list(range(9))
    assert said("values for scale. They are now NaN", caplog.messages)

    dts.load_model(emptied(second, zeros), tmp_path)
    dts.load_model(emptied(third, pointers), tmp_path)
    assert len(said("no values for scale, and the model looks as it does after to_empty()", caplog.messages)) == 2


def test_what_only_a_constructor_knows_comes_from_building_the_model_again(tmp_path, caplog):
    reference = RemoteCode(PretrainedConfig())
    reference.save_pretrained(tmp_path)
    model = on_meta(reference)

    dts.load_model(model, tmp_path)

    assert_same_buffers(model, reference)
    assert model.body.offsets.tolist() == [0, 2, 4]
    assert not nn.Linear(2, 2).weight.is_meta and not caplog.messages


def test_a_diffusers_model_is_built_again_for_its_position_table(tmp_path, caplog):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 4, "num_layers": 1, "sample_size": 4, "in_channels": 2}
    reference = diffusers.DiTTransformer2DModel(**sizes, num_embeds_ada_norm=5)
    dts.save_model(reference, tmp_path)
    with torch.device("meta"):
        model = diffusers.DiTTransformer2DModel.from_config(reference.config)
    assert model.pos_embed.pos_embed.is_meta
    caplog.clear()  # of what diffusers' imports have said

    dts.load_model(model, tmp_path)

    assert_same_buffers(model, reference)
    assert not caplog.messages


def test_load_hooks_see_the_rebuilt_buffers_and_have_the_last_word(tmp_path):
    dts.save_model(Resettable(), tmp_path)
    with torch.device("meta"):
        model, adapting = Resettable(), Resettable()

    def double(module, _):
        module.scale.mul_(2)

    model.register_load_state_dict_post_hook(double)
    adapting.register_load_state_dict_pre_hook(lambda module, *_: module.scale.fill_(3))
    dts.load_model(model, tmp_path)
    dts.load_model(adapting, tmp_path)

    assert torch.equal(model.scale, 2 * torch.arange(1.0, 65.0))
    assert adapting.scale.eq(3).all()
