"""Reads untrusted pickles, with weights_only=True and inert stand-ins for the classes of known tools."""

from __future__ import annotations

import pickle
import posixpath
import zipfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.compat.numpy import number_globals
from dist_tiedsave.core.errors import DamagedError, UnsupportedError, abbreviate
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.engines.model import describe_values
from dist_tiedsave.foreign.checkpoint import Checkpoint
from dist_tiedsave.storage import disk, local
from dist_tiedsave.storage.records import read_index

_HARMLESS = ("deepspeed.", "argparse.Namespace")
_IF_TRUSTED = "If you trust it, load it yourself and save its state_dict() alone."
_NESTING_KEYS = ("state_dict", "model", "module", "model_state_dict")
_DAMAGE_ERRORS = (pickle.UnpicklingError, RuntimeError, ValueError, KeyError, IndexError, EOFError, zipfile.BadZipFile)


class Inert:
    """Takes any arguments and any state, and does nothing."""

    def __init__(self, *args: object, **_: object) -> None:
        self.args = args

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __getattr__(self, name: str) -> Any:
        state = vars(self).get("state")
        if isinstance(state, dict) and name in state:
            return state[name]
        raise AttributeError(name)


def load_pickle(path: Path, *, any_class: bool = False) -> Any:
    """Refuses a file that names an unknown class. With `any_class`, each gets a stand-in instead."""
    disk.require_file(path)
    with local.copy_of(path) as real_path:
        _refuse_other_formats(path, real_path)
        return _load(path, real_path, any_class=any_class)


def _load(path: Path, real_path: Path, *, any_class: bool) -> Any:
    try:
        is_zip = zipfile.is_zipfile(real_path)
        wanted = torch.serialization.get_unsafe_globals_in_checkpoint(real_path) if is_zip else []
        numbers = number_globals()
        wanted = [name for name in wanted if name not in numbers]
        if not any_class and (unknown := sorted(name for name in wanted if not name.startswith(_HARMLESS))):
            raise UnsupportedError(
                f"{path} is a pickle that would run {abbreviate(unknown)}, so it is not read. {_IF_TRUSTED}"
            )
        allowed = {name: type("StandIn", (Inert,), {}) for name in wanted} | numbers
        with torch.serialization.safe_globals([(value, name) for name, value in allowed.items()]):
            return torch.load(real_path, map_location="cpu", weights_only=True, mmap=is_zip)
    except _DAMAGE_ERRORS as error:
        # The format from before zip archives shows only while it is loaded what it would run.
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise UnsupportedError(
                f"{path} is a pickle that would run code, so it is not read. {_IF_TRUSTED}"
            ) from error
        raise DamagedError(
            f"{path} is truncated, or is not a PyTorch file of plain tensors ({type(error).__name__}). Copy it again."
        ) from error


def _refuse_other_formats(path: Path, real_path: Path) -> None:
    """Many tools call their files .bin or .pt. Those of torch.save begin as a zip archive or a pickle does."""
    with disk.open_file(real_path) as file:
        start = file.read(2)
    if any(start) and not start.startswith((b"P", b"\x80")):
        raise UnsupportedError(f"{path} was not written by torch.save. It is in another format, which is not read.")
    if zipfile.is_zipfile(real_path):
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(real_path) as archive:
            names = {posixpath.basename(name) for name in archive.namelist()}
            if "constants.pkl" in names or "data.pkl" not in names:
                raise UnsupportedError(f"{path} is TorchScript or another archive, not a state dict. {_IF_TRUSTED}")


def read_pickles(path: Path) -> Checkpoint:
    """Reads a state dict in one file, or in the shards that an index lists."""
    files = [path]
    if path.suffix == ".json":
        files = [path.parent / name for name in sorted(set(read_index(path).values()))]
    tensors: dict[str, TensorSpec] = {}
    for file in files:
        values = _innermost(load_pickle(file))
        if not isinstance(values, dict) or not any(isinstance(value, torch.Tensor) for value in values.values()):
            raise UnsupportedError(f"{file} does not hold a state dict. Give the file that has the model's weights.")
        tensors |= {tensor.name: replace(tensor, key=object()) for tensor in describe_values(values)}
    return Checkpoint(tensors, files, "torch.save")


def _innermost(values: Any) -> Any:
    """Scripts often save a state dict inside another dict, beside an optimizer's."""
    if isinstance(values, dict):
        for key in _NESTING_KEYS:
            if isinstance(values.get(key), dict):
                return _innermost(values[key])
    return values
