"""A training script for torchrun, in which each attempt resumes, saves, and loses a rank in its next save.

Its arguments are a folder and a JSON list with the engine, the phase and the rank for each attempt.
"""

import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate.utils import ProjectConfiguration

from dist_tiedsave.transfer.arrival import replicated
from tests.support import faults
from tests.support.restarts import renew_torchs_own_keys
from tests.support.training import job


def main():
    folder, attempt, rank = Path(sys.argv[1]), int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
    engine, phase, culprit = json.loads(sys.argv[2])[attempt]
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a fork has torchrun's own handler
    renew_torchs_own_keys(attempt)
    replicated._WAIT_SECONDS = 20  # under DDP, rank 0 is still waiting when torchrun ends it
    project = ProjectConfiguration(str(folder), automatic_checkpoint_naming=True, total_limit=1)
    live = job(engine, seed=attempt, register={"max_shard_size": "9KB", "timeout": 20}, project_config=project)

    def note(event):
        tensors = [tensor for _, tensor in sorted(live.weights().items())] + [torch.get_rng_state()]
        digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()
        (folder / f"{attempt}-{rank}-{event}").write_text(digest)
        dist.barrier()

    if attempt:
        live.accelerator.load_state()
        note("resumed")
    live.train([0])
    live.accelerator.save_state()
    note("old")
    if phase is None:
        return
    live.train([1])
    note("new")
    target = folder / f"checkpoints/checkpoint_{project.iteration}"
    if rank == culprit and phase == "arrival":
        time.sleep(0.5)
        faults.strike("kill")
    elif rank == culprit:
        after_commit = phase in ("move", "prune")
        faults.inject(
            *faults.PHASES[phase][rank], "kill", lambda: not after_commit or any(target.rglob("tiedsave.json"))
        )
    live.accelerator.save_state()
    dist.barrier()
    (folder / f"{attempt}-{rank}-survived").touch()


if __name__ == "__main__":
    main()
