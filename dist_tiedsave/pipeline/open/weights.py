"""Opens the weights at a path for one model, or says what the path holds in their place."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from dist_tiedsave.core.errors import DamagedError, MismatchError, TiedSaveError, UsageError, abbreviate
from dist_tiedsave.core.log import warn_once
from dist_tiedsave.core.names import ADAPTER, DIFFUSION, belongs_to, stem_of_file
from dist_tiedsave.foreign.checkpoint import Checkpoint
from dist_tiedsave.foreign.detect import WeightSource, find_sources, verls_roles_in
from dist_tiedsave.foreign.read import read_source
from dist_tiedsave.layouts.plain import Layout
from dist_tiedsave.pipeline.export.weights import UNLISTED
from dist_tiedsave.pipeline.open.pieces_reader import Pieces, PiecesReader, open_pieces, tensor_set
from dist_tiedsave.pipeline.open.reader import CheckpointReader, Unusable, first_failure, open_checkpoint
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import Folder, open_folder
from dist_tiedsave.transfer.team import Team


def open_weights(team: Team, source: Path, layout: Layout) -> CheckpointReader:
    """Opens safetensors where there are any, and otherwise any format that the command line reads. Collective."""
    wanted = layout.stems()
    is_file = team.lead(lambda: disk.is_file(source))
    if other := team.lead(lambda: _in_another_format(source, layout)):
        return _open_other(team, other, layout)
    # An index stands for its shards, and so picks one variant among several.
    named = (source.stem if source.suffix == ".safetensors" else stem_of_file(source.name)) or ""
    if is_file and (not named or len(wanted) > 1):
        raise UsageError(f"{source} is not a file with all the weights of this model. Give its folder.")

    def present(folder: Folder) -> list[str]:
        stems = [named] if is_file else _stems_to_open(folder, layout)
        if absent := [stem for stem in stems if not folder.has_set(stem)]:
            _refuse_folder(folder, absent[0])
        if folder.manifest and UNLISTED in folder.manifest.sets and not is_file:
            return [*stems, UNLISTED]
        return stems

    opened = open_checkpoint(team, source.parent if is_file else source, present)
    if is_file:
        return replace(opened, listings={wanted[0]: opened.listings[named]})
    return opened


def open_engines_copy(team: Team, source: Path, opened: CheckpointReader, layout: Layout) -> CheckpointReader | None:
    """Opens an engine's own files beside the weights that stock code saved, since those weights tend to be broken.

    `opened` has no manifest. Returns None if there are none that can be read. Collective.
    """
    others = team.lead(lambda: [found for found in _sources_at(source) if found.kind != "safetensors"])
    unopened = others[1:] if isinstance(opened, PiecesReader) else others
    other = next((found for found in unopened if found.is_engines), None)
    if other is None:
        return None
    result = open_pieces(team, other.root, lambda: _read(other, layout))
    return None if isinstance(result, Unusable) else result[0]


def _in_another_format(path: Path, layout: Layout) -> WeightSource | None:
    if disk.is_folder(path):
        folder = open_folder(path)
        if all(map(folder.has_set, _stems_to_open(folder, layout))):
            return None
    return next((found for found in _sources_at(path) if found.kind != "safetensors"), None)


def _sources_at(path: Path) -> list[WeightSource]:
    """Where there are none, the caller can say better than the command line what this model needs."""
    with suppress(TiedSaveError):
        return find_sources(path)
    return []


def _open_other(team: Team, source: WeightSource, layout: Layout) -> CheckpointReader:
    result = open_pieces(team, source.root, lambda: _read(source, layout))
    if isinstance(result, Unusable):
        raise result.error
    reader = result[0]
    # After a fallback, stock code's files are part of one of our checkpoints.
    if reader.manifest:
        read = {name for listing in reader.listings.values() for name in listing.files}
        checks = reader.source.checks({}, sorted(read))
        if failed := first_failure(checks, reader.checksums(team, [check.extent for check in checks])):
            raise DamagedError(failed.failure(reader.source))
    return reader


def _read(source: WeightSource, layout: Layout) -> Pieces[None]:
    """The files do not say whether their names are those of a state dict or of an adapter's file."""
    checkpoint = read_source(source, lazy=True)
    shapes = {name: tuple(param.shape) for name, param in layout.model.named_parameters(remove_duplicate=False)}
    if checkpoint.branches or ADAPTER not in layout.stems():
        checkpoint = checkpoint.where_names_prove(shapes)
    if checkpoint.may_lack:
        _refuse_smaller(source, checkpoint, shapes)
    return Pieces([tensor_set(stem, checkpoint) for stem in ("model", ADAPTER)], checkpoint.files, None)


def _refuse_smaller(source: WeightSource, checkpoint: Checkpoint, shapes: Mapping[str, tuple[int, ...]]) -> None:
    for name, tensor in checkpoint.tensors.items():
        if tensor.numel < math.prod(shapes.get(name, (0,))):
            raise MismatchError(
                f"The pieces in {source.path} make {name} {tensor.shape}, and it is {shapes[name]} here. Either "
                f"{checkpoint.may_lack} is missing, or the model is another one. Nothing was loaded. "
                "Copy the files of every node into this folder."
            )


def _stems_to_open(folder: Folder, layout: Layout) -> list[str]:
    """The sets that `layout` loads from `folder`. If they are not there, those that it would have written."""
    at_root = {stem for name in disk.names_in(folder.path) if (stem := stem_of_file(name))}
    expected = {stem for stem in layout.known_stems() if folder.has_set(stem)}
    stems = layout.stems_among(at_root | expected | set(folder.manifest.sets if folder.manifest else ()))
    if stems == [DIFFUSION] and folder.model_outranks_diffusion():
        warn_once(
            f"{folder.path} has weights both as model.safetensors and under diffusers' name. The first are loaded, "
            "but from_pretrained reads the others. Give the path of the file to choose, or delete the older ones."
        )
        return ["model"]
    return stems


def _refuse_folder(folder: Folder, stem: str) -> NoReturn:
    """The folder has no set named `stem`. It is damaged only if it has no other weights, or a part of that set."""
    path = folder.path
    lack = f"{path} has no {stem}.safetensors"
    others = sorted(file.name for file in disk.glob(path, "*.safetensors"))
    if any(belongs_to(stem, name) for name in others):
        raise DamagedError(f"{lack}, and no index of its shards. Rebuild that with `dist-tiedsave repair`.")
    if folder.has_set(ADAPTER):
        raise MismatchError(f"{lack}: it holds a PEFT adapter. Load it into a PEFT model with the adapters it had.")
    if folder.has_set("model"):
        raise MismatchError(
            f"{lack}: it holds a whole model. Load it into the base model: before adding adapters, or as "
            "get_base_model()."
        )
    if others:
        raise UsageError(f"{lack}, but it has {abbreviate(others)}. Give the path of the file to load.")
    if pickles := sorted(name for name in disk.names_in(path) if Path(name).suffix in (".pt", ".pth", ".ckpt")):
        raise UsageError(
            f"{lack}, but it has the PyTorch pickles {abbreviate(pickles)}. Give the path of the one to load."
        )
    if roles := verls_roles_in(path):
        raise UsageError(f"{lack}. Give the folder of one of verl's roles inside it: {abbreviate(roles)}.")
    raise DamagedError(f"{lack}, nor weights in another format. Check the path, and whether the save finished.")
