"""Reads untrusted pickles, with weights_only=True and stand-ins for classes. None of their code runs."""

from __future__ import annotations

import functools
import pickle
import posixpath
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.compat.numpy import number_globals
from dist_tiedsave.core.errors import DamagedError, UnsupportedError, abbreviate
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.engines.model import describe_values
from dist_tiedsave.foreign.archives import Unbuilt, UnbuiltTensor, read_archive
from dist_tiedsave.foreign.checkpoint import Checkpoint
from dist_tiedsave.foreign.trees import weights_in
from dist_tiedsave.storage import disk, local
from dist_tiedsave.storage.records import read_index

_HARMLESS = ("deepspeed.", "argparse.Namespace")
_IF_TRUSTED = "If you trust it, load it yourself and save its state_dict() alone."
_DAMAGE_ERRORS = (pickle.UnpicklingError, RuntimeError, ValueError, KeyError, IndexError, EOFError, zipfile.BadZipFile)


class _UnknownClassError(UnsupportedError):
    pass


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
            raise _UnknownClassError(
                f"{path} is a pickle that would run {abbreviate(unknown)}, so it is not read. {_IF_TRUSTED}"
            )
        allowed = {name: type("StandIn", (Unbuilt,), {}) for name in wanted} | numbers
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
    checkpoint = Checkpoint({}, files, "torch.save")
    for file in files:
        try:
            tree = load_pickle(file)
        except _UnknownClassError:
            tree = read_archive(file)
        values, checkpoint.branches, beside = weights_in(tree, _size_of)
        if not values or not all(isinstance(name, str) for name in values):
            raise UnsupportedError(
                f"{file} does not hold a state dict.",
                remedy=_IF_TRUSTED if isinstance(tree, Unbuilt) else "Give the file that has the model's weights.",
            )
        checkpoint.tensors |= _described(values)
        checkpoint.beside = {path: functools.partial(_described, node) for path, node in beside.items()}
    return checkpoint


def _described(values: dict[Any, Any]) -> dict[str, TensorSpec]:
    return {str(name): describe_pickled(str(name), value) for name, value in values.items()}


def describe_pickled(name: str, value: object) -> TensorSpec:
    [tensor] = describe_values({name: value})
    if isinstance(value, Unbuilt):
        tensor = tensor.refused(f"is a {type(value).__name__}, and to build that would run its code", _IF_TRUSTED)
    return tensor.but(key=object())


def _size_of(value: object) -> int | None:
    if isinstance(value, torch.Tensor):
        return value.numel() * value.itemsize
    return 0 if isinstance(value, UnbuiltTensor) else None
