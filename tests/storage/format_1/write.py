"""The runs that wrote trainer/, peft/, native/, registered_model.pt and recorded.json. The tests resume them.

Those files stand for all that release 0.1.0 wrote, so they are never written again. This was the command, in the
repository's root, where RELEASED is a checkout of commit a947646:

    PYTHONPATH=$RELEASED:$PWD python tests/storage/format_1/write.py $RELEASED
"""

from tests.support import environment  # noqa: F401

# isort: split
import json
import os
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

import deepspeed
import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainerCallback

import dist_tiedsave as dts
from tests.support import engines, models, peft_methods, trainers
from tests.support.ranks import run
from tests.support.training import GLOBAL_BATCH, job, linear_decay

HERE = Path(__file__).parent
SAVED_AT, STEPS = 3, 7
TINY = {"hidden_size": 8, "intermediate_size": 5, "num_hidden_layers": 1}


def tiny_llama(seed):
    return models.llama(seed, **TINY)


def tiny_base():
    """Not through `from_pretrained`.

    Release 0.1.0 could not save an adapter of such a model in train mode, and a pickle of one has its folder's path.
    """
    return models.randomized(LlamaForCausalLM(LlamaConfig(**models.SMALL | TINY, tie_word_embeddings=True)), 0)


def tiny_lora(seed):
    return peft_methods.build("lora", seed, tiny_base())


class Notes:
    def __init__(self, values):
        self.values = values

    def state_dict(self):
        return self.values

    def load_state_dict(self, values):
        self.values = values


def accelerate_job(engine, build, seed, notes, **options):
    live = job(engine, model=build, seed=seed, scheduler=linear_decay(40), register=options)
    live.accelerator.register_for_checkpointing(notes)
    return live


def trainer_job(engine, folder, seed, callbacks=None):
    """Every batch is the whole data set, so the order in which a version of Trainer shuffles it does not matter."""
    options = {"max_steps": STEPS, "save_steps": SAVED_AT, "logging_steps": 1, "rows": trainers.ROWS[:GLOBAL_BATCH]}
    return trainers.make(engine, folder, tiny_llama(seed), callbacks=callbacks, **options)


def losses_after_the_save(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry][SAVED_AT:]


def write_with_accelerate(engine, build, folder, **options):
    # DeepSpeed would add a copy of its zero_to_fp32.py, which is larger than the checkpoint and which no load reads.
    deepspeed.DeepSpeedEngine._copy_recovery_script = lambda *_: None
    live = accelerate_job(engine, build, 0, Notes({"best": 0.25, "seen": torch.arange(5)}), **options)
    live.train(range(SAVED_AT))
    live.accelerator.save_state(folder)
    return {"weights": models.digest(live.weights()), "losses": live.train(range(SAVED_AT, STEPS))}


def write_with_trainer():
    digests = []

    class NoteWeights(TrainerCallback):
        def on_save(self, *_, **__):
            digests.append(models.digest(engines.gathered(trainer.model_wrapped)))

    trainer = trainer_job("zero2", "trainer", 0, [NoteWeights()])
    trainer.train()
    return {"weights": digests[0], "losses": losses_after_the_save(trainer)}


def write_pickle():
    model = tiny_base()
    dts.register(model, max_shard_size=1000)
    torch.save(model, "registered_model.pt")
    return {"weights": models.digest(models.weights(model))}


def main(released):
    def on_released(write, ranks):
        def work(rank):
            assert Path(dts.__file__).is_relative_to(released), dts.__file__
            return write()

        return run(work, ranks, limit=300)[0]

    os.chdir(HERE)  # paths get into the pickles, so they are all relative
    recorded = {
        "versions": {name: version(name) for name in ("torch", "accelerate", "deepspeed", "transformers", "peft")},
        "trainer": on_released(write_with_trainer, 2),
        "peft": on_released(lambda: write_with_accelerate("fsdp2", tiny_lora, "peft"), 2),
        "native": on_released(lambda: write_with_accelerate("zero2", tiny_llama, "native", native=True), 2),
        "registered_model": on_released(write_pickle, 1),
    }
    for later in set(Path("trainer").iterdir()) - {Path(f"trainer/checkpoint-{SAVED_AT}")}:
        shutil.rmtree(later)
    Path("recorded.json").write_text(json.dumps(recorded, indent=2) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
