"""Opens a stock checkpoint as one of ours, where the host's own load would not take it."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
from torch import nn

from dist_tiedsave.core.errors import TiedSaveError, UnsupportedError
from dist_tiedsave.core.log import logger
from dist_tiedsave.foreign.stock_folder import (
    Kind,
    Setup,
    deepspeed_tag,
    degrees_of,
    front_end_of,
    kinds_in,
    precision_of,
)
from dist_tiedsave.foreign.stock_run import ADAPTER, SavedScheduler, plain_weights, read_stock_run
from dist_tiedsave.foreign.zero import ZeroFiles
from dist_tiedsave.format.manifest import MANIFEST
from dist_tiedsave.format.run_state import FrontEnd
from dist_tiedsave.pipeline.open.pieces_reader import Pieces, open_pieces, tensor_set
from dist_tiedsave.pipeline.open.reader import Unusable, open_checkpoint
from dist_tiedsave.storage import disk
from dist_tiedsave.training.resume.search import Resumable, Translated
from dist_tiedsave.training.resume.translation import scheduler_record, translate
from dist_tiedsave.training.run import Run, model_folders
from dist_tiedsave.training.state import schedulers
from dist_tiedsave.transfer.team import Team


@dataclass(frozen=True)
class StockLoad:
    """The host's own load, as it is set up in this run."""

    setup: Setup
    # Given where the files have the names of the prepared model, such as DDP's `module.`.
    model: nn.Module | None = None
    only_weights: bool = False
    # Where its own engine's files are absent, it takes the weights at the root and goes on without the rest.
    settles_for_weights: bool = False


def as_portable(team: Team, found: Resumable, stock: StockLoad | None, *, models: int = 1) -> Resumable:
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
    origin = team.lead(lambda: _origin_if_ours_to_load(path, stock))
    if origin is None:
        return found
    if manifest := found.opened.manifest:
        open_checkpoint(team, path, lambda _: list(manifest.sets))  # verifies what our bare hook wrote
    result = open_pieces(team, path, lambda: _read(path, *origin))
    if isinstance(result, Unusable):
        is_its_own = stock is not None and stock.setup.front_end in (origin[0], "deepspeed")
        if not (stock and is_its_own and (isinstance(result.error, UnsupportedError) or stock.settles_for_weights)):
            raise result.error
        if team.rank == 0:
            logger.warning("%s is left to the stock code, which may not take it here: %s", path, result.error)
        return found

    opened, translated = result
    saved = translated.state.models
    state = msgspec.structs.replace(translated.state, models=[*saved, *[None] * (models - len(saved))])
    if not saved and stock is None:
        raise UnsupportedError(f"{path} holds no weights under a name that stock code gives them.")
    was_deleted = state.saved_through != "accelerate" and not state.optimizers and not state.only_model
    return replace(found, opened=opened, state=state, optimizer_deleted=was_deleted, translated=translated)


def rescale_schedules(run: Run, steps: int, saved_ranks: int, *, say: bool) -> None:
    """After Accelerate's own load, which takes no heed that it now steps a scheduler more or less often.

    A scheduler is left as it is unless its position proves that it was stepped once for each of the saved ranks.
    """
    for schedule in run.schedules or ():
        if schedule.wrapper is None or schedule.processes == saved_ranks:
            continue
        state = schedule.scheduler.state_dict()
        saved = scheduler_record(SavedScheduler(state, is_accelerates=True), steps, saved_ranks)
        if steps and saved.position == steps * saved_ranks:
            schedulers.restore(schedulers.match(schedule, state, saved, {}), run.batch_size, say=say)


def _origin_if_ours_to_load(path: Path, stock: StockLoad | None) -> tuple[FrontEnd, Kind] | None:
    front_end, kinds = front_end_of(path), kinds_in(path)
    if front_end is None or (stock and stock.setup.is_universal):
        return None
    # An engine's load looks only at its own folder, whoever had it written.
    if stock and stock.setup.front_end in (front_end, "deepspeed") and stock.setup.kind in kinds:
        with suppress(TiedSaveError):  # what we cannot read, stock may
            if not _fits(path, stock):
                return front_end, stock.setup.kind
        return None
    return front_end, kinds[0]


def _fits(path: Path, stock: StockLoad) -> bool:
    """Whether the stock load takes files of its own kind as they were saved."""
    live = stock.setup
    if live.kind == "plain" and stock.model is not None:
        saved = None if disk.exists(path / MANIFEST) else plain_weights(path, 0).get("model")  # else a hook loads it
        names = [name for name, _ in (*stock.model.named_parameters(), *stock.model.named_buffers())]
        return saved is None or _prefixes(saved.tensors) <= _prefixes(names)
    if live.kind != "deepspeed":
        return True
    tag = deepspeed_tag(path)
    assert tag
    files = ZeroFiles(tag)
    if files.has_only_weights:
        return True
    precision, degrees = precision_of(files.config), degrees_of(files.config)
    if degrees != live.degrees:
        return False
    # DeepSpeed's config does not tell of pipelines or of its own layers of experts, so stock is trusted with those.
    if degrees == (1, 0) and (disk.glob(tag, "layer_*") or disk.glob(tag, "*mp_rank_01*")):
        return True
    if stock.only_weights and 3 not in (files.stage, live.stage):
        return True
    if 0 in (files.stage, live.stage):
        return (files.stage, precision) == (live.stage, live.precision)
    # Stages 1 and 2 write the same files, and those of bf16 have other names.
    return (files.ranks * degrees[0], files.stage == 3, precision == "bf16") == (
        live.ranks,
        live.stage == 3,
        live.precision == "bf16",
    )


def _prefixes(names: Iterable[str]) -> set[str]:
    """What DDP and torch.compile have put before these names."""
    return {found[0] for name in names if (found := re.match(r"(module\.|_orig_mod\.)*", name))}


def _read(path: Path, front_end: FrontEnd, kind: Kind) -> Pieces[Translated]:
    run = read_stock_run(path, front_end, kind, lazy=True)
    translated, sets = translate(run, path)
    files = [file for _, optimizer in run.optimizers for file in optimizer.files]
    for folder, weights in zip(model_folders(len(run.models)), run.models, strict=True):
        if kind != "plain":
            # FSDP's file of a PEFT model may have the adapter under the names of its own file.
            weights = {ADAPTER: weights["model"], **weights}
        for stem, checkpoint in weights.items():
            sets.append(tensor_set(posixpath.join(folder, stem), checkpoint))
            files += checkpoint.files
    return Pieces(sets, files, translated)
