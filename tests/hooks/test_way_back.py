"""The manual's steps for someone who leaves the package, and for a model that `DistributedConfig` has split."""

import pytest
import transformers

import dist_tiedsave as dts
from dist_tiedsave.compat.base import at_least
from tests.support import engines, parallel, trainers
from tests.support.launchers import ROOT
from tests.support.marks import sweep
from tests.support.models import assert_same
from tests.support.ranks import run


@pytest.mark.parametrize(
    ("engine", "text"),
    [("single", "No such file or directory: '{}/optimizer.pt'"), ("zero2", "Can't find a valid checkpoint at {}")],
)
def test_one_native_checkpoint_lets_stock_trainer_go_on(tmp_path, engine, text):
    def train(resume=None, **options):
        return trainers.train(engine, 1, tmp_path, trainers.noisy, resume=resume and str(tmp_path / resume), **options)

    unbroken = train()
    with pytest.raises(AssertionError, match=text.format(tmp_path / "checkpoint-3")):
        train("checkpoint-3", register=None)
    assert text.format("...") in (ROOT / "docs/errors.md").read_text()

    def until_next_checkpoint(rank):
        stop = type("Stop", (transformers.TrainerCallback,), {"on_step_end": save_and_stop})
        trainer = trainers.make(engine, tmp_path, trainers.noisy(1), register={"native": True}, callbacks=[stop])
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))

    run(until_next_checkpoint, 1)
    assert_same(train("checkpoint-4", register=None), unbroken)


def save_and_stop(self, args, state, control, **_):
    control.should_save = control.should_training_stop = True


@pytest.mark.skipif(not at_least("transformers", "5.27"), reason="Trainer takes no DistributedConfig yet")
@pytest.mark.parametrize("sizes", [{"tp_size": 2}, sweep({"fsdp_size": 2})], ids=str)
def test_a_split_model_resumes_with_its_optimizer(tmp_path, sizes):
    def work(output, resume):
        engines.start_process_group("fsdp2")  # Accelerate refuses tensor parallelism in a job that it knows is on CPUs
        config = transformers.distributed.DistributedConfig(**sizes)
        model = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "model", distributed_config=config)
        options = {"max_steps": 6, "save_steps": 3, "learning_rate": 0.01, "report_to": []}
        options["accelerator_config"] = {"use_configured_state": True}
        args = transformers.TrainingArguments(tmp_path / output, save_only_model=True, **options)
        trainer = transformers.Trainer(model, args, train_dataset=trainers.ROWS)
        if output != "stock":
            dts.register(trainer)
            trainer.args.save_only_model = False
        trainer.train(resume_from_checkpoint=resume)
        return engines.gathered(model)

    parallel.llama(0, intermediate_size=28, num_key_value_heads=2, vocab_size=40).save_pretrained(tmp_path / "model")
    stock = run(lambda rank: work("stock", None))[0]
    run(lambda rank: work("ours", None))
    assert_same(run(lambda rank: work("ours", str(tmp_path / "ours/checkpoint-3")))[0], stock)
