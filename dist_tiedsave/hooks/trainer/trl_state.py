"""What TRL's trainers change in training and leave out of their checkpoints. Each is saved as a stateful object.

reference_model    with `sync_ref_model`, which moves it towards the trained model
rollouts           GRPO's and RLOO's completions, where later steps train on them again
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import send_to_device

from dist_tiedsave.compat import fsdp1, trl
from dist_tiedsave.core.errors import MismatchError
from dist_tiedsave.core.log import logger
from dist_tiedsave.engines.modules import unwrap
from dist_tiedsave.format.malformed import decoding
from dist_tiedsave.storage import disk
from dist_tiedsave.training.resume.phases import Resume
from dist_tiedsave.training.run import Run
from dist_tiedsave.training.state.pickles import load_safely
from dist_tiedsave.training.state.stateful import frame_file
from dist_tiedsave.transfer.team import Team

_REFERENCE, _ROLLOUTS = "reference_model", "rollouts"


def objects_of(trainer: Any) -> dict[str, Any]:
    """Empty for any other Trainer."""
    objects: dict[str, Any] = {}
    reference = trl.synced_reference(trainer)
    if isinstance(reference, fsdp1.wrapper_classes()):
        objects[_REFERENCE] = _GatheredModel(reference)
    elif reference is not None:
        objects[_REFERENCE] = unwrap(reference)
    if trl.reuses_rollouts(trainer):
        objects[_ROLLOUTS] = _Rollouts(trainer)
    return objects


def objects_to_load(team: Team, trainer: Any, resume: Resume, run: Run) -> dict[str, Any]:
    """Those that the checkpoint has. Refuses rollouts that this run cannot go on with. Collective."""
    saved = (resume.state.objects or []) if resume.state else []
    live = objects_of(trainer)
    if _ROLLOUTS in live and (trainer.args.ignore_data_skip or "data" in run.fresh):
        del live[_ROLLOUTS]
        trl.set_rollouts(trainer, [], 0)  # an epoch begins with a generation
    objects = {name: value for name, value in live.items() if name in saved}
    _check_absent(team, trainer, resume, run, absent=live.keys() - objects.keys())
    if _ROLLOUTS in objects:
        own = _misfit(objects[_ROLLOUTS], resume, team.rank)
        if misfit := team.decide(own, lambda of_ranks: next(filter(None, of_ranks), None)):
            _refuse_or_say(f"{resume.path} is between two uses of one generation, and {misfit}.", run, team)
            del objects[_ROLLOUTS]
    return objects


def _check_absent(team: Team, trainer: Any, resume: Resume, run: Run, absent: set[str]) -> None:
    """Stock checkpoints and those of earlier releases have neither. That matters only at some steps."""
    if not absent:
        return
    step, args = resume.position(run).step, trainer.args
    if _REFERENCE in absent and step >= getattr(args, "ref_model_sync_steps", 0):
        cause = f"{resume.path} has no reference model, which sync_ref_model had moved by then."
        if run.strict:
            raise MismatchError(
                f"{cause} Nothing was loaded. To go on with the one that the script builds, give register strict=False."
            )
        if team.rank == 0:
            logger.warning("%s With strict=False, it starts as the script built it.", cause)
    if _ROLLOUTS in absent and step * args.gradient_accumulation_steps % _Rollouts(trainer).uses:
        _refuse_or_say(f"{resume.path} is between two uses of one generation, and has no rollouts.", run, team)


def _misfit(rollouts: _Rollouts, resume: Resume, rank: int) -> str | None:
    """Why this rank cannot train on the rest of the saved generation. None if it can, or if there is no rest."""
    path = resume.files / frame_file(_ROLLOUTS, rank)
    if not disk.exists(path):
        path = resume.files / frame_file(_ROLLOUTS)
    saved = load_safely(path)
    with decoding(path):
        if saved["batches"] == []:
            return None
        if saved["batches"] is None:
            return "its rollouts held objects that are not saved, since loading them would run code"
        changed = [
            f"{name} was {saved['settings'][name]} and is now {value}"
            for name, value in rollouts.settings().items()
            if saved["settings"][name] != value
        ]
    return ", and ".join(changed) or None


def _refuse_or_say(cause: str, run: Run, team: Team) -> None:
    if run.strict:
        raise MismatchError(
            f"{cause} Nothing was loaded. Resume as it was saved, or from a step at which a generation ends. "
            "To generate anew, give register strict=False."
        )
    if team.rank == 0:
        logger.warning("%s With strict=False, the trainer generates anew.", cause)


@dataclass(frozen=True)
class _Rollouts:
    trainer: Any

    @property
    def uses(self) -> int:
        """How many batches one generation lasts for."""
        return int(self.trainer.args.steps_per_generation * self.trainer.num_iterations)

    def settings(self) -> dict[str, int]:
        args = self.trainer.args
        return {
            "world_size": args.world_size,
            "per_device_train_batch_size": args.per_device_train_batch_size,
            "steps_per_generation": args.steps_per_generation,
            "num_iterations": self.trainer.num_iterations,
        }

    def state_dict(self) -> dict[str, Any]:
        """`batches` is empty where the next step generates, and None where they cannot be stored."""
        done = trl.batches_done(self.trainer)
        batches = trl.rollouts_of(self.trainer) if done % self.uses else []
        return {"done": done, "settings": self.settings(), "batches": batches if _is_plain(batches) else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        done = state["done"] if state["settings"] == self.settings() else 0
        trl.set_rollouts(self.trainer, send_to_device(state["batches"], self.trainer.accelerator.device), done)


def _is_plain(value: Any) -> bool:
    """Whether it loads with weights_only=True."""
    if type(value) is dict:
        return _is_plain(list(value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (torch.Tensor, bool, int, float, str)


@dataclass(frozen=True)
class _GatheredModel:
    """An FSDP1 model, whose whole weights go to CPU memory one unit at a time."""

    model: Any

    def state_dict(self) -> Any:
        from torch.distributed.fsdp import FullStateDictConfig, StateDictType

        config = FullStateDictConfig(offload_to_cpu=self.model.compute_device.type != "cpu")
        with self.model.state_dict_type(self.model, StateDictType.FULL_STATE_DICT, config):
            return self.model.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.model.load_state_dict(state)
