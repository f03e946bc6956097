"""Chooses the format of a checkpoint. Of these three, the first that works on all ranks is taken.

weights            optimizer state                              the reason is in
ours               ours, by parameter name
ours               the engine's or the optimizer's own files    `why_not_portable`
the stock save's   the same                                     `why_stock_weights`
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dist_tiedsave.compat.base import VersionError
from dist_tiedsave.core.errors import RankError, UnsupportedError, UsageError
from dist_tiedsave.core.log import logger, warn_once
from dist_tiedsave.core.options import Options
from dist_tiedsave.core.plan import check
from dist_tiedsave.engines.model import DescribedModel, describe, describe_values, is_sharded
from dist_tiedsave.engines.slots import NotPortableError
from dist_tiedsave.format.run_state import PLAIN, StateKind
from dist_tiedsave.layouts import has_adapters
from dist_tiedsave.pipeline.export import frozen
from dist_tiedsave.pipeline.export.weights import ModelFiles, arrange_files, choose_weights
from dist_tiedsave.training.data.place import Place
from dist_tiedsave.training.run import Run
from dist_tiedsave.training.state.optimizer_ranks import merge_ranks
from dist_tiedsave.training.state.optimizers import PortableOptimizer, read_optimizer
from dist_tiedsave.training.state.placeholders import refuse_copied_models
from dist_tiedsave.training.state.stateful import Captured, capture
from dist_tiedsave.transfer.job_store import world
from dist_tiedsave.transfer.team import Team

ASKED = "native=True was given"
# These are no reason to fall back: the stock code would meet them too, or nothing can be trusted after them.
_FATAL = (MemoryError, RankError, UsageError, VersionError)


@dataclass(frozen=True)
class DescribedRun:
    """What one rank finds out by itself. The reasons are this rank's own."""

    run: Run
    options: Options
    # Empty if a model cannot be described.
    models: list[DescribedModel]
    optimizers: list[PortableOptimizer]
    why_not_portable: str | None
    why_stock_weights: str | None
    # Rank 0 lacks some of the weights or the optimizer state.
    is_sharded: bool
    objects: Sequence[Captured] = ()
    places: Sequence[Place] = ()


@dataclass(frozen=True)
class SaveFormat:
    """What all ranks have agreed on."""

    described: DescribedRun
    why_not_portable: str | None
    why_stock_weights: str | None
    # Each is empty where other code writes that part.
    weights: list[ModelFiles]
    optimizers: list[PortableOptimizer]

    @property
    def kind(self) -> StateKind:
        run = self.described.run
        if self.why_not_portable is None:
            return StateKind.PORTABLE
        # Without an engine, a stock save writes rank 0's optimizer alone, which may be only a shard.
        stock_would_lose_shards = run.engine == PLAIN and self.described.is_sharded
        return StateKind.STOCK if run.front_end.has_stock_save and not stock_would_lose_shards else StateKind.PER_RANK

    @property
    def is_portable(self) -> bool:
        return self.kind is StateKind.PORTABLE

    @property
    def has_our_weights(self) -> bool:
        return self.why_stock_weights is None


def describe_run(run: Run, options: Options, *, native: bool) -> DescribedRun:
    """Local: nothing is written, and no collective starts."""
    objects = [
        capture(name, value, run.models, may_pickle=run.front_end.has_stock_save) for name, value in run.objects.items()
    ]
    refuse_copied_models(run.models)
    described = _describe_models_and_optimizers(run, options, native=native)
    sharded = described.is_sharded or any(captured.is_sharded for captured in objects)
    waiting = [place for name, place in (run.waiting_places or {}).items() if name == place.record.name]
    places = [*(loader.place() for loader in run.loaders), *waiting]
    return replace(described, objects=objects, is_sharded=sharded, places=places)


def _describe_models_and_optimizers(run: Run, options: Options, *, native: bool) -> DescribedRun:
    try:
        models = [describe(model) for model in run.models]
    except _FATAL:
        raise
    except Exception as error:
        sharded = any(map(is_sharded, run.models))
        return DescribedRun(run, options, [], [], None, _reason(error), sharded)
    if parallelism := next((model.parallelism for model in models if model.parallelism), None):
        return DescribedRun(run, options, models, [], None, f"it uses {parallelism}", is_sharded=True)

    reason, optimizers = ASKED if native else None, []
    if not native:
        try:
            optimizers = [read_optimizer(live, models) for live in run.real_optimizers()]
        except _FATAL:
            raise
        except Exception as error:
            reason = _reason(error)
    sharded = any(model.is_sharded for model in models)
    sharded = sharded or any(portable.optimizer.is_sharded for portable in optimizers)
    return DescribedRun(run, options, models, optimizers, reason, None, sharded)


def needs_all_ranks(described: DescribedRun) -> bool:
    """Local. An engine's own save is collective, even where every rank holds everything, as under ZeRO-0."""
    if described.is_sharded:
        return True
    return described.run.engine != PLAIN and not choose_format(Team(), described).is_portable


def choose_format(team: Team, described: DescribedRun) -> SaveFormat:
    """Collective."""
    run = described.run
    counts = len(run.models), len(run.real_optimizers()), len(run.schedules or ())
    team.agree({"the number of models, optimizers and schedulers": str(counts)})
    lacks_ranks = team.size < world()[1] and any(each.optimizer.redundancy for each in described.optimizers)
    absent = "ZeroRedundancyOptimizer's other ranks take no part in the save" if lacks_ranks else None
    reasons = (described.why_not_portable or absent, described.why_stock_weights)
    why_not_portable, why_stock_weights = team.decide(reasons, _first_of_each)
    if why_not_portable and run.engine == PLAIN and run.front_end.has_stock_save:
        # Stock code can resume from such a checkpoint, and then reads our weights.
        described = replace(described, options=replace(described.options, for_stock_loader=True))

    weights: list[ModelFiles] = []
    if why_stock_weights is None:
        try:
            weights = [model_files(team, described, model) for model in described.models]
        except _FATAL:
            raise
        except Exception as error:
            why_stock_weights = _reason(error)
        (why_stock_weights,) = team.decide((why_stock_weights,), _first_of_each)
    if why_stock_weights is not None:
        return SaveFormat(described, why_not_portable or why_stock_weights, why_stock_weights, [], [])
    if why_not_portable is not None:
        return SaveFormat(described, why_not_portable, None, weights, [])

    optimizers = []
    for portable in described.optimizers:
        merged = merge_ranks(team, portable)
        if merged is None:
            reason = f"{type(portable.optimizer.basic).__name__}'s state differs from rank to rank"
            return SaveFormat(described, reason, None, weights, [])
        optimizers.append(merged)
    return SaveFormat(described, None, None, weights, optimizers)


def announce(team: Team, save_format: SaveFormat) -> None:
    """Says once, on rank 0, why a run falls back to other files than ours."""
    if team.rank > 0:
        return
    if save_format.why_stock_weights:
        warn_once(
            f"Checkpoints of this run keep the weights and the optimizer state in their own formats, because "
            f"{save_format.why_stock_weights}. They resume only as they were saved."
        )
    elif save_format.why_not_portable not in (None, ASKED):
        warn_once(
            f"Checkpoints of this run keep the engine's own files, because {save_format.why_not_portable}. "
            "They resume only under the same engine."
        )


def model_files(team: Team, described: DescribedRun, model: DescribedModel, state_dict: Any = None) -> ModelFiles:
    """What a checkpoint holds of one model. Raises if any of it cannot be written. Collective."""
    if state_dict:
        model.check_gathered({tensor.name: tensor.shape for tensor in describe_values(state_dict)})
    changing = _frozen_but_changing(team, described, model)
    weights = choose_weights(model, described.options, state_dict, _trained(described), changing)
    files = arrange_files(team, weights, described.options, functools.partial(_lead, team), to_resume=True)
    for tensor in (tensor for tensor_set in files.sets for tensor in tensor_set.tensors):
        for source in tensor.conversion.inputs.values() if tensor.conversion else [tensor]:
            check(source)
    return files


def _frozen_but_changing(team: Team, described: DescribedRun, model: DescribedModel) -> set[str]:
    """A change may show in one rank's shard alone. Collective."""
    if not described.options.trainable_only or has_adapters(model.bare):
        return set()
    names: set[str] = team.decide(frozen.changing(model, described.models), lambda ranks: set().union(*ranks))
    return names


def _trained(described: DescribedRun) -> set[Hashable]:
    """A parameter that has optimizer state was trained, even if it is frozen at this moment."""
    return {key for o in described.optimizers for key in o.names.stepped if o.names[key] in o.states}


def _lead(team: Team, work: Callable[[], Any]) -> Any:
    """As `team.lead`, but a failure reaches every rank as an exception of its own, and the team lives on."""

    def attempt() -> tuple[Any, str | None]:
        try:
            return work(), None
        except _FATAL:
            raise
        except Exception as error:
            return None, _reason(error)

    result, failure = team.lead(attempt)
    if failure is not None:
        raise UnsupportedError(failure)
    return result


def _first_of_each(rows: list[Any]) -> tuple[str | None, ...]:
    return tuple(next(filter(None, column), None) for column in zip(*rows, strict=True))


def _reason(error: Exception) -> str:
    """Words that end the sentence "because ..."."""
    logger.debug("Falling back to the stock format.", exc_info=error)
    if isinstance(error, NotPortableError):
        return str(error)
    if isinstance(error, UnsupportedError):
        return error.cause
    return f"describing it raised {error!r}"
