"""The names on disk are kept from one save to the next. The oracle is the same save after they are forgotten."""

import gc
import json
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM

import dist_tiedsave as dts
from dist_tiedsave.engines.model import DescribedModel
from dist_tiedsave.layouts import kept
from tests.support.models import assert_same, digests, llama, weights


def train(model):
    for param in model.parameters():
        param.data = param.data + 1


def untie(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + 1)


def say_untied(model):
    model.config.tie_word_embeddings = False


def leave_out(model):
    model._keys_to_ignore_on_save = ["model.norm.weight"]


def grow(model):
    model.resize_token_embeddings(50, mean_resizing=False)


def set_temperature(model):
    model.generation_config = type(model.generation_config)(do_sample=True, temperature=0.5)


def add_buffer(model):
    model.register_buffer("count", torch.ones(1))


@pytest.mark.parametrize(
    ("change", "skeletons"),
    [(train, 0), (set_temperature, 0), (untie, 1), (say_untied, 1), (leave_out, 1), (grow, 1), (add_buffer, 1)],
)
def test_a_change_of_the_model_reaches_the_next_save(tmp_path, monkeypatch, change, skeletons):
    kept._KEPT.clear()
    model, made, stock = llama(0), [], DescribedModel.skeleton
    dts.save_model(model, tmp_path / "first")
    change(model)
    monkeypatch.setattr(DescribedModel, "skeleton", lambda self: made.append(True) or stock(self))
    dts.save_model(model, tmp_path / "kept")
    assert len(made) == skeletons
    kept._KEPT.clear()
    dts.save_model(model, tmp_path / "new")

    assert digests(tmp_path / "kept") == digests(tmp_path / "new")
    for name in ("config.json", "generation_config.json"):
        assert json.loads((tmp_path / "kept" / name).read_text()) == json.loads((tmp_path / "new" / name).read_text())
    if change is train:
        assert_same(weights(AutoModelForCausalLM.from_pretrained(tmp_path / "kept")), weights(model))


def test_what_is_kept_does_not_keep_the_model_alive(tmp_path):
    model = llama(0)
    dts.save_model(model, tmp_path)
    alive = [weakref.ref(model), weakref.ref(model.lm_head.weight.untyped_storage())]
    del model
    gc.collect()
    assert kept._KEPT
    assert [reference() for reference in alive] == [None, None]
