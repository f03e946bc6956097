"""A warm start gives every transformers architecture the weights and buffers that from_pretrained gives it."""

import copy

import pytest
import torch
import transformers

import dist_tiedsave as dts
from tests.support import models
from tests.sweep import tiny

pytestmark = pytest.mark.sweep

ARCHITECTURES = tiny.architectures()


def tensors_of(model):
    found = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {name: value.detach() for name, value in found}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_warm_start_equals_from_pretrained(name, tmp_path, caplog):
    cls = getattr(transformers, name)
    try:
        built = tiny.build(name, tiny.tiny_config(name, ARCHITECTURES[name]), 0)
        built.save_pretrained(tmp_path)
        stock = models.stock_model(cls, tmp_path)
    except Exception as error:
        pytest.skip(f"stock cannot build, save or load a tiny one: {type(error).__name__}")

    for after_to_empty in (False, True):
        with torch.device("meta"):
            model = cls(copy.deepcopy(stock.config)).float()
        if after_to_empty:
            model.to_empty(device="cpu").tie_weights()
            for value in tensors_of(model).values():
                value.data.zero_()

        dts.load_model(model, tmp_path)

        torch.testing.assert_close(tensors_of(model), tensors_of(stock), rtol=0, atol=0, check_dtype=False)
        assert not [record.getMessage() for record in caplog.records if record.name == "dist_tiedsave"]
