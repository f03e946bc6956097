"""Opens a stock checkpoint as one of ours, where the framework's own load would not take it."""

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
from dist_tiedsave.hosts import FrontEnd
from dist_tiedsave.pipeline.open.pieces_reader import Pieces, open_pieces, tensor_set
from dist_tiedsave.pipeline.open.reader import Unusable, open_checkpoint
from dist_tiedsave.storage import disk
from dist_tiedsave.training.resume.decisions import leaves_to_stock
from dist_tiedsave.training.resume.resumable import Resumable, Translated
from dist_tiedsave.training.resume.translation import scheduler_record, translate
from dist_tiedsave.training.run import Run, model_folders
from dist_tiedsave.training.state import schedulers
from dist_tiedsave.transfer.team import Team


@dataclass(frozen=True)
class StockLoad:
    """The framework's own load, as it is set up in this run."""

    # None stands for the set-up that saved the checkpoint, whichever that was.
    setup: Setup | None
    # Given where the files have the names of the prepared model, such as DDP's `module.`.
    model: nn.Module | None = None
    only_weights: bool = False
    # Where its own engine's files are absent, it takes the weights at the root and goes on without the rest.
    settles_for_weights: bool = False
    # It looks only at the engine's own folder, whichever front end had that written.
    reads_any_front_end: bool = False
    # How many models the run has. A hook may load those that the checkpoint has no weights for.
    models: int = 1

    def reads(self, front_end: FrontEnd) -> bool:
        return self.setup is None or self.reads_any_front_end or self.setup.front_end is front_end


AS_SAVED = StockLoad(None)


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
    origin = team.lead(lambda: _origin_if_ours_to_load(path, stock))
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
    """The front end and the kind of files that we are to read. None if the stock load takes the folder."""
    front_end, kinds = front_end_of(path), kinds_in(path)
    if front_end is None:
        return None
    if stock is None:
        return front_end, kinds[0]
    if stock.setup is None or stock.setup.is_universal:
        return None
    if not stock.reads(front_end) or stock.setup.kind not in kinds:
        return front_end, kinds[0]
    with suppress(TiedSaveError):  # what we cannot read, stock may
        if not _fits(path, stock):
            return front_end, stock.setup.kind
    return None


def _fits(path: Path, stock: StockLoad) -> bool:
    """Whether the stock load takes files of its own kind as they were saved."""
    live = stock.setup
    assert live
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
