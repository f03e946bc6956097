"""A file from a newer stack may hold what this torch or this safetensors cannot read."""

import pytest
import safetensors
import safetensors.torch
import torch
from torch import nn

import dist_tiedsave as dts
from dist_tiedsave.compat.base import at_least
from tests.support.models import assert_same, weights


def test_a_dtype_that_torch_lacks_is_refused_before_anything_is_loaded(tmp_path, monkeypatch):
    file, model = tmp_path / "model.safetensors", nn.Linear(2, 2)
    safetensors.torch.save_file({"weight": torch.ones(2, 2), "bias": torch.ones(2).to(torch.float8_e4m3fn)}, file)
    file.write_bytes(file.read_bytes().replace(b'"F8_E4M3"', b'"F8_E8M0"'))
    monkeypatch.delattr(torch, "float8_e8m0fnu", raising=False)  # as in torch 2.6
    before = weights(model)
    for load in (lambda: dts.load_model(model, file), lambda: dts.load_file(file)):
        with pytest.raises(dts.UnsupportedError, match=r"torch \S+ has no dtype float8_e8m0fnu. Upgrade torch"):
            load()
    assert_same(weights(model), before)


@pytest.mark.skipif(at_least("safetensors", "0.5"), reason="this safetensors may be able to")
def test_what_an_old_safetensors_cannot_do_is_said(tmp_path):
    file = tmp_path / "x.safetensors"
    dts.save_file({"z": torch.ones(2, dtype=torch.complex64)}, file)
    with pytest.raises(dts.UnsupportedError, match=f"safetensors {safetensors.__version__} cannot read .*complex64"):
        dts.load_file(file)
    with pytest.raises(dts.UnsupportedError, match=r"has no backend 'pread'. Leave out backend="):
        dts.load_file(file, backend="pread")
