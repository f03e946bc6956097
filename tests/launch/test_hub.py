"""Pretrained models. These download, so they have their own target: `make test-hub`."""

import shutil

import pytest
import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, TrainerCallback

import dist_tiedsave as dts
from tests.support import engines, models
from tests.support.cli import cli
from tests.support.launchers import launch
from tests.support.ranks import run

pytestmark = pytest.mark.hub

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = [
    {"messages": [{"role": "user", "content": f"Double {n}."}, {"role": "assistant", "content": f"It is {2 * n}."}]}
    for n in range(6)
]
PROBE = torch.arange(100, 108)[None]


@pytest.mark.parametrize(
    ("model", "stage"),
    [("distilbert/distilgpt2", 3), ("HuggingFaceTB/SmolLM2-135M-Instruct", 3), ("google/flan-t5-small", 2)],
)
def test_the_demo(model, stage):
    assert "Every weight and the logits are equal." in launch("make", "demo", f"MODEL={model}", f"STAGE={stage}")


@pytest.mark.parametrize(
    "model", ["distilbert/distilgpt2", "google/flan-t5-small", "openai/whisper-tiny", "google-bert/bert-base-cased"]
)
def test_verify_raises_no_false_alarm(model):
    verdict = cli("verify", snapshot_download(model, allow_patterns=["config.json", "model.safetensors"]))
    assert verdict["architecture"] and verdict["ties"] and not verdict["findings"]


class Progress(TrainerCallback):
    def __init__(self, stop_at):
        self.stop_at, self.steps = stop_at, []

    def on_step_end(self, args, state, control, **_):
        self.steps.append(state.global_step)
        control.should_training_stop |= state.global_step == self.stop_at


def fine_tune(base, engine, lora, out, *, resume=None, stop_at=None, **options):
    """Three steps. Returns the steps that this run took, a digest of the weights, and the live logits."""

    def work(rank):
        from datasets import Dataset
        from trl import SFTConfig, SFTTrainer

        ranks = engines.start_process_group(engine).num_processes
        arguments = engines.trainer_arguments(engine) | options
        if engine == "zero3":  # the buckets for tiny models would make a real one crawl
            buckets = {"reduce_bucket_size": 10**7, "stage3_prefetch_bucket_size": 10**7, "sub_group_size": 10**8}
            arguments["deepspeed"]["zero_optimization"] = {"stage": 3, **buckets}
        args = SFTConfig(str(out), max_steps=3, learning_rate=1e-4, per_device_train_batch_size=2 // ranks, **arguments)
        adapter = LoraConfig(lora_dropout=0.1, task_type="CAUSAL_LM") if lora else None
        rows, progress = Dataset.from_list(CHATS), Progress(stop_at)
        trainer = SFTTrainer(base, args=args, train_dataset=rows, peft_config=adapter, callbacks=[progress])
        dts.register(trainer)
        trainer.train(resume_from_checkpoint=resume)
        engines.assert_wrapped(engine, trainer.model_wrapped)
        if resume:
            trainer.save_model(str(out / "final"))
        trainer.model_wrapped.eval()
        with torch.no_grad():
            logits = trainer.model_wrapped(input_ids=PROBE).logits
        return progress.steps, models.digest(engines.gathered(trainer.model_wrapped)), logits

    return run(work, 1 if engine == "single" else 2, limit=900)[0]


@pytest.mark.parametrize("engine", ["single", "zero3"])
@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
def test_sft_trainer_is_stopped_resumed_and_reloaded(tmp_path, engine, lora):
    base = snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")
    out = tmp_path / "run"
    _, unbroken, _ = fine_tune(base, engine, lora, tmp_path / "unbroken", save_strategy="no")
    steps, stopped, _ = fine_tune(base, engine, lora, out, save_steps=2, stop_at=2)
    assert steps == [1, 2] and stopped != unbroken
    assert (out / "checkpoint-2/optimizer/groups.json").exists()  # stock would resume too, but not from this
    steps, resumed, live = fine_tune(base, engine, lora, out, save_steps=2, resume=True)
    assert steps == [3] and resumed == unbroken
    assert (out / "final/tiedsave.json").exists()

    model = models.stock_model(AutoModelForCausalLM, base if lora else out / "final").float()
    if lora:
        model = PeftModel.from_pretrained(model, out / "final")
    with torch.no_grad():
        assert torch.equal(model(input_ids=PROBE).logits, live)
    shutil.rmtree(out)  # gigabytes, which pytest would keep
