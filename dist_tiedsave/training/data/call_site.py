"""Where in its code the script is, for what its calls alone do not tell."""

from __future__ import annotations

import dis
import functools
import inspect
from dataclasses import dataclass
from types import CodeType, FrameType

from dist_tiedsave.compat.loaders import MAKE_LOADERS

_LIBRARIES = ("dist_tiedsave", *MAKE_LOADERS)

# The instruction that each of the script's running functions is at, by the id of its frame and its code.
CallSite = dict[tuple[int, CodeType], int]
# The line that each is at, outermost first. The test of a `while` loop is one line, but two sets of instructions.
Stack = tuple[tuple[CodeType, int], ...]
# A running FOR_ITER may be at its cache, which follows it.
_BYTES_OF_FOR_ITER = 4


@dataclass(frozen=True)
class Loop:
    """A `for` loop in one call of a function."""

    frame: tuple[int, CodeType]
    instructions: range

    @property
    def is_running(self) -> bool:
        return call_site().get(self.frame) in self.instructions


def running_loop() -> Loop | None:
    """The loop that is asking for its next item, through whichever wrappers and generators."""
    for frame in frames_of_script():
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            for loop in _loops(frame.f_code):
                if frame.f_lasti in loop[:_BYTES_OF_FOR_ITER]:
                    return Loop((id(frame), frame.f_code), loop)
    return None


def stack_of_script() -> Stack:
    return tuple((frame.f_code, frame.f_lineno) for frame in reversed(frames_of_script()))


def call_site() -> CallSite:
    return {(id(frame), frame.f_code): frame.f_lasti for frame in frames_of_script()}


def is_in_loop_since(earlier: CallSite) -> bool:
    """Whether the script is inside a loop that it has entered since an earlier call.

    After the first epoch, nothing else tells a script that prepares a loader for each epoch from one that prepares it
    once. Either way each sample comes once. This only decides whether the next epoch has the unbroken run's shuffle.
    """
    for frame in frames_of_script():
        before = earlier.get((id(frame), frame.f_code))
        if any(frame.f_lasti in loop and before not in loop for loop in _loops(frame.f_code)):
            return True
        if before is not None:
            return False  # this function has made both calls
    return False


def frames_of_script() -> list[FrameType]:
    """Innermost first. A list with this function's own frame would be a cycle, and keep the script's batches."""
    frames, frame = [], inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            frames.append(frame)
        frame = frame.f_back
    return frames


@functools.lru_cache(maxsize=64)
def _loops(code: CodeType) -> list[range]:
    """Each `for` loop reaches from its FOR_ITER to where that jumps at the end."""
    return [range(one.offset, one.argval) for one in dis.get_instructions(code) if one.opname == "FOR_ITER"]
