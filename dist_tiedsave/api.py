"""Weights alone: save_model, load_model, save_file and load_file."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from dist_tiedsave.compat.safetensors import read_tensors
from dist_tiedsave.core.errors import UsageError, our_errors
from dist_tiedsave.core.options import DEFAULT_SHARD_SIZE, DEFAULT_TIMEOUT, Options
from dist_tiedsave.core.plan import Plan, make_plan
from dist_tiedsave.core.routes import Routes
from dist_tiedsave.core.tensors import torch_dtype
from dist_tiedsave.format.header import TIES_KEY, ties_in
from dist_tiedsave.pipeline.export.one_model import export
from dist_tiedsave.pipeline.export.weights import loose_tensors
from dist_tiedsave.pipeline.load.load_weights import load_weights
from dist_tiedsave.pipeline.save.background import wait_for_all
from dist_tiedsave.pipeline.save.contents import Report
from dist_tiedsave.pipeline.save.tensor_files import write_files
from dist_tiedsave.storage import disk, local
from dist_tiedsave.storage.records import read_header
from dist_tiedsave.storage.stores.retry_deadline import RETRY_DEADLINE
from dist_tiedsave.transfer.cpu_memory import wait_for_devices
from dist_tiedsave.transfer.team import Team

PathLike = str | os.PathLike[str]


class Loaded(NamedTuple):
    """What `strict=False` let pass."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def save_model(
    model: nn.Module,
    path: PathLike,
    *,
    state_dict: Mapping[str, object] | None = None,
    dtype: torch.dtype | None = None,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    ties: str = "once",
    writers: int | str = "auto",
    trainable_only: bool = False,
    merge: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    progress: bool | None = None,
) -> Report:
    """Exports a module, wrapped or bare, as a folder that the stock loader opens.

    With `merge`, a PEFT model is written as its base with the active adapters merged in. The live model stays as it is.
    Collective if the weights are sharded. Otherwise rank 0 saves alone, and the others do nothing.
    """
    options = Options(max_shard_size, ties, writers, trainable_only, timeout, progress, dtype, merge=merge)
    return export(model, disk.as_path(path), options, state_dict)


def load_model(model: nn.Module, path: PathLike, *, strict: bool = True, timeout: float = DEFAULT_TIMEOUT) -> Loaded:
    """Fills a live model in place, sharded or not, from a hub id, or any folder or file that the command line reads.

    A model on the meta device is given memory, and its non-persistent buffers are rebuilt.
    Collective. Only rank 0 needs to see the files. A refused load leaves the model as it was.
    """
    done = load_weights(model, path, strict=strict, timeout=Options(timeout=timeout).timeout)
    return Loaded(done.missing, done.unexpected)


def save_file(
    tensors: Mapping[str, torch.Tensor],
    filename: PathLike,
    metadata: Mapping[str, str] | None = None,
    *,
    ties: str = "once",
) -> None:
    """As safetensors.torch.save_file, for tensors with any sharing. Local to the calling process."""
    target, metadata = disk.as_path(filename), metadata or {}
    if not all(isinstance(text, str) for item in metadata.items() for text in item):
        raise UsageError("metadata= must map text to text.")
    wait_for_all()
    RETRY_DEADLINE.begin(DEFAULT_TIMEOUT)
    with our_errors():
        if disk.is_folder(target):
            raise UsageError(f"{target} is a folder. Give the path of a file, or use save_model.")
        metadata = {key: value for key, value in metadata.items() if key != TIES_KEY}
        plan = make_plan([replace(loose_tensors(tensors, Options(ties=ties)), metadata=metadata, splittable=False)], 0)
        with disk.replacing(target) as staged:
            _write_one_file(plan, staged)


def _write_one_file(plan: Plan, path: Path) -> None:
    wait_for_devices(plan.sources())
    one_file = Plan(plan.sets, (replace(plan.files[0], name=path.name),))
    write_files(Team(), one_file, Routes((0,), {}, ()), path.parent, int)


def load_file(
    filename: PathLike, device: str | int | torch.device = "cpu", *, backend: str = "mmap"
) -> dict[str, torch.Tensor]:
    """As safetensors.torch.load_file. The names of one tensor come back as one tensor. Local."""
    source = disk.as_path(filename)
    place = device if isinstance(device, int) else str(device)
    with our_errors():
        stored, metadata = read_header(source, source.name)
        for tensor in stored.values():
            torch_dtype(tensor.dtype)  # the library would fail on a dtype that this torch lacks, and not say why
        with local.copy_of(source) as real_path:
            tensors = read_tensors(real_path, stored, place, backend)
        return tensors | {alias: tensors[kept] for alias, kept in ties_in(metadata, stored, source).items()}
