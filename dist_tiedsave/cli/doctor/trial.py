"""A tiny tied model that is trained, saved, resumed and compared, through the public API alone."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import dist_tiedsave as dts
from dist_tiedsave.cli.doctor.diagnosis import Speed
from dist_tiedsave.storage import local

# Primes, so that the shards are uneven on any usual number of ranks.
_VOCABULARY, _WIDTH = 1031, 37
_SPEED_FILES = 8


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    """Collective."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    own = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return own.detach().to("cpu", copy=True)


class _TiedModel(nn.Module):
    """Its rows are sharded over the ranks as FSDP2 would shard them. FSDP2 itself needs a GPU in older torch."""

    def __init__(self, device: torch.device, mesh: DeviceMesh | None) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)

        def parameter(*shape: int) -> nn.Parameter:
            values = torch.randn(shape, generator=generator).to(device)
            return nn.Parameter(values if mesh is None else distribute_tensor(values, mesh, [Shard(0)]))

        self.embedding = parameter(_VOCABULARY, _WIDTH)
        self.mix = parameter(_WIDTH, _WIDTH)
        self.head = self.embedding

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = (_whole(self.embedding)[tokens] @ _whole(self.mix)).tanh()
        return nn.functional.cross_entropy(hidden @ _whole(self.head).T, tokens)


class Trial:
    """Every method is collective.

    Only the constructor uses the job's process group. NCCL ends the process when a collective fails, and that must
    not happen while there are files to delete.
    """

    def __init__(self, device: torch.device, timeout: float) -> None:
        self._device, self._timeout = device, timeout
        self._accelerator: Any = Accelerator(cpu=device.type == "cpu")
        self._mesh = init_device_mesh(device.type, (dist.get_world_size(),)) if dist.is_initialized() else None
        # evaluation_mode keeps Accelerate from wrapping the sharded model in DDP.
        model = _TiedModel(device, self._mesh)
        self._model = self._accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
        self._optimizer = self._accelerator.prepare(torch.optim.AdamW(self._model.parameters(), lr=0.01))
        # The gradients are kept, so that later steps need no collective.
        self._model(torch.arange(_VOCABULARY, device=device)).backward()
        self._optimizer.step()
        self._weights = {name: _own_copy(_whole(param)) for name, param in self._model.named_parameters()}
        torch.manual_seed(self._accelerator.process_index)
        self._state = self._own_state()

    def save(self, folder: Path, *, background: bool) -> None:
        """Saves and then trains on. A background save must not be affected, and a resume has to undo it."""
        with dts.register(self._accelerator, background=background, timeout=self._timeout):
            self._accelerator.save_state(str(folder))
            self._optimizer.step()
            for device in ("cpu", self._device):
                torch.rand(1, device=device)
        if self._accelerator.is_main_process:
            with local.copy_of(folder / "model.safetensors") as real_path:
                stored = safetensors.torch.load_file(real_path)
            _require_equal(stored, self._weights, "The weights that safetensors reads differ from the model's")

    def resume(self, folder: Path) -> None:
        with dts.register(self._accelerator, timeout=self._timeout):
            self._accelerator.load_state(str(folder))
        _require_equal(self._own_state(), self._state, "The resumed state differs from what was saved")
        if self._model.head is not self._model.embedding:
            raise dts.TiedSaveError("The resumed model's head is no longer tied to its embedding.")

    def write_speed(self, folder: Path, nbytes: int) -> Speed:
        """Exports about `nbytes` of random weights, in several files so that several ranks can write."""
        count = max(1, nbytes // _SPEED_FILES // torch.float32.itemsize)
        model = nn.ParameterList(self._noise(count) for _ in range(_SPEED_FILES))
        file_size = count * torch.float32.itemsize
        report = dts.save_model(model, folder, max_shard_size=file_size, timeout=self._timeout, progress=False)
        return Speed(report.bytes, report.seconds)

    def _noise(self, count: int) -> torch.Tensor:
        if self._mesh is None:
            return torch.rand(count, device=self._device)
        own_count = -(-count // self._mesh.size())
        return DTensor.from_local(torch.rand(own_count, device=self._device), self._mesh, [Shard(0)])

    def _own_state(self) -> dict[str, torch.Tensor]:
        state = {"the CPU's RNG state": torch.get_rng_state()}
        if self._device.type == "cuda":
            state["the GPU's RNG state"] = torch.cuda.get_rng_state(self._device)
        for name, param in self._model.named_parameters():
            state[name] = _own_copy(param)
            for key, value in self._optimizer.state[param].items():
                state[f"{key} of {name}"] = _own_copy(value)
        return state


def _require_equal(found: dict[str, torch.Tensor], expected: dict[str, torch.Tensor], problem: str) -> None:
    wrong = found.keys() ^ expected.keys()
    wrong |= {name for name in found.keys() & expected.keys() if not torch.equal(found[name], expected[name])}
    if wrong:
        raise dts.TiedSaveError(f"{problem}: {', '.join(sorted(wrong))}.")
