"""Tells whether the script makes a call inside a loop that it has entered since an earlier call.

After the first epoch, nothing else tells a script that prepares a loader for each epoch from one that prepares it once.
Either way each sample comes once. This only decides whether the next epoch has the uninterrupted run's shuffle.
"""

from __future__ import annotations

import dis
import traceback
from types import CodeType, FrameType

from dist_tiedsave.compat.loaders import MAKE_LOADERS

_LIBRARIES = ("dist_tiedsave", *MAKE_LOADERS)

# The instruction that each of the script's running functions is at, by the id of its frame and its code.
CallSite = dict[tuple[int, CodeType], int]


def call_site() -> CallSite:
    return {(id(frame), frame.f_code): frame.f_lasti for frame in _frames_of_script()}


def is_in_loop_since(earlier: CallSite) -> bool:
    for frame in _frames_of_script():
        before = earlier.get((id(frame), frame.f_code))
        if any(frame.f_lasti in loop and before not in loop for loop in _loops(frame.f_code)):
            return True
        if before is not None:
            return False  # this function has made both calls
    return False


def _frames_of_script() -> list[FrameType]:
    frames = [frame for frame, _ in traceback.walk_stack(None)]
    return [frame for frame in frames if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES]


def _loops(code: CodeType) -> list[range]:
    """Each `for` loop reaches from its FOR_ITER to where that jumps at the end."""
    return [range(one.offset, one.argval) for one in dis.get_instructions(code) if one.opname == "FOR_ITER"]
