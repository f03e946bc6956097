"""Every case of the differential suite. The lists are the libraries' own, so an upgrade adds its new entries."""

from dataclasses import dataclass

from transformers import SchedulerType
from transformers.training_args import OptimizerNames

from tests.support import peft_methods

ENGINES = ["single", "zero2", "zero3", "fsdp2"]
TRAINERS = ["sft", "dpo", "grpo", "reward", "sentence"]
AXES = {
    "peft": peft_methods.METHODS,
    "optim": [name.value for name in OptimizerNames],
    "scheduler": [name.value for name in SchedulerType],
    "trainer": [name + suffix for name in TRAINERS for suffix in ("", "+lora")],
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
    def ranks(self):
        return 1 if self.engine == "single" else 2


CASES = [Case(axis, value, engine) for engine in ENGINES for axis, values in AXES.items() for value in values]
BY_NAME = {case.name: case for case in CASES}
