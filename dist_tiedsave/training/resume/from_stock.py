"""Opens a stock checkpoint as one of ours, where the framework's own load would not take it."""

from __future__ import annotations

import posixpath
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from dist_tiedsave.core.errors import TiedSaveError, UnsupportedError
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.names import ADAPTER
from dist_tiedsave.foreign.stock_folder import (
    Kind,
    front_end_of,
    kinds_in,
)
from dist_tiedsave.foreign.stock_load import StockLoad, origin_if_ours_to_load
from dist_tiedsave.foreign.stock_run import read_stock_run
from dist_tiedsave.format.run_state import PLAIN
from dist_tiedsave.hosts import FrontEnd
from dist_tiedsave.pipeline.open.pieces_reader import Pieces, open_pieces, tensor_set
from dist_tiedsave.pipeline.open.reader import Unusable, open_checkpoint
from dist_tiedsave.training.resume.decisions import leaves_to_stock
from dist_tiedsave.training.resume.resumable import Resumable, Translated
from dist_tiedsave.training.resume.translation import translate
from dist_tiedsave.training.run import model_folders
from dist_tiedsave.transfer.job_store import world
from dist_tiedsave.transfer.team import Team


def as_portable(team: Team, found: Resumable, stock: StockLoad | None) -> Resumable:
    """`found` itself if it is ours, or if it is for `stock` to load. Collective.

    | the folder                              | is loaded by                                            |
    |-----------------------------------------|---------------------------------------------------------|
    | fits the stock load                     | stock                                                   |
    | is in a form that only its engine reads | stock, with a warning. With no stock load, it is refused |
    | is damaged                              | nobody, unless stock `settles_for_weights`              |
    | is anything else                        | us                                                      |
    """
    if found.state is not None:
        return found
    path = found.path
    origin = team.lead(lambda: origin_if_ours_to_load(path, stock))
    if origin is None:
        return found
    if manifest := found.opened.manifest:
        open_checkpoint(team, path, lambda _: list(manifest.sets))  # verifies what our bare hook wrote
    result = open_pieces(team, path, lambda: _read(path, *origin))
    if isinstance(result, Unusable):
        if stock is None or not leaves_to_stock(
            is_its_own=stock.reads(origin[0]),
            is_unsupported=isinstance(result.error, UnsupportedError),
            settles_for_weights=stock.settles_for_weights,
        ):
            raise result.error
        if team.rank == 0:
            logger.warning("%s is left to the stock code, which may not take it here: %s", path, result.error)
        return found

    opened, translated = result
    saved, models = translated.state.models, stock.models if stock else 1
    state = msgspec.structs.replace(translated.state, models=[*saved, *[None] * (models - len(saved))])
    if not saved and stock is None:
        raise UnsupportedError(f"{path} holds no weights under a name that stock code gives them.")
    was_deleted = origin[0].needs_optimizer and not state.optimizers and not state.only_model
    return replace(found, opened=opened, state=state, optimizer_deleted=was_deleted, translated=translated)


def progress_in_stock(path: Path) -> tuple[int | None, int]:
    """The steps that a checkpoint has done, if we can tell them without its stock load, and its number of ranks."""
    with suppress(TiedSaveError):
        if front_end := front_end_of(path):
            state = translate(read_stock_run(path, front_end, kinds_in(path)[0], lazy=True), path)[0].state
            return state.global_step, state.ranks
    return None, 1


def _read(path: Path, front_end: FrontEnd, kind: Kind) -> Pieces[Translated]:
    run = read_stock_run(path, front_end, kind, lazy=True)
    translated, sets = translate(run, path)
    for note in run.notes if world()[0] == 0 else ():
        logger.warning("%s: %s", path, note)
    files = [file for _, optimizer in run.optimizers for file in optimizer.files]
    for folder, weights in zip(model_folders(len(run.models)), run.models, strict=True):
        if run.engine != PLAIN:
            # FSDP's file of a PEFT model may have the adapter under the names of its own file.
            weights = {ADAPTER: weights["model"], **weights}
        for stem, checkpoint in weights.items():
            sets.append(tensor_set(posixpath.join(folder, stem), checkpoint))
            files += checkpoint.files
    return Pieces(sets, files, translated)
