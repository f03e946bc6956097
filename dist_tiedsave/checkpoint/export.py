"""Weights alone: save_model, load_model, save_file and load_file."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import safetensors
import torch
from torch import nn

from dist_tiedsave.checkpoint import background
from dist_tiedsave.checkpoint.afterwards import copy_and_prune
from dist_tiedsave.checkpoint.contents import Contents, Report
from dist_tiedsave.checkpoint.draft import Draft
from dist_tiedsave.checkpoint.load import Filling, loading, match_model, stems_in
from dist_tiedsave.checkpoint.opened import open_checkpoint
from dist_tiedsave.checkpoint.save import save, write_files
from dist_tiedsave.checkpoint.weights import UNLISTED, arrange, choose_weights, loose_tensors
from dist_tiedsave.core.errors import DamagedError, UnsupportedError, UsageError, our_errors
from dist_tiedsave.core.options import DEFAULT_SHARD_SIZE, DEFAULT_TIMEOUT, Options
from dist_tiedsave.core.plan import Plan, make_plan
from dist_tiedsave.core.routes import Routes
from dist_tiedsave.engines.dtensor import is_dtensor
from dist_tiedsave.engines.model import describe, is_sharded
from dist_tiedsave.layouts import layout_for
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import Folder
from dist_tiedsave.storage.header import TIES_KEY, read_header, ties_in
from dist_tiedsave.transfer.host import wait_for_devices
from dist_tiedsave.transfer.store import Excuse, world
from dist_tiedsave.transfer.team import ExcusedError, Team, meet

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
    """
    rank, size = world()
    writes = (leads_node or rank == 0) if writes is None else writes
    sharded = size > 1 and is_sharded(model)
    gathered = state_dict is not None and not (
        isinstance(state_dict, Mapping) and any(map(is_dtensor, state_dict.values()))
    )
    excuse = Excuse(path.name) if sharded else None
    if gathered and not writes:
        return Report()
    if gathered and excuse:
        excuse.give()
    try:
        with our_errors():
            described = describe(model)
            weights = choose_weights(described, options, state_dict)
    except Exception:
        with meet("save_model", path.name, options.timeout, alone=gathered or not sharded):
            raise
    if described.parallelism and state_dict is None:
        raise UnsupportedError(
            f"This model runs under {described.parallelism}, where ranks hold different tensors, so it cannot be "
            "exported from its pieces. Pass a gathered state_dict=, or use save_state, which keeps the engine's files."
        )
    alone = size == 1 or not weights.is_sharded
    if alone and not writes:
        return Report()

    def compose(draft: Draft) -> Contents:
        contents = arrange(draft.team, weights, options)
        contents.before += [add_files] if add_files else []
        return contents

    def then(team: Team) -> None:
        copy_and_prune(team, path, options.timeout, leads_node)

    try:
        return save("save_model", path, options, compose, alone=alone, excuse=excuse if rank else None, then=then)
    except ExcusedError:
        return Report()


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
            raise UsageError(f"{source} is not the one safetensors file that this model needs. Give its folder.")
        stems = [source.stem] if is_file else wanted

        def present(folder: Folder) -> list[str]:
            if absent := [stem for stem in stems if not folder.has_set(stem)]:
                raise DamagedError(
                    f"{folder.path} has no {absent[0]}.safetensors. If it holds another format, "
                    "convert it with `dist-tiedsave consolidate`."
                )
            return stems + [UNLISTED] * bool(folder.manifest and UNLISTED in folder.manifest.sets and not is_file)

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
    path: PathLike,
    metadata: Mapping[str, str] | None = None,
    *,
    ties: str = "once",
) -> None:
    """As safetensors.torch.save_file, for tensors with any sharing. Local to the calling process."""
    target, metadata = disk.as_path(path), metadata or {}
    if not all(isinstance(text, str) for item in metadata.items() for text in item):
        raise UsageError("metadata= must map text to text.")
    if target.is_dir():
        raise UsageError(f"{target} is a folder. Give the path of a file, or use save_model.")
    background.wait()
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


def load_file(path: PathLike, device: str | int | torch.device = "cpu") -> dict[str, torch.Tensor]:
    """As safetensors.torch.load_file. The names of one tensor come back as one tensor. Local."""
    source = disk.as_path(path)
    with our_errors():
        stored, metadata = read_header(source, source.name)
        with safetensors.safe_open(source, "pt", device if isinstance(device, int) else str(device)) as file:
            tensors = {name: file.get_tensor(name) for name in stored}
        return tensors | {alias: tensors[kept] for alias, kept in ties_in(metadata, stored, source).items()}
