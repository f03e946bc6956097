"""Where in its code the script is, for what its calls alone do not tell."""

from __future__ import annotations

import bisect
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
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_NEVER_FALL_THROUGH = (
    "JUMP_FORWARD",
    "JUMP_BACKWARD",
    "JUMP_ABSOLUTE",
    "RETURN_VALUE",
    "RETURN_CONST",
    "RAISE",
    "RERAISE",
)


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


def comes_back_to(site: CallSite, *, since: CallSite) -> bool:
    """Whether a loop that the script is in can take it to an earlier call again, without passing the call `since`.

    After the first epoch, nothing else tells a script that makes a loader for each epoch from one that makes it once.
    Either way each sample comes once. This only decides whether the next epoch has the unbroken run's shuffle.
    """
    for frame in frames_of_script():
        key, code = (id(frame), frame.f_code), frame.f_code
        if key in site and _can_reach(code, frame.f_lasti, site[key], avoiding=since.get(key)):
            return True
        if key in since:
            return False  # a loop further out would make both calls again
    return False


def _can_reach(code: CodeType, start: int, goal: int, *, avoiding: int | None) -> bool:
    """Follows the jumps from one instruction to another. An exception's way, as of a retry, does not count."""
    instructions = list(dis.get_instructions(code))
    offsets = [one.offset for one in instructions]
    lines = {offset: line for first, end, line in code.co_lines() for offset in range(first, end)}

    def number_of(offset: int) -> int:
        return bisect.bisect_right(offsets, offset) - 1  # a running instruction may be at its cache

    def in_source(number: int) -> tuple[int | None, str]:
        """The test of a `while` loop is compiled twice."""
        return lines[offsets[number]], instructions[number].opname

    reached: set[int] = set()
    to_follow = [number_of(start)]
    closed = set() if avoiding is None else {number_of(avoiding)}
    while to_follow:
        one = instructions[number := to_follow.pop()]
        following = set() if one.opname.startswith(_NEVER_FALL_THROUGH) else {number + 1}
        if one.opcode in _JUMPS:
            following.add(number_of(one.argval))
        to_follow += following - reached - closed
        reached |= following
    return in_source(number_of(goal)) in map(in_source, reached - closed)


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
