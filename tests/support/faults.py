"""Makes a save fail at a chosen point, in a rank's own process."""

import errno
import os
import signal

from dist_tiedsave.pipeline.save import after_commit, kept_plan, phases
from dist_tiedsave.storage.commit import staging
from dist_tiedsave.storage.stores import file_system, registry
from dist_tiedsave.transfer import gather, team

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
