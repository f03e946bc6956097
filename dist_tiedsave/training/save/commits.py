"""Tells the script of its committed checkpoints. A background save ends in its own thread, and `on_commit` must not."""

from __future__ import annotations

import atexit
import os
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial

from dist_tiedsave.hosts import FrontEnd
from dist_tiedsave.pipeline.reentry import users_code
from dist_tiedsave.pipeline.save.background import failing_the_job, wait_in_silence
from dist_tiedsave.pipeline.save.contents import Report
from dist_tiedsave.training.notices import tell_of_save
from dist_tiedsave.training.policy import OnCommit

# These are of the whole process, since one front end's save may prune another's checkpoint.
_calls: deque[Callable[[], object]] = deque()
_with_callback: weakref.WeakSet[Commits] = weakref.WeakSet()
os.register_at_fork(after_in_child=_calls.clear)


class Commits:
    """Those of one front end."""

    def __init__(self, on_commit: OnCommit | None) -> None:
        self._on_commit = on_commit
        self.last: Report | None = None
        if on_commit:
            _with_callback.add(self)

    def note(self, front_end: FrontEnd, report: Report, *, is_rank_0: bool) -> None:
        """In the thread that has made the save."""
        self.last = report
        if is_rank_0:
            tell_of_save(front_end, report)
            if self._on_commit:
                _calls.append(partial(self._on_commit, report))


def call_on_commit() -> None:
    """In the training thread, for the saves that have ended."""
    while _calls:
        with users_code():
            _calls.popleft()()


def call_on_commit_of_all() -> None:
    """Also for the saves in flight. It leaves their failures to the call that would have raised them."""
    if _with_callback:
        wait_in_silence()
    call_on_commit()


@atexit.register
def _at_exit() -> None:
    with failing_the_job():
        call_on_commit_of_all()
