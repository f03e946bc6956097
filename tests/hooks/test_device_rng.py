"""Each rank gets its devices' generators back. There is no GPU here, so a list of tensors stands in for them."""

import types

import pytest
import torch

import dist_tiedsave as dts
from dist_tiedsave.hooks.device_rng import note_device, restore_own_generator


def state(number):
    return torch.tensor([number], dtype=torch.uint8)


class Devices:
    """What torch's module for a kind of device offers."""

    def __init__(self):
        self.current, self.states = 0, [state(100 + number) for number in range(6)]

    def stand_in_for(self, kind, monkeypatch):
        if not hasattr(torch, kind):
            monkeypatch.setattr(torch, kind, types.SimpleNamespace(), raising=False)
        functions = {
            "is_initialized": lambda: True,
            "is_available": lambda: True,
            "device_count": lambda: len(self.states),
            "current_device": lambda: self.current,
            "get_rng_state": lambda number=None: self.states[self.current if number is None else number],
            "set_rng_state": lambda new, number=None: self.set(self.current if number is None else number, new),
        }
        for name, function in functions.items():
            monkeypatch.setattr(getattr(torch, kind), name, function, raising=False)
        return self

    def set(self, number, new):
        self.states[number] = new


@pytest.mark.parametrize(("is_noted", "device", "expected"), [(True, 2, 102), (False, 1, 101)])
def test_a_rank_on_another_device_gets_the_generator_that_it_used(tmp_path, monkeypatch, is_noted, device, expected):
    devices, path, rank = Devices().stand_in_for("cuda", monkeypatch), tmp_path / "rng", 5
    torch.save({"cuda": devices.states[:4]}, path)
    devices.current = device
    if is_noted:
        note_device(path)
    devices.current = 5
    restore_own_generator(path, "cuda", rank)
    assert devices.states[5] == expected


def test_a_device_that_trainer_leaves_out_gets_its_generator_too(tmp_path, monkeypatch):
    devices, path = Devices().stand_in_for("cuda", monkeypatch), tmp_path / "rng"
    torch.save({"cuda": devices.states[0]}, path)
    note_device(path)
    devices.states = [state(0)] * 6
    restore_own_generator(path, "cuda", 0)
    assert devices.states == Devices().states


@pytest.mark.parametrize("kind", ["xpu", "npu"])
def test_a_checkpointer_restores_every_device_of_any_kind(tmp_path, monkeypatch, kind):
    checkpointer = dts.Checkpointer(tmp_path, {"model": torch.nn.Linear(1, 1)})
    devices = Devices().stand_in_for(kind, monkeypatch)
    checkpointer.save(1)
    devices.states = [state(0)] * 6
    checkpointer.resume()
    assert devices.states == Devices().states
