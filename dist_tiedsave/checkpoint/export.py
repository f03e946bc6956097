"""Weights alone: save_model, load_model, save_file and load_file."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from dist_tiedsave.checkpoint.afterwards import Aftercare
from dist_tiedsave.checkpoint.background import wait_for_all
from dist_tiedsave.checkpoint.contents import Report
from dist_tiedsave.checkpoint.draft import open_draft
from dist_tiedsave.checkpoint.formats import refuse_file, refuse_folder
from dist_tiedsave.checkpoint.load import Filling, loading, match_model, stems_in
from dist_tiedsave.checkpoint.opened import open_checkpoint
from dist_tiedsave.checkpoint.reentry import refuse_to_interrupt
from dist_tiedsave.checkpoint.save import begin_save, finish, plan_files
from dist_tiedsave.checkpoint.tensor_files import write_files
from dist_tiedsave.checkpoint.weights import UNLISTED, Weights, choose_weights, loose_tensors, model_contents
from dist_tiedsave.compat.safetensors import read_tensors
from dist_tiedsave.core.errors import DamagedError, TiedSaveError, UnsupportedError, UsageError, our_errors
from dist_tiedsave.core.options import DEFAULT_SHARD_SIZE, DEFAULT_TIMEOUT, Options
from dist_tiedsave.core.plan import Plan, make_plan
from dist_tiedsave.core.routes import Routes
from dist_tiedsave.core.tensors import torch_dtype
from dist_tiedsave.engines.dtensor import is_dtensor
from dist_tiedsave.engines.model import Model, describe, describe_values, is_sharded
from dist_tiedsave.layouts import is_peft, layout_for
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import Folder
from dist_tiedsave.storage.header import TIES_KEY, read_header, ties_in
from dist_tiedsave.transfer.host import wait_for_devices
from dist_tiedsave.transfer.solo import SoloSaves
from dist_tiedsave.transfer.store import world
from dist_tiedsave.transfer.team import Team, meet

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
    timeout: float = DEFAULT_TIMEOUT,
    progress: bool | None = None,
) -> Report:
    """Exports a module, wrapped or bare, as a folder that the stock loader opens.

    Collective if the weights are sharded. Otherwise rank 0 saves alone, and the others do nothing.
    """
    options = Options(max_shard_size, ties, writers, trainable_only, timeout, progress, dtype)
    return export(model, disk.as_path(path), options, state_dict)


def export(
    model: nn.Module,
    path: Path,
    options: Options,
    state_dict: Mapping[str, object] | None = None,
    *,
    writes: bool | None = None,
    leads_node: bool | None = None,
    add_files: Callable[[Path], None] | None = None,
) -> Report:
    """`writes` says whether this rank saves where one rank holds everything; by default rank 0 does.

    `leads_node` is given under save_on_each_node, and is true on one rank of each node.

    | this rank has                               | who saves                                              |
    |---------------------------------------------|--------------------------------------------------------|
    | whole weights, or a gathered state dict     | each rank that `writes`, alone                         |
    | shards                                      | all ranks, unless rank 0 has a gathered state dict     |
    | a pipeline's stage, or plain-tensor shards  | nobody: it is refused                                  |
    """
    refuse_to_interrupt("save_model")  # before any rank waits for rank 0
    rank, size = world()
    writes = (leads_node or rank == 0) if writes is None else writes
    sharded = size > 1 and is_sharded(model)
    gathered = state_dict is not None and not (
        isinstance(state_dict, Mapping) and any(map(is_dtensor, state_dict.values()))
    )
    solo = SoloSaves(path) if sharded else None

    def write(weights: Weights, *, alone: bool) -> Report:
        with begin_save("save_model", path, options, alone=alone) as save:
            contents = model_contents(save.team, weights, options)
            draft = open_draft(save)
            if save.team.rank == 0:
                with draft.foreign_writes() as folder:
                    if is_peft(weights.model.bare):
                        _keep_model_card(path, folder)
                    if add_files:
                        add_files(folder)
            return finish(plan_files(draft, contents), Aftercare(leads_node))

    if gathered:
        with solo.alone() if solo else nullcontext():
            return write(_weights(model, options, state_dict), alone=True) if writes else Report()
    try:
        weights = _weights(model, options, state_dict)
    except TiedSaveError:
        if solo is None:
            raise
        # The other ranks may be sound, and would wait for this one until their timeout.
        with solo.together(options.timeout) as meets, meet("save_model", path.name, options.timeout, alone=not meets):
            raise
    if solo is None or not weights.is_sharded:
        if size > 1 and weights.is_sharded:
            return write(weights, alone=False)  # a dict of DTensors, for a model that is not sharded itself
        return write(weights, alone=True) if writes else Report()
    with solo.together(options.timeout) as meets:
        return write(weights, alone=False) if meets else Report()


def _keep_model_card(path: Path, staged: Path) -> None:
    """PEFT adds to a card that is already there, and the staging folder has none."""
    if (path / "README.md").is_file():
        shutil.copyfile(path / "README.md", staged / "README.md")


def _weights(model: nn.Module, options: Options, state_dict: Mapping[str, object] | None) -> Weights:
    with our_errors():
        described = describe(model)
        _refuse_one_share(described, state_dict)
        return choose_weights(described, options, state_dict)


def _refuse_one_share(model: Model, state_dict: Mapping[str, object] | None) -> None:
    if state_dict is None and model.parallelism:
        raise UnsupportedError(
            f"This model runs under {model.parallelism}, where ranks hold different tensors, so it cannot be "
            "exported from its pieces. Gather the tensors of all ranks, and pass those as state_dict=."
        )
    if state_dict:
        model.check_gathered({tensor.name: tensor.shape for tensor in describe_values(state_dict)})


def load_model(model: nn.Module, path: PathLike, *, strict: bool = True, timeout: float = DEFAULT_TIMEOUT) -> Loaded:
    """Fills a live model in place, sharded or not, from our folder, a stock safetensors one, or one file.

    Collective. Only rank 0 needs to see the files. A refused load leaves the model as it was.
    """
    source = disk.as_path(path)
    with loading("load_model", source, Options(timeout=timeout).timeout) as team:
        described = describe(model, to_fill=True)
        layout = layout_for(described.skeleton())
        wanted = stems_in("", layout)
        is_file = team.lead(source.is_file)
        if is_file and (source.suffix != ".safetensors" or len(wanted) > 1):
            refuse_file(source)
        stems = [source.stem] if is_file else wanted

        def present(folder: Folder) -> list[str]:
            if absent := [stem for stem in stems if not folder.has_set(stem)]:
                refuse_folder(folder, absent[0])
            if folder.manifest and UNLISTED in folder.manifest.sets and not is_file:
                return [*stems, UNLISTED]
            return stems

        opened = open_checkpoint(team, source.parent if is_file else source, present)
        if isinstance(opened, DamagedError):
            raise opened
        if is_file:
            opened = replace(opened, listings={wanted[0]: opened.listings[source.stem]})
        filling = Filling()
        match_model(team, opened, filling, described, layout, strict=strict)
        filling.run(team, opened)
        return Loaded(filling.missing, filling.unexpected)


def save_file(
    tensors: Mapping[str, torch.Tensor],
    filename: PathLike | None = None,
    metadata: Mapping[str, str] | None = None,
    *,
    path: PathLike | None = None,
    ties: str = "once",
) -> None:
    """As safetensors.torch.save_file, for tensors with any sharing. Local to the calling process."""
    target, metadata = _file_named(filename, path), metadata or {}
    if not all(isinstance(text, str) for item in metadata.items() for text in item):
        raise UsageError("metadata= must map text to text.")
    if target.is_dir():
        raise UsageError(f"{target} is a folder. Give the path of a file, or use save_model.")
    wait_for_all()
    with our_errors():
        metadata = {key: value for key, value in metadata.items() if key != TIES_KEY}
        plan = make_plan([replace(loose_tensors(tensors, Options(ties=ties)), metadata=metadata, splittable=False)], 0)
        draft = target.with_name(f".tiedsave-{uuid.uuid4().hex}")
        try:
            wait_for_devices(plan.sources())
            one_file = Plan(plan.sets, (replace(plan.files[0], name=draft.name),))
            write_files(Team(), one_file, Routes((0,), {}, ()), target.parent, int)
            disk.move(draft, target)
            disk.sync(target.parent)
        finally:
            draft.unlink(missing_ok=True)


def load_file(
    filename: PathLike | None = None,
    device: str | int | torch.device = "cpu",
    *,
    backend: str = "mmap",
    path: PathLike | None = None,
) -> dict[str, torch.Tensor]:
    """As safetensors.torch.load_file. The names of one tensor come back as one tensor. Local."""
    source = _file_named(filename, path)
    place = device if isinstance(device, int) else str(device)
    with our_errors():
        stored, metadata = read_header(source, source.name)
        for tensor in stored.values():
            torch_dtype(tensor.dtype)  # the library would fail on a dtype that this torch lacks, and not say why
        tensors = read_tensors(source, stored, place, backend)
        return tensors | {alias: tensors[kept] for alias, kept in ties_in(metadata, stored, source).items()}


def _file_named(filename: PathLike | None, path: PathLike | None) -> Path:
    """`filename` is safetensors' name for the argument, and `path` is ours."""
    given = [name for name in (filename, path) if name is not None]
    if len(given) != 1:
        raise UsageError("Name the file once: as filename=, or as path=.")
    return disk.as_path(given[0])
