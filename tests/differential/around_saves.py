"""Scripts whose own code runs in and after a save, as that of training frameworks does.

Nothing here knows of dist_tiedsave. Each script notes in `seen` what its code finds in the folder.
"""

import json
import shutil
from pathlib import Path

import peft
import safetensors.torch
import torch
import transformers
from torch import nn

from tests.differential.files import look_at
from tests.differential.scripts import PROBE, Plain
from tests.support import models

WEIGHTS = "model.safetensors"


def _llama(seed):
    """Untied, since stock writes a tied weight once or twice, depending on the engine."""
    return models.llama(seed, tied=False, attention_dropout=0.1, num_hidden_layers=1)


class Around(Plain):
    """Trainer on a transformers model, or on LoRA over one."""

    trainer_class = transformers.Trainer
    # Whether its code changes the weights that a save has written, so that they no longer serve a resume.
    rewrites_weights = False

    def __init__(self, lora=False):
        super().__init__(remove_unused_columns=False)
        self.lora, self.seen = lora, {}

    def model(self, seed):
        if not self.lora:
            return _llama(seed)
        return peft.get_peft_model(_llama(0), peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"))

    def callbacks(self):
        return []

    def trainer(self, seed, arguments):
        args = transformers.TrainingArguments(**arguments | self.arguments)
        trainer = self.trainer_class(self.model(seed), args, train_dataset=self.rows(), callbacks=self.callbacks())
        trainer.script = self
        return trainer

    def reload(self, folder):
        return peft.PeftModel.from_pretrained(_llama(0), folder) if self.lora else super().reload(folder)


class _SavesByItself(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        if not self.args.should_save:
            return
        folder = Path(output_dir)
        folder.mkdir(parents=True, exist_ok=True)
        self.model.save_pretrained(output_dir, state_dict=state_dict)
        torch.save(self.args, folder / "training_args.bin")
        self.script.seen[f"in _save of {_role(folder)}"] = look_at(folder)


class OwnSave(Around):
    trainer_class = _SavesByItself


class _CopiesArguments(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        if self.args.should_save:
            if (arguments := Path(output_dir).parent / "args.json").exists():
                shutil.copy(arguments, output_dir)
            self.script.seen[f"in _save of {_role(Path(output_dir))}"] = look_at(output_dir)


class CopiesArguments(Around):
    """The run's folder has an args.json, and each checkpoint is to get a copy."""

    trainer_class = _CopiesArguments

    def trainer(self, seed, arguments):
        trainer = super().trainer(seed, arguments)
        if trainer.args.should_save:
            Path(trainer.args.output_dir).mkdir(exist_ok=True)
            Path(trainer.args.output_dir, "args.json").write_text(json.dumps({"template": "chat"}))
        return trainer


def _role(folder):
    return "the export" if folder.name == "final" else "the checkpoint"


class _OnSave(transformers.TrainerCallback):
    def __init__(self, script):
        self.script = script

    def on_save(self, args, state, control, model, **_):
        if args.should_save:
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
            self.script.seen["in on_save"] = look_at(folder)
            self.script.change(folder, model)


class Reads(Around):
    """A callback reads the checkpoint, as one that uploads it does."""

    def callbacks(self):
        return [_OnSave(self)]

    def change(self, folder, model):
        pass


class Halves(Reads):
    """A callback writes the weights again in half precision, into the same file."""

    rewrites_weights = True

    def change(self, folder, model):
        tensors = safetensors.torch.load((folder / WEIGHTS).read_bytes())
        halved = {name: value.half() for name, value in tensors.items()}
        (folder / WEIGHTS).write_bytes(safetensors.torch.save(halved, {"format": "pt"}))


class _WithValueHead(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.pretrained_model = _llama(seed)
        self.v_head = models.randomized(nn.Linear(models.VOCAB, 1), seed)

    def forward(self, input_ids, labels=None):
        values = self.v_head(self.pretrained_model(input_ids=input_ids).logits)
        return {"loss": (values - 1).square().mean(), "values": values}


class Module(Reads):
    """The model is no transformers model, so stock writes its state dict as one file."""

    def model(self, seed):
        return _WithValueHead(seed)

    def reload(self, folder):
        model = self.model(1)
        model.load_state_dict(safetensors.torch.load_file(folder / WEIGHTS))
        return model

    def outputs(self, model):
        return model(input_ids=PROBE)["values"]


class ValueHead(Module):
    """A callback splits that file into a transformers model and a file for the head."""

    rewrites_weights = True

    def change(self, folder, model):
        tensors = safetensors.torch.load((folder / WEIGHTS).read_bytes())
        (folder / WEIGHTS).unlink()
        head = {name: tensors.pop(name) for name in list(tensors) if name.startswith("v_head.")}
        body = {name.removeprefix("pretrained_model."): value for name, value in tensors.items()}
        model.pretrained_model.save_pretrained(folder, state_dict=body)
        safetensors.torch.save_file(head, folder / "value_head.safetensors", {"format": "pt"})


SCRIPTS = {
    "own_save": OwnSave,
    "copies_args": CopiesArguments,
    "reads": Reads,
    "halves": Halves,
    "module": Module,
    "value_head": ValueHead,
}
