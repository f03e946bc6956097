"""The modules of a sentence-transformers model, each as a model for `consolidate` or `repair` to write."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from dist_tiedsave.core.errors import UnsupportedError
from dist_tiedsave.core.names import ADAPTER
from dist_tiedsave.foreign.checkpoint import Checkpoint
from dist_tiedsave.foreign.detect import WeightSource
from dist_tiedsave.foreign.subfolders import SentenceModule, inside_folder, main_weights
from dist_tiedsave.offline import submodules
from dist_tiedsave.offline.examine import plain_names, read_config
from dist_tiedsave.offline.sources import OpenSource, Output, examine_part, open_source, require_checksums_inside


def has_all_modules(read: OpenSource, modules: Sequence[SentenceModule]) -> bool:
    """Whether the source has the whole model, as an engine's files do, and not only its first module."""
    prefixes = tuple(module.prefix for module in modules)
    return all(name.startswith(prefixes) for name in plain_names(read.checkpoint.tensors).values())


def sentence_outputs(
    read: OpenSource, stock: WeightSource, folders: list[Path], modules: Sequence[SentenceModule]
) -> Iterator[Output]:
    """Each module that has weights, from the source if that has all of them, and otherwise from its own folder."""
    is_whole = has_all_modules(read, modules)
    if is_whole and stock.is_adapter:
        raise UnsupportedError(
            f"{read.source.path} has a sentence-transformers model with an adapter inside it.",
            remedy="Load it into that model with load_model, and save that.",
        )
    for module in modules:
        if any(other.prefix.startswith(module.prefix) and other is not module for other in modules):
            continue  # a Router, whose weights are those of the modules inside it
        home, source = folders[0] / module.folder, stock
        if is_whole:
            checkpoint = submodules.take(read.checkpoint, module.prefix)
        elif not module.folder:
            checkpoint = read.checkpoint
        elif found := main_weights(home):
            own = open_source(found, wide=False)
            require_checksums_inside(read.source.root, module.folder, own.checkpoint)
            read.findings.extend(inside_folder(finding, module.folder) for finding in own.findings)
            checkpoint, source = own.checkpoint, found
        else:
            continue
        if checkpoint.tensors:
            is_adapter = not is_whole and source.is_adapter and source.root == home
            side_folders = [home] if module.folder else folders
            yield _output(read, module, checkpoint, side_folders, is_whole=is_whole, is_adapter=is_adapter)


def _output(
    read: OpenSource,
    module: SentenceModule,
    checkpoint: Checkpoint,
    side_folders: list[Path],
    *,
    is_whole: bool,
    is_adapter: bool,
) -> Output:
    """With `is_whole`, the module's `checkpoint` was taken out of the whole model's."""
    config, masters = read_config(side_folders), submodules.under(module.prefix, read.masters)
    if is_adapter or "model_type" not in (config or {}):
        config = None
        if is_whole and main_weights(side_folders[0]) is None:
            # Its files would be copied as they are, and its loader would take the weights in those.
            raise UnsupportedError(
                f"{side_folders[0]} has no weights in a format that can be written for its module.",
                remedy="Load the checkpoint into the model with load_model, and save that.",
            )
    else:
        # A Transformer module has its backbone under one more name, which differs between releases.
        masters = submodules.under(_first_word(masters), masters)
        if is_whole:
            checkpoint = submodules.take(checkpoint, _first_word(checkpoint.tensors))
    examined = examine_part(read, replace(checkpoint, partial=checkpoint.partial and bool(config)), config, masters)
    if config is None:
        examined.notes.clear()  # there is no class to check such a module against
    stem = ADAPTER if is_adapter else "model"
    return Output(module.folder, side_folders, config, examined, stem, splittable=config is not None)


def _first_word(names: Iterable[str]) -> str:
    """The first word of all names, with its dot, if they share it."""
    words = {name.partition(".")[0] for name in names}
    return f"{words.pop()}." if len(words) == 1 else ""
