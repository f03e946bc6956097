"""The scripts that leave the loop to Trainer."""

from accelerate import PartialState
from torch.utils.data import SequentialSampler
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

import dist_tiedsave as dts
from tests.loops import data
from tests.loops.starts import Killed

EVALUATIONS = {"never": "no", "each epoch": "epoch", "every 3 steps": "steps"}


class Stops(TrainerCallback):
    """Asks for the checkpoint, and kills the run when it is about to take the next step."""

    def __init__(self, start, trace):
        self.start, self.trace, self.has_asked = start, trace, False

    def on_epoch_begin(self, *_, **__):
        self.trace.passes += 1

    def on_step_begin(self, args, state, control, **_):
        if self.has_asked:
            raise Killed

    def on_step_end(self, args, state, control, **_):
        if self.start.script.save == "after the step" and state.global_step == self.start.stop:
            self.has_asked = control.should_save = True

    def on_epoch_end(self, args, state, control, **_):
        if self.start.script.save == "after the epoch" and round(state.epoch) == self.start.stop:
            self.has_asked = control.should_save = True


def trainer_class(start, rank, trace):
    script = start.script

    class ScriptsTrainer(Trainer):
        def _get_train_sampler(self, *arguments):
            if script.source == "sequential":
                return SequentialSampler(self.train_dataset)
            if script.source == "weighted":
                return data.weighted(self.train_dataset)
            return super()._get_train_sampler(*arguments)

        def get_train_dataloader(self):
            return data.loader(script, rank, start.ranks)[0] if script.stateful else super().get_train_dataloader()

        def training_step(self, *arguments, **options):
            trace.step = self.state.global_step
            return super().training_step(*arguments, **options)

    return ScriptsTrainer


def train(start, rank, trace, model, cleanup):
    script = start.script
    PartialState(cpu=True)
    arguments = TrainingArguments(
        str(start.folder),
        accelerator_config={"use_configured_state": True, "dispatch_batches": False if script.no_dispatch else None},
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
        ddp_find_unused_parameters=False,
        seed=script.seed,
        optim="sgd" if script.optimizer == "sgd" else "adamw_torch",
        learning_rate=0.02,
        num_train_epochs=script.epochs,
        max_steps=script.max_steps or -1,
        per_device_train_batch_size=script.batch_size,
        per_device_eval_batch_size=1,
        gradient_accumulation_steps=script.accumulation,
        dataloader_num_workers=script.workers,
        dataloader_drop_last=script.drop_last,
        eval_strategy=EVALUATIONS[script.evaluation],
        eval_steps=3,
        save_strategy="steps" if start.saver else "no",
        save_steps=10_000,
    )
    trainer = trainer_class(start, rank, trace)(
        model,
        arguments,
        data_collator=data.collator(script),
        train_dataset=data.dataset(script, rank, start.ranks),
        eval_dataset=data.held_out(),
        callbacks=[Stops(start, trace)],
    )
    trainer.remove_callback(PrinterCallback)
    if start.saver == "ours":
        cleanup.enter_context(dts.register(trainer)).resume()
        trainer.train()
    else:
        trainer.train(resume_from_checkpoint=start.number > 0)
