"""load_model into the base of a PEFT model. The oracle is get_peft_model on from_pretrained."""

import deepspeed
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import fully_shard
from transformers import LlamaForCausalLM, LlamaForSequenceClassification

import dist_tiedsave as dts
from tests.support import engines, models
from tests.support.ranks import run, warnings
from tests.support.training import batch
from tests.support.warm_starts import emptied, on_meta, pointers, said, zeros


def with_lora(base, **options):
    return get_peft_model(base, LoraConfig(**{"target_modules": ["q_proj", "v_proj"], **options}))


def assert_starts_as(found, expected):
    """The random halves of LoRA's pairs are drawn apart, so only their spread is compared."""
    drawn = [name for name in expected if "lora_A" in name or "lora_embedding_B" in name]
    for name in drawn:
        assert found[name].std().item() == pytest.approx(expected[name].std().item(), rel=0.3)
    models.assert_same(found | {name: expected[name] for name in drawn}, expected)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (models.llama, {}),
        (models.llama, {"init_lora_weights": "gaussian", "r": 64}),
        (models.llama, {"target_modules": ["embed_tokens", "lm_head"]}),
        (models.llama, {"modules_to_save": ["lm_head", "norm"]}),
        (models.mixtral, {}),
    ],
)
def test_the_base_is_loaded_and_lora_starts_as_peft_starts_it(make, options, caplog):
    base = make()
    model = with_lora(on_meta(base), **options)
    reference = with_lora(make(), **options)
    caplog.clear()

    assert dts.load_model(model.get_base_model(), base.name_or_path) == ([], [])

    assert not caplog.messages
    assert_starts_as(models.weights(model), models.weights(reference))
    assert torch.equal(models.logits(model), models.logits(base))


@pytest.mark.parametrize("garbage", [zeros, pointers])
def test_lora_is_initialized_after_to_empty(garbage):
    base = models.llama(tied=False)
    model = emptied(with_lora(on_meta(base)), garbage)
    dts.load_model(model.get_base_model(), base.name_or_path)
    assert_starts_as(models.weights(model), models.weights(with_lora(base)))


def test_an_adapter_with_values_keeps_them():
    model = with_lora(models.llama(1), modules_to_save=["lm_head"])
    trained = {name: param.data.normal_().clone() for name, param in model.named_parameters() if param.requires_grad}
    with pytest.raises(dts.MismatchError, match=r"Missing: lm_head\.modules_to_save\.default\.weight\. Nothing"):
        dts.load_model(model.get_base_model(), models.llama().name_or_path)

    dts.load_model(model.get_base_model(), models.llama().name_or_path, strict=False)

    expected = models.weights(with_lora(models.llama(), modules_to_save=["lm_head"])) | trained
    models.assert_same(models.weights(model), expected)


def test_what_derives_from_the_base_is_missing_until_an_adapter_fills_it(tmp_path):
    reference = with_lora(models.llama(), use_dora=True)
    reference.save_pretrained(tmp_path)
    model = with_lora(on_meta(models.llama()), use_dora=True)
    with pytest.raises(dts.MismatchError, match=r"Missing: \S+lora_magnitude_vector"):
        dts.load_model(model.get_base_model(), models.llama().name_or_path)

    dts.load_model(model.get_base_model(), models.llama().name_or_path, strict=False)
    dts.load_model(model, tmp_path)

    models.assert_same(models.weights(model), models.weights(reference))


def test_a_new_head_beside_lora_is_initialized(caplog):
    base = models.llama(num_labels=100)
    model = with_lora(on_meta(base, LlamaForSequenceClassification), task_type="SEQ_CLS")
    dts.load_model(model.get_base_model(), base.name_or_path, strict=False)
    assert model.score.modules_to_save.default.weight.std().item() == pytest.approx(0.02, rel=0.1)
    assert said("score.modules_to_save.default.weight, which the model's own code has initialized", caplog.messages)


def test_a_base_that_was_saved_with_its_layers_loads_as_it_stands(tmp_path):
    saved, model = with_lora(models.llama()), with_lora(models.llama(1))
    dts.save_model(saved.get_base_model(), tmp_path)
    dts.load_model(model.get_base_model(), tmp_path)
    models.assert_same(models.weights(model), models.weights(saved))


@pytest.mark.parametrize("engine", ["fsdp2", "zero3"])
def test_a_sharded_lora_model_starts_from_its_base(engine):
    def work(rank):
        engines.start_process_group(engine)
        base, config = models.llama(), engines.zero_config(3)
        if engine == "fsdp2":
            model = live = with_lora(on_meta(base))
            for module in (*model.get_base_model().model.layers, model):
                fully_shard(module)
        else:
            with deepspeed.zero.Init(config_dict_or_path=config):
                model = LlamaForCausalLM(base.config)
            model = with_lora(model)
            optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad])
            live = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

        assert dts.load_model(model.get_base_model(), base.name_or_path) == ([], [])

        assert not warnings
        assert live(**batch(0)).loss.item() == pytest.approx(base(**batch(0)).loss.item(), rel=1e-6)
        assert_starts_as(engines.gathered(model), models.weights(with_lora(base)))

    run(work)
