"""A sample of the differential sweep, and controls that show that its comparison can fail."""

from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

import dist_tiedsave as dts
from tests.differential.cases import BY_NAME
from tests.differential.compare import compare, faults
from tests.differential.observe import observe
from tests.differential.report import is_exact
from tests.differential.scripts import script_of
from tests.support.marks import sweep

SAMPLE = [
    "peft/osf/single",
    sweep("peft/shira/single"),
    sweep("peft/prefix_tuning/zero2"),
    "peft/vera/zero3",
    "peft/lora/fsdp2",
    "optim/adamw_torch_8bit/single",
    sweep("optim/adamw_bnb_8bit/single"),
    "optim/schedule_free_adamw/zero2",
    sweep("scheduler/reduce_lr_on_plateau/fsdp2"),
    sweep("trainer/sft+lora/zero3"),
    sweep("trainer/dpo+lora/single"),
    "trainer/sentence/single",
]
SAVES = [
    "save/own_save+lora/single",
    "save/copies_args/single",
    "save/reads+background/single",
    "save/module+background/single",
    "save/halves/single",
    sweep("save/value_head+background/zero3"),
    "save/value_head/single",
]
CONTROL = BY_NAME["optim/adamw_torch/single"]


@pytest.mark.parametrize("name", SAMPLE)
def test_register_makes_nothing_worse(tmp_path, name):
    record = compare(BY_NAME[name], tmp_path)
    assert record["stock"]["resume"] is not None, record["stock"]  # or there is little to be worse than
    assert not record["faults"]
    assert record["stock"]["save_format"] is None and is_exact(record["ours"]), record["ours"]


@pytest.mark.parametrize("name", SAVES)
def test_other_code_finds_stocks_files_around_a_save(tmp_path, name):
    record = compare(BY_NAME[name], tmp_path)
    assert len(record["stock"]["files"]) > 2, record["stock"]  # the script's own code has looked, and not only we
    assert not record["faults"]
    assert is_exact(record["ours"]), record["ours"]


def test_the_comparison_finds_files_that_differ_from_stocks(tmp_path):
    class Meddles(TrainerCallback):
        def on_train_end(self, args, *_, **__):
            folder = Path(args.output_dir, f"checkpoint-{args.save_steps}")
            if folder.exists():  # the resumed run saves nothing
                (folder / "training_args.bin").rename(folder / "arguments.bin")
                (folder / "generation_config.json").write_text("{}")

    def meddles(trainer):
        dts.register(trainer)
        trainer.add_callback(Meddles())

    case = BY_NAME["save/reads/single"]
    found = faults(observe(case, tmp_path / "stock"), observe(case, tmp_path / "ours", meddles))
    assert [fault.removeprefix("at the end, the checkpoint: ").partition(",")[0] for fault in found] == [
        "arguments.bin is there",
        "generation_config.json has {}",
        "training_args.bin is missing",
    ]


def does_not_register(trainer):
    pass


def draws_a_random_number_when_it_saves(trainer):
    dts.register(trainer)
    save = trainer._save_checkpoint
    trainer._save_checkpoint = lambda *args, **kwargs: (torch.rand(1), save(*args, **kwargs))


def cannot_checkpoint(trainer):
    def refuse(*args, **kwargs):
        raise OSError("no room")

    dts.register(trainer)
    trainer._save_checkpoint = refuse


def exports_other_weights(trainer):
    def save_model(folder, _internal_call=False):
        if _internal_call:
            save(folder, _internal_call)
        else:
            script_of(CONTROL).model(0).save_pretrained(folder)

    dts.register(trainer)
    save, trainer.save_model = trainer.save_model, save_model


def loses_the_optimizer_state(trainer):
    dts.register(trainer)
    load = trainer._load_optimizer_and_scheduler
    trainer._load_optimizer_and_scheduler = lambda path: (load(path), trainer.optimizer.state.clear())


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return observe(CONTROL, tmp_path_factory.mktemp("control") / "stock")


@pytest.mark.parametrize(
    ("register", "fault"),
    [
        (does_not_register, "checkpoint: it has no manifest"),
        (draws_a_random_number_when_it_saves, "train: the losses or the final weights are not stock's"),
        (cannot_checkpoint, "checkpoint: OSError: no room"),
        (exports_other_weights, "reload: off by"),
        (loses_the_optimizer_state, "resume: off by"),
    ],
)
def test_the_comparison_finds_a_faulty_register(tmp_path, stock, register, fault):
    found = faults(stock, observe(CONTROL, tmp_path / "ours", register))
    assert len(found) == 1 and found[0].startswith(fault), found
