"""The folder of one role, such as `global_step_10/actor`, as verl's FSDP backend writes it.

model_world_size_2_rank_0.pt          each rank's state dict of DTensors, or under FSDP1 maybe of ShardedTensors
optim_world_size_2_rank_0.pt          its optimizer's state_dict(), by position
extra_state_world_size_2_rank_0.pt    its scheduler's state and its random states
huggingface/                          the config and the tokenizer
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.compat.peft import adapter_of_matrix
from dist_tiedsave.core.errors import DamagedError, TiedSaveError, UnsupportedError
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.foreign.archives import UnbuiltTensor, read_archive
from dist_tiedsave.foreign.checkpoint import Checkpoint
from dist_tiedsave.foreign.detect import VERL_FILE
from dist_tiedsave.foreign.flat_parameters import Fits, names_in_each
from dist_tiedsave.foreign.optimizer_state import SavedOptimizer, from_state_dict
from dist_tiedsave.foreign.rank_pickles import is_sharded, joined, ranks_of_one_copy
from dist_tiedsave.foreign.zero import Flat, cut_end_to_end
from dist_tiedsave.format.data_record import MOST_RANKS
from dist_tiedsave.storage import disk

# One parameter's state on each rank. It is empty on a rank that has none.
_States = list[dict[str, Any]]


class VerlFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.ranks = _number_of_ranks(folder)

    def weights(self) -> Checkpoint:
        with self._malformed():
            tensors = {name: joined(name, [own[name] for own in self._models]) for name in self._models[0]}
        optimizer_files = self._paths("optim")
        absent = [path.name for path in optimizer_files if not disk.exists(path)]
        written_by = f"verl, {self.ranks} ranks"
        return Checkpoint(tensors, self._paths("model"), written_by, absent=absent if len(absent) < self.ranks else [])

    def optimizer(self, weights: Checkpoint) -> SavedOptimizer | None:
        """None if it was not saved, or all of its files were deleted."""
        paths = self._paths("optim")
        if not any(map(disk.exists, paths)):
            return None
        by_rank = self._read("optim", "optimizer state")
        with self._malformed():
            groups = by_rank[0]["param_groups"]
            positions = [position for group in groups for position in group["params"]]
            states = {position: [own["state"].get(position, {}) for own in by_rank] for position in positions}
            states = {position: own for position, own in states.items() if any(own)}
            self._check_steps(states)
            if _are_flat(states, weights):
                return from_state_dict(self._by_name(groups, states, weights), paths[0], paths)
            whole = {position: _whole_state(own) for position, own in states.items()}
            return from_state_dict({"state": whole, "param_groups": groups}, paths[0], paths)

    def scheduler(self) -> dict[str, Any] | None:
        """Every rank's file has it."""
        path = next(filter(disk.exists, self._paths("extra_state")), None)
        with self._malformed():
            return read_archive(path)["lr_scheduler"] if path else None

    def step(self) -> int | None:
        """verl's own count, which its scheduler follows. It may step the optimizer several times for each."""
        numbers = (re.fullmatch(r"global_step_(\d{1,18})", path.name) for path in (self.folder, self.folder.parent))
        return next((int(found[1]) for found in numbers if found), None)

    @cached_property
    def _models(self) -> list[dict[str, Any]]:
        return self._read("model", "weights")

    def _paths(self, kind: str) -> list[Path]:
        return [self.folder / f"{kind}_world_size_{self.ranks}_rank_{rank}.pt" for rank in range(self.ranks)]

    def _read(self, kind: str, what: str) -> list[Any]:
        for rank, path in enumerate(self._paths(kind)):
            if not disk.exists(path):
                raise DamagedError(
                    f"{path} is missing, and it holds rank {rank}'s share of the {what}.",
                    remedy="If the nodes have separate disks, copy the files of every node into this folder.",
                )
        return [read_archive(path) for path in self._paths(kind)]

    @contextmanager
    def _malformed(self) -> Iterator[None]:
        try:
            yield
        except TiedSaveError:
            raise
        except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
            raise DamagedError(
                f"The files in {self.folder} do not fit together as verl's do ({error!r}).",
                remedy="Copy them again, from one save.",
            ) from error

    def _check_steps(self, states: Mapping[int, _States]) -> None:
        if any(len({float(own["step"]) for own in by_rank if "step" in own}) > 1 for by_rank in states.values()):
            raise DamagedError(
                f"The shards in {self.folder} are from different steps.", remedy="Copy them again, from one save."
            )

    def _by_name(self, groups: Sequence[Any], states: Mapping[int, _States], weights: Checkpoint) -> dict[str, Any]:
        """FSDP1's flat state, as a state dict of whole tensors."""
        sharded = [name for name, value in self._models[0].items() if is_sharded(value)]
        ranks = ranks_of_one_copy([own[sharded[0]] for own in self._models]) if sharded else [0]
        # Buffers are not sharded. Beside LoRA's matrices, all is frozen.
        names = [name for name in sharded or weights.tensors if adapter_of_matrix(name)] or sharded or weights.tensors
        states = {position: [own[rank] for rank in ranks] for position, own in states.items()}
        members = names_in_each([_fits(own) for own in states.values()], {n: weights.tensors[n] for n in names})
        if members is None:
            raise UnsupportedError(
                f"The optimizer state in {self.folder} is that of FSDP1's flat parameters, and their sizes do not "
                "prove which weights each holds.",
                remedy="Take the weights alone with load_model.",
            )
        names_at = dict(zip(states, members, strict=True))
        whole: dict[str, dict[str, Any]] = {}
        for position, own in states.items():
            whole |= _cut_flat_state(own, [weights.tensors[name] for name in names_at[position]])
        named = [{**g, "params": [name for at in g["params"] for name in names_at.get(at, ())]} for g in groups]
        return {"state": whole, "param_groups": named}


def _number_of_ranks(folder: Path) -> int:
    found = {int(match[1]) for name in disk.names_in(folder) if (match := VERL_FILE.fullmatch(name))}
    if len(found) > 1:
        raise DamagedError(
            f"{folder} has the files of several saves, on {' and '.join(map(str, sorted(found)))} ranks.",
            remedy="Move the older ones away.",
        )
    if not 0 < min(found) <= MOST_RANKS:
        raise DamagedError(f"The files in {folder} are named for {min(found)} ranks.", remedy="Restore their names.")
    return min(found)


def _is_moment(value: object) -> bool:
    return isinstance(value, UnbuiltTensor) or (isinstance(value, torch.Tensor) and value.ndim > 0)


def _are_flat(states: Mapping[int, _States], weights: Checkpoint) -> bool:
    moments = [value for by_rank in states.values() for own in by_rank for value in own.values() if _is_moment(value)]
    has_matrices = any(len(tensor.shape) > 1 for tensor in weights.tensors.values())
    return bool(moments) and has_matrices and all(getattr(value, "ndim", None) == 1 for value in moments)


def _whole_state(by_rank: _States) -> dict[str, Any]:
    return {
        key: joined(key, [own[key] for own in by_rank]) if _is_moment(value) else value
        for key, value in by_rank[0].items()
    }


def _fits(by_rank: _States) -> Fits:
    """A flat parameter is padded until it divides among the ranks. An original one lies on some of them as it is."""
    sizes = [max((len(value) for value in own.values() if _is_moment(value)), default=0) for own in by_rank]
    return lambda numel: numel == sum(sizes) or (len(set(sizes)) == 1 and -(-numel // len(sizes)) == sizes[0])


def _cut_flat_state(by_rank: _States, members: Sequence[TensorSpec]) -> dict[str, dict[str, Any]]:
    states: dict[str, dict[str, Any]] = {member.name: {} for member in members}
    shapes = {member.name: member.shape for member in members}
    for key, value in next(filter(None, by_rank)).items():
        if _is_moment(value):
            for tensor in cut_end_to_end(shapes, Flat([own[key] for own in by_rank if own]), None):
                states[tensor.name][key] = tensor
        else:
            for state in states.values():
                state[key] = value
    return states
