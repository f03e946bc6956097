"""Exports one model: decides which ranks take part, and saves."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import NoReturn

from torch import nn

from dist_tiedsave.compat.dtensor import is_dtensor
from dist_tiedsave.core.errors import TiedSaveError, UnsupportedError, our_errors
from dist_tiedsave.core.options import Options
from dist_tiedsave.engines.model import DescribedModel, describe, describe_values, is_sharded
from dist_tiedsave.layouts import is_peft
from dist_tiedsave.pipeline.export.beside_adapter import refuse_wrong_pair
from dist_tiedsave.pipeline.export.weights import Weights, choose_export, model_contents
from dist_tiedsave.pipeline.reentry import refuse_to_interrupt
from dist_tiedsave.pipeline.save.after_commit import AfterCommit
from dist_tiedsave.pipeline.save.contents import Report
from dist_tiedsave.pipeline.save.kept_plan import KeptPlan
from dist_tiedsave.pipeline.save.phases import begin_save, finish, plan_files
from dist_tiedsave.pipeline.save.staged_save import begin_staging
from dist_tiedsave.storage import disk
from dist_tiedsave.transfer.arrival import ShardedExport, Who, who_saves
from dist_tiedsave.transfer.job_store import world
from dist_tiedsave.transfer.team import meet

_EXPORTS_PLAN = KeptPlan()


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
    """Writes a model's weights and configs to `path`. It is collective where the table says "all ranks".

    `writes` says whether this rank saves where one rank holds everything; by default rank 0 does.
    `leads_node` is given under save_on_each_node, and is true on one rank of each node.

    | this rank has                               | who saves                                              |
    |---------------------------------------------|--------------------------------------------------------|
    | whole weights, or a gathered state dict     | each rank that `writes`, alone                         |
    | shards, or shares of a split model          | all ranks, unless rank 0 has a gathered state dict     |
    | tensors that no engine can place            | nobody: it is refused                                  |

    For example, under ZeRO-3 on four ranks:

    - All call `export(model, ...)`. They meet, and each supplies its shards.
    - Rank 0 alone calls it, with a `state_dict` that it has gathered. It writes that, and waits for nobody.
    - All call it with `accelerator.get_state_dict(model)`, which is None but on rank 0. Rank 0 writes alone, and
      leaves a notice. The others find that, and return an empty Report where they would have waited for it.
    """
    refuse_to_interrupt("save_model")  # before any rank waits for rank 0
    rank, size = world()
    leads_node = None if disk.traits(path).is_global else leads_node
    writes = (leads_node or rank == 0) if writes is None else writes
    is_gathered, call = _is_gathered(state_dict), None
    if size > 1 and is_sharded(model):
        call = ShardedExport(path, options.timeout, is_gathered=is_gathered)

    def write(weights: Weights, *, alone: bool) -> Report:
        with begin_save("save_model", path, options, alone=alone) as save:
            contents = model_contents(save.team, weights, options)
            refuse_wrong_pair(save.team, weights, path)
            staged = begin_staging(save)
            if save.team.rank == 0:
                with staged.foreign_writes() as folder:
                    if is_peft(weights.model.bare) and not options.merge:
                        _keep_model_card(path, staged.folder)
                    if add_files:
                        add_files(folder)
            return finish(plan_files(staged, contents, _EXPORTS_PLAN), AfterCommit(leads_node))

    if is_gathered:
        with who_saves(call).in_progress if call else nullcontext():
            return write(_weights(model, options, state_dict), alone=True) if writes else Report()
    try:
        weights = _weights(model, options, state_dict)
    except TiedSaveError as error:
        if call is None:
            raise
        _fail_on_all_ranks(error, call, path)
    if size == 1 or not weights.is_sharded:
        return write(weights, alone=True) if writes else Report()
    if call is None:
        return write(weights, alone=False)  # a dict of DTensors, for a model that is not sharded itself
    participants = who_saves(call)
    with participants.in_progress:
        return write(weights, alone=False) if participants.who is Who.ALL_RANKS else Report()


def _is_gathered(state_dict: Mapping[str, object] | None) -> bool:
    if isinstance(state_dict, Mapping):
        return not any(map(is_dtensor, state_dict.values()))
    return state_dict is not None


def _fail_on_all_ranks(error: TiedSaveError, call: ShardedExport, path: Path) -> NoReturn:
    """Meets the other ranks only to tell them, since they would wait for this one until their timeout."""
    participants = who_saves(call)
    is_alone = participants.who is not Who.ALL_RANKS
    with participants.in_progress, meet("save_model", path.name, call.timeout, alone=is_alone):
        raise error


def _keep_model_card(path: Path, staged: Path) -> None:
    """PEFT adds to a card that is already there, and the staging folder has none."""
    if disk.is_file(path / "README.md"):
        disk.copy(path / "README.md", staged / "README.md")


def _weights(model: nn.Module, options: Options, state_dict: Mapping[str, object] | None) -> Weights:
    with our_errors():
        described = describe(model)
        if options.merge and any(tensor.kind == "packed" for tensor in described.tensors.values()):
            # bitsandbytes reorders 4-bit weights to run them on a CPU, and the first state_dict() puts them back.
            described = describe(model)
        _refuse_one_share(described, state_dict)
        return choose_export(described, options, state_dict)


def _refuse_one_share(model: DescribedModel, state_dict: Mapping[str, object] | None) -> None:
    if state_dict is None and model.parallelism:
        raise UnsupportedError(
            f"This model runs under {model.parallelism}, where ranks hold different tensors, so it cannot be "
            "exported from its pieces. Gather the tensors of all ranks, and pass those as state_dict=."
        )
    if state_dict:
        model.check_gathered({tensor.name: tensor.shape for tensor in describe_values(state_dict)})
