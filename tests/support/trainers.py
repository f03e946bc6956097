"""A real Trainer on any engine."""

import os

from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast, Trainer, TrainingArguments

import dist_tiedsave as dts
from tests.support import engines, models
from tests.support.models import llama
from tests.support.ranks import run
from tests.support.training import GLOBAL_BATCH, batch

ROWS = [{"input_ids": row, "labels": row} for step in range(4) for row in batch(step)["input_ids"].tolist()]


def tokenizer():
    vocabulary = WordLevel({f"w{i}": i for i in range(models.VOCAB)}, unk_token="w0")
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(vocabulary), pad_token="w0", bos_token="w1", eos_token="w2"
    )


def make(engine, out, model, *, cls=Trainer, register=(), precision="no", callbacks=None, rows=ROWS, **options):
    """With `register=None` it is stock; otherwise that has the options of dts.register."""
    state = engines.start_process_group(engine)
    if engine in engines.ZERO:
        config = engines.zero_config(int(engine[-1]), precision, train_micro_batch_size_per_gpu="auto")
        config |= options.pop("deepspeed", {})
        options |= {"deepspeed": config}
    elif engine in engines.FSDP:
        fsdp = {"version": int(engine[4]), "sync_module_states": False, "cpu_ram_efficient_loading": False}
        os.environ["FSDP_VERSION"] = engine[4]  # transformers 4 does not pass it on
        if "state_dict_type" in options:  # its default differs by release
            fsdp["state_dict_type"] = os.environ["FSDP_STATE_DICT_TYPE"] = options.pop("state_dict_type")
        options |= {"fsdp": True if models.TRANSFORMERS_5 else "full_shard auto_wrap", "fsdp_config": fsdp}
    # Under DeepSpeed and FSDP, Trainer's constructor refuses this beside load_best_model_at_end.
    only_model = options.pop("save_only_model", False)
    arguments = TrainingArguments
    if cls.__name__ == "SFTTrainer":
        from datasets import Dataset
        from trl import SFTConfig as arguments

        options |= {"gradient_checkpointing": False}
    rows = Dataset.from_list(rows) if cls.__name__ == "SFTTrainer" else rows
    defaults = {"max_steps": 6, "save_steps": 3, "learning_rate": 0.01, "warmup_steps": 2, "max_grad_norm": 0.0}
    defaults["per_device_train_batch_size"] = GLOBAL_BATCH // state.num_processes
    args = arguments(
        str(out),
        accelerator_config={"use_configured_state": True},
        use_cpu=engine in ("single", "ddp") or precision == "bf16",
        bf16=precision == "bf16",
        report_to=[],
        disable_tqdm=True,
        **defaults | options,
    )
    trainer = cls(model, args, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer(), callbacks=callbacks)
    if register is not None:
        dts.register(trainer, **dict(register))
    trainer.args.save_only_model = only_model
    return trainer


def train(engine, ranks, out, build=llama, *, seed=0, resume=None, **options):
    def work(rank):
        model = build(seed)
        trainer = make(engine, out, model, **options)
        trainer.train(resume_from_checkpoint=resume)
        engines.assert_wrapped(engine, trainer.model_wrapped)
        trainer.save_model(str(out / "final"))
        return engines.gathered(trainer.model_wrapped)

    return run(work, ranks)[0]


def noisy(seed):
    return llama(seed, attention_dropout=0.3)
