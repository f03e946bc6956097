"""A training script for torchrun that is started again and again. It has dropout, a shuffled loader with workers,
gradient accumulation and a schedule.

Its arguments are the front end, the engine, a folder and the number of epochs. It adds a byte to `progress` in the
folder when it starts, and at each batch.
"""

import faulthandler
import signal
import sys
import time
from pathlib import Path

import torch
from accelerate.utils import set_seed
from torch.utils.data import DataLoader
from transformers import default_data_collator

import dist_tiedsave as dts
from tests.support import engines, trainers
from tests.support.training import linear_decay

# Neither the batch nor the accumulation divides this, so each epoch ends with padding and a short step.
ROWS = trainers.ROWS[:26]
STEPS_PER_EPOCH = 4
# Timed checkpoints give the signal saves to fall into.
OPTIONS = {"signals": [signal.SIGTERM], "every": "0.7s", "keep_state": 2}


def note_start(note):
    """Only when all ranks have registered: until then a signal ends a rank, as it does in any script."""
    torch.distributed.barrier()
    note()


def with_accelerate(engine, folder, epochs, note):
    config = {"deepspeed_config": {"gradient_accumulation_steps": 2}} if engine in engines.ZERO else {}
    accelerator = engines.start(engine, gradient_accumulation_steps=2, **config)
    handle = dts.register(accelerator, folder=folder, **OPTIONS)
    set_seed(accelerator.process_index)
    loader = DataLoader(ROWS, batch_size=2, shuffle=True, num_workers=2, collate_fn=default_data_collator)
    loader = accelerator.prepare(loader)
    schedule = linear_decay(2 * epochs * STEPS_PER_EPOCH)
    model, optimizer, scheduler = engines.prepare(accelerator, engine, trainers.noisy(0), None, schedule)
    note_start(note)
    for _ in range(handle.resume().epoch, epochs):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                note()
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if handle.due():
                accelerator.save_state()
    return model


def with_trainer(engine, folder, epochs, note):
    options = {"max_steps": -1, "num_train_epochs": epochs, "gradient_accumulation_steps": 2, "save_strategy": "no"}
    if engine in engines.ZERO:
        options["deepspeed"] = {"gradient_accumulation_steps": "auto"}
    model = trainers.noisy(0)
    trainer = trainers.make(engine, folder, model, register=None, rows=ROWS, dataloader_num_workers=2, **options)
    trainer.args.per_device_train_batch_size = trainer._train_batch_size = 2
    model.model.norm.register_forward_hook(lambda *_: note())
    handle = dts.register(trainer, background=True, **OPTIONS)
    note_start(note)
    handle.resume()
    trainer.train()
    return trainer.model_wrapped


def main():
    front_end, engine, folder, epochs = sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4])
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a fork has torchrun's own handler
    faulthandler.register(signal.SIGUSR2)  # the test asks where a job hangs

    def note():
        if torch.distributed.get_rank() == 0:
            with open(folder / "progress", "a") as file:
                file.write(".")
        time.sleep(0.02)

    train = with_trainer if front_end == "trainer" else with_accelerate
    model = train(engine, folder / "run", epochs, note)
    engines.assert_wrapped(engine, model)
    weights = engines.gathered(model)
    if torch.distributed.get_rank() == 0:
        torch.save(weights, folder / "final.pt")
    torch.distributed.barrier()


if __name__ == "__main__":
    main()
