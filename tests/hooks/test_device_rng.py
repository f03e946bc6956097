"""Each rank gets its own CUDA generator back. There is no GPU here, so a list of tensors stands in for the devices."""

import pytest
import torch

from dist_tiedsave.hooks.device_rng import note_device, restore_own_generator


@pytest.fixture
def devices(monkeypatch):
    class Devices:
        current, restored = 0, None

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: Devices.current)
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state: setattr(Devices, "restored", state.item()))
    return Devices


@pytest.mark.parametrize(("is_noted", "device", "expected"), [(True, 2, 102), (False, 1, 101)])
def test_a_rank_on_another_device_gets_the_generator_that_it_used(tmp_path, devices, is_noted, device, expected):
    path, rank = tmp_path / "rng", 5
    torch.save({"cuda": [torch.tensor(100 + number) for number in range(4)]}, path)
    devices.current = device
    if is_noted:
        note_device(path)
    devices.current = 5
    restore_own_generator(path, "cuda", rank)
    assert devices.restored == expected
