"""What TRL's trainers keep beside the model: a reference model that moves, and rollouts that are used again."""

import os

import pytest
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from tests.support import engines, models
from tests.support.marks import sweep
from tests.support.models import assert_same, llama, stock_model, weights
from tests.support.ranks import run, warnings

# One generation lasts for four steps, and an epoch for eight.
GRPO = {"num_generations": 2, "max_completion_length": 3, "steps_per_generation": 2, "num_iterations": 2}
SYNCED = {"beta": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 2}


def sum_of_tokens(completion_ids, **_):
    return [float(sum(ids)) for ids in completion_ids]


def make(engine, out, kind="GRPO", *, register=(), **options):
    import trl
    from datasets import Dataset

    if engine not in engines.FSDP:
        engines.forget_accelerator()
    state = engines.start_process_group(engine)
    engines.start_process_group = lambda _: state
    words = [f"w{3 + row} w{9 + row} " for row in range(4 * state.num_processes)]
    defaults = {"max_steps": 11, "save_steps": 1, "learning_rate": 0.01, "per_device_train_batch_size": 2}
    defaults |= {"gradient_checkpointing": False, **engines.trainer_arguments(engine)}
    args = getattr(trl, f"{kind}Config")(str(out), **defaults | ({} if kind == "DPO" else GRPO) | options)
    name, tokenizer = llama().name_or_path, models.tokenizer()
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    rows, more = {"prompt": words}, {"reward_funcs": sum_of_tokens}
    if kind == "DPO":
        rows |= {"chosen": words[::-1], "rejected": words}
        more = {"ref_model": LlamaForCausalLM.from_pretrained(name)}
    cls = getattr(trl, f"{kind}Trainer")
    trainer = cls(name, args=args, train_dataset=Dataset.from_dict(rows), processing_class=tokenizer, **more)
    if register is not None:
        dts.register(trainer, **dict(register))
    return trainer


def trained(trainer, resume=None):
    trainer.train(resume and str(resume))
    reference = {} if trainer.ref_model is None else engines.gathered(trainer.ref_model)
    return engines.gathered(trainer.model_wrapped) | {f"reference.{name}": value for name, value in reference.items()}


@pytest.mark.parametrize(
    ("engine", "kind", "register"),
    [
        ("ddp", "GRPO", {}),
        ("zero3", "DPO", {}),
        sweep("zero2", "DPO", {"native": True}),
        sweep("fsdp1", "DPO", {}),
        sweep("fsdp2", "DPO", {}),
    ],
)
def test_the_reference_model_and_the_rollouts_go_on_as_in_the_unbroken_run(tmp_path, engine, kind, register):
    stops, options = ([3, 9], SYNCED) if kind == "GRPO" else ([3], SYNCED | {"max_steps": 5, "save_steps": 3})

    def resume(rank):
        for stop in stops:
            resumed = make(engine, tmp_path / "later", kind, register=register, save_strategy="no", **options)
            assert_same(trained(resumed, tmp_path / f"run/checkpoint-{stop}"), unbroken)

    unbroken = run(lambda _: trained(make(engine, tmp_path / "run", kind, register=register, **options)))[0]
    run(resume)
    policy = {name: value for name, value in unbroken.items() if not name.startswith("reference.")}
    last = tmp_path / f"run/checkpoint-{options.get('max_steps', 11)}"
    assert_same(weights(stock_model(LlamaForCausalLM, last)), policy)


def test_rollouts_of_other_settings_are_refused_and_checkpoints_without_them_resume(tmp_path):
    def work(rank):
        unbroken = trained(make("single", tmp_path / "ours", "RLOO", max_steps=6, beta=0.0))
        assert os.listdir(tmp_path / "ours/checkpoint-3/objects") == ["rollouts"]
        same = make("single", tmp_path / "a", "RLOO", max_steps=6, beta=0.0)
        assert_same(trained(same, tmp_path / "ours/checkpoint-3"), unbroken)

        other = {"max_steps": 6, "beta": 0.0, "num_iterations": 1}
        refused = make("single", tmp_path / "b", "RLOO", **other)
        with pytest.raises(dts.MismatchError, match=r"num_iterations was 2 and is now 1.*strict=False"):
            trained(refused, tmp_path / "ours/checkpoint-3")
        assert_same(weights(refused.model), weights(llama()))
        trained(
            make("single", tmp_path / "c", "RLOO", register={"strict": False}, **other), tmp_path / "ours/checkpoint-3"
        )
        assert any("generates anew" in line for line in warnings)

        trained(make("single", tmp_path / "stock", register=None, max_steps=4, **SYNCED))
        warnings.clear()
        with pytest.raises(dts.MismatchError, match=r"has no reference model.*strict=False"):
            trained(make("single", tmp_path / "d", max_steps=4, **SYNCED), tmp_path / "stock/checkpoint-3")
        lenient = make("single", tmp_path / "d", register={"strict": False}, max_steps=4, **SYNCED)
        trained(lenient, tmp_path / "stock/checkpoint-3")
        assert "has no reference model" in warnings[0] and "has no rollouts" in warnings[1]

        trained(make("single", tmp_path / "fixed", "DPO", max_steps=1))
        assert "objects" not in os.listdir(tmp_path / "fixed/checkpoint-1")

    run(work, 1)
