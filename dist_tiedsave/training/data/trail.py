"""What a pass has drawn and fetched around the place that training has reached.

A loader runs ahead of the training: workers prefetch, Accelerate fetches one batch ahead, and a script may save before
it steps on the batch that it holds. So each note is kept by its *position*, the number of this rank's items before it,
until the training has passed that.
"""

from __future__ import annotations

from collections import deque
from typing import Any

from dist_tiedsave.training.data.place import Digests, RankState
from dist_tiedsave.training.state.rng import CpuStates

# How many indices the witness has from the start of an order, and again from just before the place.
WITNESSES = 16
_WITNESS_BATCHES = 4
# A longer gradient accumulation than this many batches loses its oldest notes.
_MOST_FETCHES = 1024


class Trail:
    def __init__(self, per_fetch: int) -> None:
        # A stream's witness covers this many items, since a shuffle may give one right sample by chance.
        self._reach = max(WITNESSES, _WITNESS_BATCHES * per_fetch)
        # Each index with its position on this rank, and in the order of all ranks.
        self.indices: deque[tuple[int, int, int]] = deque()
        # How often the sampler has been asked for an item.
        self.drawn = 0
        # The generators before the fetch at a position, since a dataset or a collate function may draw from them.
        self.generators: dict[int, CpuStates] = {}
        # A thread of the script fetches, and shares the generators with the training, so no state of theirs is kept.
        self.is_threaded = False
        # Of the batch that ends at a position.
        self.digests: dict[int, Digests] = {}
        # The state of the loader or the dataset at a position, and the key under which a checkpoint has it.
        self.states: deque[tuple[int, str, Any]] = deque()

    def forget_before(self, position: int) -> None:
        while self.indices and self.indices[0][0] < position - WITNESSES:
            self.indices.popleft()
        while len(self.states) > 1 and self.states[1][0] <= position - self._reach:
            self.states.popleft()
        for notes, oldest in ((self.generators, position), (self.digests, position - self._reach)):
            while notes and (next(iter(notes)) < oldest or len(notes) > _MOST_FETCHES):
                del notes[next(iter(notes))]

    def witnesses(self, position: int) -> dict[int, int]:
        return {
            in_order: index for own, in_order, index in list(self.indices) if position - WITNESSES <= own < position
        }

    def state_at(self, position: int) -> RankState:
        """What a resume at this position needs. A thread of the script may be fetching meanwhile."""
        state: Any = RankState(drawn=self.drawn)
        generators, digests = self.generators.copy(), self.digests.copy()
        if position in generators:
            state["before_fetches"] = [states for at, states in sorted(generators.items()) if at >= position]
        if position in digests:
            state["digests"] = tuple(digests[position])
            before = [at for at in digests if position - self._reach < at < position]
            state["earlier_digests"] = {at: tuple(digests[at]) for at in before}
        # A state from before the witness, so that reading on from it comes to that.
        if earlier := [note for note in list(self.states) if note[0] < position]:
            far_enough = [note for note in earlier if note[0] <= position - self._reach]
            state["state_at"], key, value = far_enough[-1] if far_enough else earlier[0]
            state[key] = value
        result: RankState = state
        return result
