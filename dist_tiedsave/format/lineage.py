r"""Which run wrote a checkpoint, and what that run descends from.

A *run* here lasts from one start or resume to the next. For example, with `a` writing steps 10, 20 and 30, and `b`
going back to step 10:

    a: 10 -- 20 -- 30
        \
    b:   11 -- 12

The checkpoints of `b` have `ancestors={a: the time of 10}`. So `b` may delete 10, 11 and 12, but neither 20 nor 30.
"""

from __future__ import annotations

import msgspec

from dist_tiedsave.format.data_record import Count


class Lineage(msgspec.Struct, frozen=True):
    run: str
    # Microseconds since 1970, raised where need be to follow all that the run found in its folder, whatever the clocks.
    written: Count
    # The name of the checkpoint that the run was resumed from.
    resumed_from: str | None = None
    # For each earlier run that this one descends from, `written` of the checkpoint at which it was resumed.
    ancestors: dict[str, Count] = {}
    # The checkpoints beside this one that have no lineage, by name. Any other such checkpoint was written later.
    unrecorded: list[str] = []
    # Those among them that the run descends from.
    adopted: list[str] = []
    # Each `fresh=` that this run or an ancestor in its folder began with, sorted and without "lr".
    fresh: list[list[str]] = []

    def descends_from(self, other: Lineage) -> bool:
        last = self.written if other.run == self.run else self.ancestors.get(other.run, -1)
        return other.written <= last
