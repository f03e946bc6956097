"""Runs one case's script on real ranks, with or without `register`, and notes how far it gets.

One launch goes through all the steps, because starting ranks costs about as much as training them:

    train       four steps
    checkpoint  after the second
    export      `trainer.save_model`
    reload      the stock loader on that export, against the live model's outputs
    resume      a new model and a new Trainer from the checkpoint, against the unbroken run's weights

A step that raises ends its launch, since the ranks may then be out of step. What does not depend on it gets another.
"""

import json
import math
import re
from dataclasses import dataclass, field

import huggingface_hub
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, GradientState, PartialState
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from tests.differential import files, scripts, watchdog
from tests.support import engines, models, ranks

_COLOURS = re.compile(r"\x1b\[\d+m")


@dataclass
class Outcome:
    errors: dict = field(default_factory=dict)  # by step
    losses: list | None = None
    weights: str | None = None  # a digest
    # The largest difference from the live outputs, and from the unbroken run's weights.
    reload: float | None = None
    resume: float | None = None
    # From the manifest, where the checkpoint has one.
    save_format: int | None = None
    reason: str | None = None
    # What other code finds in the folders, by the moment at which it looks. Only the axis "save" looks.
    files: dict = field(default_factory=dict)


def observe(case, folder, register=None, limit=90, *, only_trains=False):
    """`register(trainer)` is the one line that the script has or lacks."""
    folder.mkdir(parents=True)
    outcome = Outcome()

    def launch(steps):
        notes = folder / "notes.jsonl"
        notes.write_text("")
        try:
            ranks.run(lambda rank: _Rank(case, folder, register, rank).go(steps), case.ranks, limit=limit)
        except AssertionError as error:
            (folder / f"{'-'.join(steps)}.log").write_text(str(error))
            return _read(notes, outcome, str(error))
        return _read(notes, outcome, None)

    if only_trains:
        launch(["train"])
        return outcome
    failed = launch(["train", "checkpoint", "export", "resume"])
    # We make a dry run of a save before the first step, so a fault in saving can stop our training at once.
    if failed == "checkpoint" or (failed == "train" and register):
        outcome.errors = {"checkpoint": outcome.errors[failed]}
        launch(["train", "export"])
    elif failed in ("export", "reload"):
        launch(["resume"])
    for manifest in folder.glob("run/checkpoint-*/tiedsave.json"):
        state = json.loads(manifest.read_text())["state"]
        if state is None:
            continue  # an export has replaced the checkpoint's manifest
        outcome.reason = state.get("stock_weights") or state["native"]
        outcome.save_format = 3 if state.get("stock_weights") else 2 if state["native"] else 1
    return outcome


def _read(notes, outcome, logs):
    """Adds the ranks' notes to `outcome`. Returns the step that ended the launch, if one did."""
    step = "train"
    for line in notes.read_text().splitlines():
        note = json.loads(line)
        step = note.pop("step")
        if "error" in note:  # the first is the cause, and the other rank's follows from it
            outcome.errors[step] = note["error"]
            return step
        vars(outcome).update(note)
    if logs is None:
        return None
    outcome.errors[step] = "it runs out of time" if "Timeout (" in logs else f"a rank died, with {logs.splitlines()[0]}"
    return step


def _distance(found, expected):
    """The largest difference between two dicts of tensors, which is 0 only where all are equal."""
    if found.keys() != expected.keys() or any(found[name].shape != expected[name].shape for name in found):
        return math.inf
    gaps = [(found[name].double() - value.double()).abs().flatten() for name, value in expected.items()]
    return torch.cat(gaps).nan_to_num(math.inf, math.inf).max().item()


def _weights(model):
    return {name: value.to_dense() for name, value in engines.gathered(model).items()}


class _Rank(transformers.TrainerCallback):
    def __init__(self, case, folder, register, rank):
        self.case, self.folder, self.register, self.rank = case, folder, register, rank
        self.script = scripts.script_of(case)
        self.step, self.steps_taken = "train", 0

    def note(self, **found):
        with open(self.folder / "notes.jsonl", "a") as notes:
            notes.write(json.dumps({"step": self.step, **found}) + "\n")

    def begin(self, step):
        self.step = step
        self.note()

    def on_step_end(self, args, state, control, **_):
        self.steps_taken += 1
        control.should_save &= state.global_step == args.save_steps  # no step reads the one at the end
        if control.should_save:
            self.begin("checkpoint")

    def on_step_begin(self, args, state, control, **_):
        if self.step == "checkpoint":
            self.begin("train")

    def go(self, steps):
        huggingface_hub.constants.HF_HUB_OFFLINE = True
        torch.compiler.set_stance("force_eager")  # torchao would take a minute to compile its step
        self.distributed_type = engines.start_process_group(self.case.engine).distributed_type
        watchdog.watch(self.folder / "busy", lambda: self.note(error="it hangs"))
        try:
            if "train" in steps:
                self.export(self.train("checkpoint" in steps))
            if "resume" in steps:
                self.resume()
        except Exception as error:
            words = _COLOURS.sub("", str(error)).split()
            self.note(error=f"{type(error).__name__}: {' '.join(words)[:400]}")
            raise

    def trainer(self, seed, out, **arguments):
        # An engine's settings outlive its Trainer in shared state. All of that goes but the process group.
        AcceleratorState._reset_state()
        GradientState._reset_state()
        PartialState().distributed_type = self.distributed_type
        unset_hf_deepspeed_config()
        transformers.set_seed(seed)
        trainer = self.script.trainer(seed, scripts.common_arguments(self.case, self.folder / out) | arguments)
        trainer.add_callback(self)
        if self.register:
            self.register(trainer)
        return trainer

    def train(self, checkpoints):
        trainer = self.trainer(0, "run", save_strategy="steps" if checkpoints else "no")
        before = _weights(trainer.model)
        trainer.train()
        engines.assert_wrapped(self.case.engine, trainer.model_wrapped)
        weights = _weights(trainer.model_wrapped)
        moved = _distance(weights, before)
        if moved == 0 or not all(value.isfinite().all() for value in weights.values()):
            raise ValueError("training leaves the weights as they were, or not finite")
        if self.rank == 0:
            torch.save(weights, self.folder / "unbroken.pt")
            losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
            self.note(losses=losses, weights=models.digest(weights))
        return trainer

    def export(self, trainer):
        self.begin("export")
        trainer.save_model(str(self.folder / "final"))
        self.meet()
        if self.rank == 0 and self.case.axis == "save":
            self.note_files(trainer)
        self.begin("reload")
        trainer.model_wrapped.eval()
        with torch.no_grad():
            live = self.script.outputs(trainer.model_wrapped)
            if self.rank == 0:
                with models.no_engine():
                    reloaded = self.script.outputs(self.script.reload(self.folder / "final").eval())
                self.note(reload=_distance({"outputs": reloaded}, {"outputs": live}))
        self.meet()

    def note_files(self, trainer):
        folders = {"the checkpoint": f"run/checkpoint-{trainer.args.save_steps}", "the export": "final"}
        at_the_end = {f"at the end, {role}": files.look_at(self.folder / name) for role, name in folders.items()}
        self.note(files=self.script.seen | at_the_end)

    def resume(self):
        self.begin("resume")
        trainer = self.trainer(1, "resumed")
        self.steps_taken = 0
        trainer.train(resume_from_checkpoint=str(self.folder / f"run/checkpoint-{trainer.args.save_steps}"))
        if self.steps_taken != trainer.args.max_steps - trainer.args.save_steps:
            raise ValueError(f"the resumed run takes {self.steps_taken} steps")
        weights = _weights(trainer.model_wrapped)
        if self.rank == 0:
            self.note(resume=_distance(weights, torch.load(self.folder / "unbroken.pt")))

    def meet(self):
        """Keeps the ranks in the same step, so that a fault is noted under the step that has it."""
        if self.case.ranks > 1:
            dist.barrier()
