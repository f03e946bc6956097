"""Tells whether a framework's own load, as a run has set it up, takes a stock checkpoint."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from dist_tiedsave.core.errors import TiedSaveError
from dist_tiedsave.foreign.stock_folder import (
    Kind,
    Setup,
    deepspeed_tag,
    degrees_of,
    front_end_of,
    kinds_in,
    precision_of,
)
from dist_tiedsave.foreign.stock_run import plain_weights
from dist_tiedsave.foreign.zero import ZeroFiles
from dist_tiedsave.format.manifest import MANIFEST
from dist_tiedsave.hosts import FrontEnd
from dist_tiedsave.storage import disk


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


def origin_if_ours_to_load(path: Path, stock: StockLoad | None) -> tuple[FrontEnd, Kind] | None:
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
