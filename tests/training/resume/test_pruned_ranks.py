"""AdaLoRA from checkpoints without its allocator's state. The oracle is the unbroken run."""

import peft
import pytest
import torch
from accelerate import Accelerator
from transformers import TrainerCallback

import dist_tiedsave as dts
from dist_tiedsave.pipeline.export import weights as export
from tests.support.models import assert_same, llama, weights
from tests.support.ranks import run, warnings
from tests.support.trainers import make
from tests.support.training import batch

STEPS, WHILE_PRUNING, AFTER_PRUNING = 9, 5, 7


def adalora(seed):
    base = llama()
    torch.manual_seed(seed)
    schedule = {"init_r": 4, "target_r": 2, "tinit": 1, "tfinal": 3, "total_step": STEPS, "deltaT": 2}
    return peft.get_peft_model(base, peft.AdaLoraConfig(target_modules=["q_proj", "v_proj"], **schedule))


@pytest.mark.parametrize("saved_by", ["stock", "release 0.2.0"])
def test_the_pattern_is_recovered_and_lost_scores_are_refused(tmp_path, saved_by):
    def trained(model, first, register):
        accelerator = Accelerator(cpu=True)
        if register is not None:
            dts.register(accelerator, **register)
        wrapped, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
        if first:
            accelerator.load_state(tmp_path / str(first))
        for step in range(first, STEPS):
            wrapped(**batch(step)).loss.backward()
            optimizer.step()
            model.base_model.update_and_allocate(step)
            optimizer.zero_grad()
            if not first and step + 1 in (WHILE_PRUNING, AFTER_PRUNING):
                accelerator.save_state(tmp_path / str(step + 1))
        return weights(model)

    def work(rank):
        export.allocator_state = lambda model: []  # as that release, which wrote all the rest
        unbroken = trained(adalora(0), 0, None if saved_by == "stock" else {})
        assert_same(trained(adalora(1), AFTER_PRUNING, {}), unbroken)
        assert not warnings

        model = adalora(1)
        with pytest.raises(dts.MismatchError, match=r"importance scores.*Nothing was loaded.*strict=False"):
            trained(model, WHILE_PRUNING, {})
        assert_same(weights(model), weights(adalora(1)))
        assert not model.peft_config["default"].rank_pattern
        if saved_by != "stock":
            dts.load_model(model, tmp_path / str(WHILE_PRUNING))
        trained(adalora(1), WHILE_PRUNING, {"strict": False})
        assert "the scores start anew" in warnings[-1]

    run(work, 1)


class Prunes(TrainerCallback):
    def on_optimizer_step(self, args, state, control, model, **_):
        model.base_model.update_and_allocate(state.global_step)


@pytest.mark.parametrize("prunes", [True, False])
def test_a_stock_trainers_checkpoint_is_refused_only_if_it_has_lost_ranks(tmp_path, prunes):
    def trained(out, model, register, resume=None):
        options = {"max_steps": STEPS, "save_steps": AFTER_PRUNING, "callbacks": [Prunes()] if prunes else None}
        make("single", tmp_path / out, model, register=register, **options).train(resume)
        return model

    def work(rank):
        unbroken, saved = trained("stock", adalora(0), None), str(tmp_path / f"stock/checkpoint-{AFTER_PRUNING}")
        if not prunes:
            assert_same(weights(trained("ours", adalora(1), {}, saved)), weights(unbroken))
            return
        with pytest.raises(dts.MismatchError, match=r"ranks that AdaLoRA has pruned.*Nothing was loaded.*strict=False"):
            trained("ours", adalora(1), {}, saved)
        nearest = weights(trained("ours", adalora(1), {"strict": False}, saved))
        assert any("those start from zeros" in message for message in warnings)
        for name, value in weights(unbroken).items():
            if "lora_E" in name:
                assert torch.equal(nearest[name] == 0, value == 0)
                assert torch.allclose(nearest[name], value, atol=2e-3)

    run(work, 1)
