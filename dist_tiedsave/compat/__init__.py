"""The one home of upstream's private names, and of what differs between its versions."""

from __future__ import annotations


def check_installed() -> None:
    """Raises VersionError if a library that is imported lacks a name that we rely on.

    It imports no library but torch, and reads each upstream module once in a process.
    """
    # Imported here, so that the command line starts without torch.
    from dist_tiedsave.compat import (
        conversions,
        deepspeed,
        deepspeed_optimizers,
        deepspeed_parallel,
        diffusers,
        dtensor,
        fsdp1,
        modules,
        offload,
        parallel,
        peft,
        schedulers,
        tensors,
        transformers,
    )

    for part in (modules, tensors, dtensor, fsdp1, parallel, offload, schedulers):
        part.check()
    for part in (deepspeed, deepspeed_optimizers, deepspeed_parallel, transformers, conversions, peft, diffusers):
        part.check()
