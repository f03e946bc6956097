"""The schedules of a checkpoint that Accelerate's own load takes on another number of processes.

Accelerate steps a scheduler once per process, and its load takes no heed that there are now more or fewer.
"""

from __future__ import annotations

from pathlib import Path

from dist_tiedsave.core.errors import TiedSaveError
from dist_tiedsave.foreign.pickles import load_pickle
from dist_tiedsave.foreign.stock_folder import ranks_with_rng_files
from dist_tiedsave.foreign.stock_run import SavedScheduler
from dist_tiedsave.hosts.accelerate import ACCELERATE
from dist_tiedsave.training.resume.from_stock import progress_in_stock
from dist_tiedsave.training.resume.translation import scheduler_record
from dist_tiedsave.training.run import Run
from dist_tiedsave.training.state import schedulers
from dist_tiedsave.training.state.schedulers import MatchedSchedule
from dist_tiedsave.training.state.stateful import with_python_numbers
from dist_tiedsave.transfer.team import Team


def match_schedules(team: Team, run: Run, path: Path, files: Path) -> list[MatchedSchedule]:
    """How the schedulers with a new pace go on. It refuses one that cannot. Collective."""
    saved_ranks = team.lead(lambda: ranks_with_rng_files(path, ACCELERATE))
    changed = {
        number: schedule
        for number, schedule in enumerate(run.schedules or ())
        if schedule.wrapper and schedule.processes != saved_ranks and number not in run.fresh_schedulers
    }
    if not changed or not saved_ranks:
        return []
    steps, _ = team.lead(lambda: progress_in_stock(files))
    matched = []
    for number, schedule in changed.items():
        try:
            state = with_python_numbers(load_pickle(files / ACCELERATE.scheduler_file(number)))
        except TiedSaveError:
            continue  # the stock load reads it with the script's own load_kwargs, or raises its own error
        saved = scheduler_record(SavedScheduler(state, is_accelerates=True), steps, saved_ranks)
        # One RNG file is also what rank 0 leaves when it saves alone, so then only the counts prove the pace.
        if saved.pace == saved_ranks and (saved_ranks > 1 or saved.position == steps):
            matched.append(
                schedulers.match(
                    schedule,
                    state,
                    saved,
                    {},
                    batch_size=run.batch_size,
                    strict=run.strict,
                    source=path,
                    is_rebuilt=bool(run.fresh & {"lr", "optimizer"}),
                )
            )
    return matched
