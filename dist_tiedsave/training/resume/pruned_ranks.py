"""Resumes AdaLoRA from a checkpoint without its allocator's state: a stock one, or one of release 0.2.0.

| AdaLoRA had                                          | the run needs        | result                           |
|------------------------------------------------------|----------------------|----------------------------------|
| pruned nothing, as if the script never has it prune  | nothing that we know | resumed                          |
| begun to prune                                       | importance scores    | refused                          |
| finished pruning, and all ranks' weights are stored  | the rank pattern     | resumed, with the files' pattern |
| finished pruning, and only the kept ranks are stored | the others' weights  | refused, since its loss has them |
"""

from __future__ import annotations

import functools
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dist_tiedsave.core.errors import MismatchError, TiedSaveError
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.names import ADAPTER_CONFIG
from dist_tiedsave.core.views import read
from dist_tiedsave.engines import adalora
from dist_tiedsave.foreign.detect import find_sources
from dist_tiedsave.foreign.read import read_source
from dist_tiedsave.foreign.stock_folder import kinds_in
from dist_tiedsave.pipeline.export.weights import UNLISTED
from dist_tiedsave.storage import disk
from dist_tiedsave.training.resume.decisions import Loader
from dist_tiedsave.training.resume.from_stock import progress_in_stock
from dist_tiedsave.training.resume.resumable import Resumable
from dist_tiedsave.training.run import Run, model_folders
from dist_tiedsave.transfer.team import Team

# Which ranks are kept, by PEFT's name for each layer's singular values.
Pattern = dict[str, list[bool]]
_WRAPPER = "base_model.model."


@dataclass(frozen=True)
class PrunedRanks:
    """A live allocator, with the pattern that the files show for it."""

    allocator: Any
    pattern: Pattern
    has_all_weights: bool

    def restore(self) -> None:
        self.allocator.peft_config.rank_pattern = self.pattern


def check_pruned_ranks(team: Team, found: Resumable, run: Run, files: Path, *, is_exact: bool) -> list[PrunedRanks]:
    """Returns what is to be restored, or refuses a resume that `is_exact`. Collective."""
    recovered = []
    for allocator, folder in _allocators_without_state(found, run):
        steps = team.lead(lambda: found.steps_and_samples(files)[0] if found.state else progress_in_stock(files)[0])
        pattern, has_all_weights = team.lead(functools.partial(_read, found, folder, allocator, steps))
        config = allocator.peft_config
        if not pattern or adalora.is_same_pattern(pattern, config.rank_pattern, allocator.adapter_name):
            continue  # the script has seen to it
        recovered.append(PrunedRanks(allocator, pattern, has_all_weights))
        if not has_all_weights:
            cause, cost = "lacks the weights of the ranks that AdaLoRA has pruned", "those start from zeros"
        elif steps is None or steps <= config.total_step - config.tfinal:
            cause, cost = "lacks the importance scores by which AdaLoRA was pruning ranks", "the scores start anew"
        else:
            continue
        if is_exact:
            raise MismatchError(
                f"{found.path} {cause}. Nothing was loaded. To go on all the same, give "
                f"{run.front_end.not_strict}, with which {cost}."
            )
        if team.rank == 0:
            logger.warning("%s %s, so %s.", found.path, cause, cost)
    return recovered


def _allocators_without_state(found: Resumable, run: Run) -> Iterator[tuple[Any, str]]:
    """Each with the folder of its model."""
    folders = found.state.models if found.state else model_folders(len(run.models))
    for number, (model, folder) in enumerate(zip(run.models, folders, strict=False)):
        if folder is None or number in run.fresh_models:
            continue
        unlisted = found.opened.listings.get(posixpath.join(folder, UNLISTED))
        has_state = unlisted is not None and any(map(adalora.is_allocator_state, unlisted.tensors))
        if not (has_state and found.loaders.weights is Loader.OURS):
            yield from ((allocator, folder) for allocator in adalora.allocators_in(model))


def _read(found: Resumable, folder: str, allocator: Any, steps: int | None) -> tuple[Pattern, bool]:
    """The pattern, and whether the pruned ranks' weights are stored. PEFT's own file leaves those out."""
    root, adapter = found.path / folder, allocator.adapter_name
    config = (root if adapter == "default" else root / adapter) / ADAPTER_CONFIG
    if not disk.is_file(config):
        zeros = _pattern_of_zeros(root, adapter)
        return zeros if _shows_pruning(zeros, allocator, steps) else {}, True
    saved = disk.read_json(config).get("rank_pattern") or {}
    pattern = {name: kept for name, kept in saved.items() if isinstance(kept, list)}
    is_pefts_file = found.opened.manifest is None and kinds_in(found.path)[0] == "plain"
    return pattern, not is_pefts_file or all(map(all, pattern.values()))


def _pattern_of_zeros(folder: Path, adapter: str) -> Pattern:
    """A state dict has no config beside it, but pruning sets a rank's singular value to zero."""
    pattern, suffix = {}, f".lora_E.{adapter}"
    with suppress(TiedSaveError):
        for source in find_sources(folder)[:1]:
            for name, tensor in read_source(source, lazy=True).tensors.items():
                if name.endswith(suffix):
                    pattern[name.partition(_WRAPPER)[2] or name] = (read(tensor, 0, tensor.numel) != 0).tolist()
    return pattern


def _shows_pruning(zeros: Pattern, allocator: Any, steps: int | None) -> bool:
    """A layer that has never had a gradient is all zeros too. Such layers count only if the rest meets the budget."""
    if any(any(kept) and not all(kept) for kept in zeros.values()):
        return True
    if not steps or all(map(all, zeros.values())):
        return False
    # Scripts number their steps from 0 or from 1.
    return sum(map(sum, zeros.values())) in [allocator.budget_schedule(step)[0] for step in (steps - 1, steps)]
