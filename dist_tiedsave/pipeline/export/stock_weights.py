"""The last fallback: stock code writes the weights into our staging folder, and we check them before the commit."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from dist_tiedsave.compat.base import VersionError
from dist_tiedsave.core.errors import TiedSaveError, UnsupportedError, abbreviate
from dist_tiedsave.core.log import warn_once
from dist_tiedsave.core.names import ADAPTER
from dist_tiedsave.core.options import Options
from dist_tiedsave.core.stored import Listing, Stored
from dist_tiedsave.core.ties import find_ties
from dist_tiedsave.engines.model import DescribedModel, describe, is_sharded
from dist_tiedsave.format.engine_files import ENGINES_WEIGHTS
from dist_tiedsave.hosts import is_other_state
from dist_tiedsave.layouts import layout_for
from dist_tiedsave.pipeline.save.after_commit import AfterCommit
from dist_tiedsave.pipeline.save.contents import Contents
from dist_tiedsave.pipeline.save.phases import begin_save, finish, plan_files
from dist_tiedsave.pipeline.save.staged_save import StagedSave, begin_staging
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import Folder

Shape = tuple[int, ...]

_WEIGHT_FILES = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt)")


@dataclass(frozen=True)
class _Needed:
    """One tensor, which may be stored under any of its names."""

    names: tuple[str, ...]
    # None where ranks hold parts of it and nothing tells the whole shape.
    shape: Shape | None
    # The stock code may store it as several plain tensors, under names that it makes up.
    is_packed: bool


def fall_back_to_stock(
    error: TiedSaveError, model: nn.Module, path: Path, options: Options, write: Callable[[Path], None], *, writes: bool
) -> None:
    """After an export has raised `error`, commits what the stock code `write`s into the folder that it is given.

    Raises `error` if the stock code could do no better. Collective if the model is sharded; otherwise only a rank
    that `writes` does anything.
    """
    if isinstance(error, VersionError):
        raise error
    described = None
    with suppress(Exception):
        described = describe(model)
    if described is None:
        reason = f"describing the model raised {error}"
    elif isinstance(error, UnsupportedError):
        reason = f"it uses {described.parallelism}" if described.parallelism else error.cause
    else:
        raise error
    alone = not (is_sharded(model) or (described and described.any_parallelism))
    if alone and not writes:
        return

    with begin_save("save_model", path, options, alone=alone) as save:
        if save.team.rank == 0:
            warn_once(f"save_model leaves the weights to the stock code, because {reason}.")
        staged = begin_staging(save)
        with staged.foreign_writes() as folder:
            write(folder)
        check_stock_weights(staged, {"model": described}, reason)
        finish(plan_files(staged, Contents()), AfterCommit())


def check_stock_weights(staged: StagedSave, models: Mapping[str, DescribedModel | None], reason: str) -> None:
    """Raises unless the staging folder has all weights. `models` are by stem, and None if not described. Collective."""
    needed_by_rank = staged.team.gather({stem: _needed(model) for stem, model in models.items()})

    def check() -> None:
        names = disk.files_under(staged.folder)
        has_engines_files = any(ENGINES_WEIGHTS.fullmatch(name) for name in names)
        for stem, model in models.items():
            needed = list(dict.fromkeys(need for needs in needed_by_rank for need in needs[stem]))
            files = [name for name in names if _holds(stem, name)]
            if files:
                fault = _fault(_shapes(staged.folder, files), needed, model, is_adapter=files[0].startswith(ADAPTER))
            else:
                fault = _fault_of_own_format(staged.folder, names)
            if fault is None:
                continue
            if not has_engines_files:
                raise UnsupportedError(
                    f"The weights were left to the stock code, because {reason}, and {fault}. Nothing was saved or "
                    "deleted. Turn off save_only_model, so that the engine's own files are kept, or gather the "
                    "weights and pass them to save_model as state_dict=."
                )
            if files:
                warn_once(f"Only the engine's own files hold the weights: in the stock export beside them, {fault}.")
                for name in files + [name for name in names if name.endswith(".index.json")]:
                    disk.delete(staged.folder / name)

    staged.team.lead(check)


def _needed(model: DescribedModel | None) -> list[_Needed]:
    if model is None:
        return []
    return [
        _Needed(
            tuple(tensor.name for tensor in tie),
            None if model.any_parallelism else tie[0].shape,
            bool(tie[0].problem) and not model.parallelism,
        )
        for tie in find_ties(model.tensors.values())
        if tie[0].is_parameter and tie[0].numel
    ]


def _holds(stem: str, name: str) -> bool:
    stems = f"{stem}|pytorch_{stem}" + (f"|{ADAPTER}" if stem == "model" else "")
    return bool(re.fullmatch(rf"({stems})(-\d+-of-\d+)?\.(safetensors|bin)", name))


def _shapes(folder: Path, files: list[str]) -> dict[str, Shape]:
    tensors = Folder(folder).listing_of([name for name in files if name.endswith(".safetensors")]).tensors
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    for name in (name for name in files if name.endswith(".bin")):
        # This process has just written the file, so its pickle is trusted.
        values = torch.load(disk.real_path(folder / name), map_location="cpu", mmap=True, weights_only=False)
        shapes |= {key: tuple(value.shape) for key, value in values.items() if isinstance(value, torch.Tensor)}
    return shapes


def _fault(
    shapes: Mapping[str, Shape], needed: list[_Needed], model: DescribedModel | None, *, is_adapter: bool
) -> str | None:
    if not shapes:
        return "it wrote no tensors"
    meant_empty = {name for name, tensor in model.tensors.items() if not tensor.numel} if model else set()
    if empty := [name for name, shape in shapes.items() if shape == (0,) and name not in meant_empty]:
        return f"it wrote placeholders for {abbreviate(empty, 3)}"
    if model:
        try:
            model.check_gathered(shapes)
        except UnsupportedError as error:
            return f"it wrote what is not the whole model ({error.cause})"
    if is_adapter:
        return None  # only PEFT knows which tensors an adapter has
    missing = [need for need in needed if not _is_stored(need, shapes)]
    if missing and model:
        converted = _converted_or_optional(shapes, model)
        missing = [need for need in missing if not converted.intersection(need.names)]
    return f"it did not write the whole of {abbreviate((need.names[0] for need in missing), 3)}" if missing else None


def _is_stored(need: _Needed, shapes: Mapping[str, Shape]) -> bool:
    if need.is_packed:
        owners = tuple(name.rpartition(".")[0] for name in need.names)
        return any(name.startswith(owners) for name in shapes)
    return any(name in shapes and need.shape in (None, shapes[name]) for name in need.names)


def _converted_or_optional(shapes: Mapping[str, Shape], model: DescribedModel) -> set[str]:
    """The live names that files hold under other names, or need not hold."""
    listing = Listing({name: Stored(name, "float32", shape, "", 0) for name, shape in shapes.items()})
    with suppress(Exception):  # a layout that cannot answer may be why the stock code was called
        matched = layout_for(model.skeleton()).match({"model": listing}, model.tensors)
        return {name for name in matched.sources if name not in shapes} | set(matched.optional)
    return set()


def _fault_of_own_format(folder: Path, names: list[str]) -> str | None:
    """A subclass or a hook may write the weights in its own way. All that can be told is whether there are any."""
    files = [n for n in names if _WEIGHT_FILES.fullmatch(n) and not is_other_state(n)]
    if not files:
        return "it wrote none"
    for name in (name for name in files if name.endswith(".safetensors")):
        if fault := _fault(_shapes(folder, [name]), [], None, is_adapter=False):
            return f"{fault} in {name}"
    return None
