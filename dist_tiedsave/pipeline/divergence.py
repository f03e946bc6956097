"""Tells whether a checkpoint's trained weights or optimizer state have become NaN or infinite."""

from __future__ import annotations

from dist_tiedsave.core.plan import Entry, File
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.pipeline.contents import Contents
from dist_tiedsave.storage.finite import NonFinite, non_finite_in
from dist_tiedsave.storage.series import OPTIMIZER_FILES
from dist_tiedsave.transfer.team import Team

# How many names a manifest records.
_MOST_NAMES = 8


class ValueWatch:
    """Looks at the bytes that this rank writes, in the pass that makes their checksums."""

    def __init__(self) -> None:
        # By the stem of the set and the name of the tensor.
        self._found: dict[tuple[str, str], NonFinite] = {}

    def __call__(self, file: File, entry: Entry, data: memoryview) -> None:
        kind = non_finite_in(data, entry.tensor.dtype)
        if kind and self._found.get((file.set.stem, entry.tensor.name)) != "NaN":
            self._found[file.set.stem, entry.tensor.name] = kind

    def diverged(self, team: Team, contents: Contents) -> list[str]:
        """The first few tensors, of all ranks, that show that training has diverged. Collective.

        a tensor that is                      counts if it holds
        optimizer state                       NaN or infinity
        a trained weight, or its master       the same, but only NaN where the run began with infinite weights
        a frozen weight, a buffer or other    never
        """
        ranks = team.gather((self._found, contents.has_infinite_weights, contents.non_finite))

        def decide() -> list[str]:
            allows_infinity = any(allows for _, allows, _ in ranks)
            found = [item for of_rank, _, _ in ranks for item in of_rank.items()]
            trained = {(s.stem, t.name) for s in contents.sets for t in s.tensors if _is_trained(t)} if found else set()
            weights, others = [], [name for _, _, names in ranks for name in names]
            for (stem, name), kind in found:
                is_optimizers = OPTIMIZER_FILES.fullmatch(stem) is not None
                if is_optimizers and not name.startswith("master/"):
                    others.append(name)
                elif (is_optimizers or (stem, name) in trained) and (kind == "NaN" or not allows_infinity):
                    weights.append(name)
            return [*sorted(set(weights)), *sorted(set(others))][:_MOST_NAMES]

        return team.lead(decide)


def _is_trained(tensor: TensorSpec) -> bool:
    if tensor.conversion:
        return any(map(_is_trained, tensor.conversion.inputs.values()))
    return tensor.trainable and tensor.is_parameter
