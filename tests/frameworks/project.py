"""A user's folder for one fine-tuning stack: a small model, a dataset and YAML files, with the stack's own commands."""

import json
import os
import signal
import time

import torch
import yaml
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from tests.support.launchers import ROOT, finished, started
from tests.support.models import assert_same
from tests.support.ranks import free_port

# 40 rows make epochs of 10 steps. The signal comes after step 4, so the run stops at 5, in the middle of one.
SCHEDULE = {"max_steps": 12, "save_steps": 4, "learning_rate": 0.01, "logging_steps": 1, "seed": 3, "bf16": False}
STOPPED_AT = 5
RUN = ["dist-tiedsave", "run", "--resume", "--signals", "SIGTERM", "--on-commit", "hold.py:hold", "--"]
PLUGIN_OPTIONS = {"resume": True, "signals": ["SIGTERM"], "on_commit": "hold.py:hold"}
# The whole run takes a second, so it is held at its first checkpoint until the signal has been sent.
HOLD = """
import pathlib, time

def hold(report):
    pathlib.Path("held").touch()
    while not pathlib.Path("signalled").exists():
        time.sleep(0.05)
"""
OFFLINE = {"HF_HUB_OFFLINE": 1, "AXOLOTL_DO_NOT_TRACK": 1, "DO_NOT_TRACK": 1, "WANDB_MODE": "disabled"}


class Project:
    def __init__(self, stack, folder, *, dropout=0.1, tied=True):
        self.folder, self._bin = folder, ROOT / f".venv-{stack}/bin"
        (folder / "hold.py").write_text(HOLD)
        _write_model(folder / "model", dropout, tied)

    def write_rows(self, name, row):
        """`row` makes one from a question, the right answer and a wrong one. All are of one length."""
        rows = [row(f"Add {a} and {b}.", str(a + b), str(a + b + 1)) for a in range(10, 18) for b in range(10, 15)]
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text("".join(json.dumps(one) + "\n" for one in rows))

    def write_yaml(self, name, values):
        (self.folder / name).write_text(yaml.safe_dump(values))
        return name

    def started(self, *command, **variables):
        own = {"PATH": f"{self._bin}{os.pathsep}{os.environ['PATH']}", "HF_HOME": self.folder / "cache"}
        own |= {"MODELSCOPE_CACHE": self.folder / "cache", "MASTER_PORT": free_port(), "TRANSFORMERS_VERBOSITY": ""}
        return started(*command, cwd=self.folder, **OFFLINE | own | variables)

    def launch(self, *command, **variables):
        with self.started(*command, **variables) as process:
            return finished(process)

    def preempt(self, *command, whole_group=False, **variables):
        """Signals the command's first process alone, as a container's runtime does, or else all of them."""
        for name in ("held", "signalled"):
            (self.folder / name).unlink(missing_ok=True)
        with self.started(*command, **variables) as process:
            os.set_blocking(process.stdout.fileno(), False)
            output = b""
            while not (self.folder / "held").exists():
                output += process.stdout.buffer.read() or b""
                assert process.poll() is None, output.decode()[-6000:]
                time.sleep(0.05)
            (os.killpg if whole_group else os.kill)(process.pid, signal.SIGTERM)
            time.sleep(1)
            assert whole_group or process.poll() is None, "the launcher has not waited for the checkpoint"
            (self.folder / "signalled").touch()
            os.set_blocking(process.stdout.fileno(), True)
            output = output.decode() + process.communicate(timeout=200)[0]
        assert process.returncode != 0 and f"checkpoint-{STOPPED_AT}: step {STOPPED_AT}" in output, output[-6000:]

    def preempt_and_resume(self, *command, whole_group=False, **variables):
        self.preempt(*command, whole_group=whole_group, **variables)
        output = self.launch(*command, **variables)
        assert f"checkpoint-{STOPPED_AT}: step {STOPPED_AT}" in output.partition("Resumed")[2], output[-6000:]
        assert "nothing was registered" not in output

    def weights(self, name):
        found = {}
        for path in sorted((self.folder / name).glob("*.safetensors")):
            found |= load_file(path)
        assert found
        return found

    def assert_same_weights(self, ours, stock):
        assert_same(self.weights(ours), self.weights(stock))

    def assert_is_export_of(self, export, checkpoint):
        """Merges an adapter by hand."""
        expected, config = self.weights(checkpoint), self.folder / checkpoint / "adapter_config.json"
        if config.exists():
            adapter, expected, lora = expected, self.weights("model"), json.loads(config.read_text())
            for name, first in adapter.items():
                if ".lora_A." in name:
                    change = adapter[name.replace("lora_A", "lora_B")] @ first * lora["lora_alpha"] / lora["r"]
                    expected[name.removeprefix("base_model.model.").replace(".lora_A", "")] += change
                    assert change.abs().max() > 1e-3
        exported = LlamaForCausalLM.from_pretrained(self.folder / export, dtype=torch.float32).state_dict()
        torch.testing.assert_close({name: exported[name] for name in expected}, expected, rtol=0, atol=1e-5)


def _write_model(folder, dropout, tied):
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(tokens), tie_word_embeddings=tied, attention_dropout=dropout, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
