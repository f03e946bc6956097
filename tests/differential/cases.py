"""Every case of the differential suite. The lists are the libraries' own, so an upgrade adds its new entries."""

from dataclasses import dataclass

from transformers import SchedulerType
from transformers.training_args import OptimizerNames

from tests.support import peft_methods

ENGINES = ["single", "zero2", "zero3", "fsdp2"]
TRAINERS = ["sft", "dpo", "grpo", "reward", "sentence"]
SAVES = ["own_save", "own_save+lora", "copies_args", "reads", "reads+lora", "halves", "module", "value_head"]
AXES = {
    "peft": peft_methods.METHODS,
    "optim": [name.value for name in OptimizerNames],
    "scheduler": [name.value for name in SchedulerType],
    "trainer": [name + suffix for name in TRAINERS for suffix in ("", "+lora")],
    "save": [name + suffix for name in SAVES for suffix in ("", "+background")],
}


@dataclass(frozen=True)
class Case:
    axis: str
    value: str
    engine: str

    @property
    def name(self):
        return f"{self.axis}/{self.value}/{self.engine}"

    @property
    def options(self):
        """Those of `register`."""
        return {"background": True} if self.value.endswith("+background") else {}

    @property
    def ranks(self):
        return 1 if self.engine == "single" else 2


CASES = [Case(axis, value, engine) for engine in ENGINES for axis, values in AXES.items() for value in values]
BY_NAME = {case.name: case for case in CASES}
