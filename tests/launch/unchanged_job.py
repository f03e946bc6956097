"""Training scripts that know nothing of the package. The arguments are the kind, a folder and the last step."""

import copy
import os
import sys
from pathlib import Path

import torch
import transformers

from tests.support import engines, scripts, trainers
from tests.support.training import job


def with_trainer(folder, steps, **options):
    class Later(transformers.Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            assert type(self) is Later, "it was registered while it was half built"

    trainer = trainers.make("ddp", folder, trainers.noisy(0), cls=Later, register=None, **options)
    trainer.add_callback(Stop(steps))
    return trainer


class Stop(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == self.step


def trainer(folder, steps):
    live = with_trainer(folder, steps)
    live.train()
    live.save_model(folder / "final")


def trainer_twice(folder, steps):
    for _ in range(2):
        with_trainer(folder, steps).train()


def copied(folder, steps):
    copy.deepcopy(trainers.make("single", folder, trainers.noisy(0), register=None)).train()


def only_model(folder, steps):
    with_trainer(folder, steps, save_only_model=True).train()


def own_register(folder, steps):
    import dist_tiedsave as dts

    live = with_trainer(folder, steps)
    dts.register(live, folder=folder / "own")
    live.train()


def split(folder, steps):
    engines.start_process_group("ddp")
    config = transformers.distributed.DistributedConfig(fsdp_size=2)
    model = transformers.LlamaForCausalLM.from_pretrained(folder.parent / "model", distributed_config=config)
    options = {"max_steps": 6, "save_steps": 3, "per_device_train_batch_size": 4, "learning_rate": 0.01}
    options["save_strategy"] = "no" if folder.name == "stock" else "steps"
    args = transformers.TrainingArguments(folder, use_cpu=True, report_to=[], **options)
    live = transformers.Trainer(model, args, train_dataset=trainers.ROWS, callbacks=[Stop(steps)])
    live.train()
    live.save_model(folder / "final")


def accelerator(folder, steps):
    live = job("zero2", register=None)
    live.train(range(steps))
    assert "save_checkpoint" not in vars(live.model), "the engine inside an Accelerator was registered"
    live.accelerator.save_state(folder / "state")


def engine(folder, steps):
    live = scripts.script("zero3")
    live.train(range(steps))
    live.model.save_checkpoint(folder, "state")


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), int(sys.argv[3]))
    sys.stdout.flush()
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        os._exit(0)  # gloo may abort while Python shuts down
