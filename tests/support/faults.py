"""Makes a save fail at a chosen point, in a rank's own process."""

import errno
import os
import signal

import pytest
import torch.distributed as dist

import dist_tiedsave as dts
from dist_tiedsave.pipeline.save import after_commit, kept_plan, phases
from dist_tiedsave.storage.commit import staging
from dist_tiedsave.storage.stores import file_system, registry
from dist_tiedsave.transfer import gather, team
from tests.support.ranks import KILLED, run

# Where each phase is struck: on rank 0, and on another rank, which has no part in some of them but waits.
# "move" is what follows the commit until its files are in place and flushed.
PHASES = {
    "plan": [(kept_plan.KeptPlan, "agreed")] * 2,
    "transfer": [(gather.Gather, "_windows_to_collect"), (gather.Gather, "_supply")],
    "write": [(file_system.FileOutput, "write"), (registry.FILE_SYSTEM, "sync")],
    "commit": [(staging.Staging, "commit"), (phases, "flush_others")],
    "move": [(registry.FILE_SYSTEM, "sync"), (team.Team, "barrier")],
    "prune": [(after_commit, "delete_checkpoint"), (team.Team, "barrier")],
}


def strike(kind):
    if kind == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) if kind == "full disk" else RuntimeError("injected")


def inject(owner, name, kind, when=lambda: True):
    """The first call of `owner.name` for which `when()` holds is struck. Returns a list that then has an item."""
    stock, struck = getattr(owner, name), []

    def faulty(*args, **kwargs):
        if not struck and when():
            struck.append(True)
            strike(kind)
        return stock(*args, **kwargs)

    setattr(owner, name, faulty)
    return struck


def kill_in_each_phase(culprit, start, save, arm):
    """Kills one of two ranks in a job's second save. Returns, by phase, the weights of the first and the second.

    `start(phase)` makes the job, `save(job)` saves and waits, and `arm(phase, rank)` prepares the kill.
    """

    def killed(rank, phase):
        live = start(phase)
        save(live)
        old = live.weights()
        live.train([0])
        new = live.weights()
        if rank == culprit:
            arm(phase, rank)
        dist.barrier()
        with pytest.raises(dts.RankError, match=f"Rank {culprit}.* died"):
            save(live)
        return old, new

    versions = {}
    for phase in PHASES:
        results = run(lambda rank, phase=phase: killed(rank, phase), may_die=True)
        assert results[culprit] == KILLED
        versions[phase] = results[1 - culprit]
    return versions
