"""load_model into a model that was built with no values. The oracle is from_pretrained."""

import copy

import deepspeed
import pytest
import torch
import torch.distributed as dist
from accelerate import init_empty_weights
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from transformers import (
    BertForMaskedLM,
    BertModel,
    LlamaForCausalLM,
    LlamaForSequenceClassification,
    PretrainedConfig,
    PreTrainedModel,
)

import dist_tiedsave as dts
from tests.support import engines, models
from tests.support.ranks import run, warnings
from tests.support.training import batch


def on_meta(reference, cls=None):
    with torch.device("meta"):
        return (cls or type(reference))(copy.deepcopy(reference.config))


def sharded(model, **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def emptied(model, garbage):
    """After to_empty(), with known contents in place of whatever the memory held."""
    model.to_empty(device="cpu")
    for tensor in (*model.parameters(), *model.buffers()):
        local = getattr(tensor, "_local_tensor", tensor).data
        local.copy_(garbage(local))
    return model


def zeros(like):
    return torch.zeros_like(like)


def pointers(like):
    words = torch.tensor([0x7A3C1F40, 0x00007F12], dtype=torch.int32).repeat(like.numel())
    return words.view(like.dtype)[: like.numel()].view(like.shape)


def old_weights(like):
    return (torch.arange(like.numel()).mul(2.4).sin() / 50 + 0.003).view(like.shape).to(like.dtype)


def assert_same_buffers(model, reference):
    models.assert_same(dict(model.named_buffers()), dict(reference.named_buffers()))


def loss_after_a_step(model, optimizer):
    model.train()(**batch(0)).loss.backward()
    optimizer.step()
    return model(**batch(1)).loss.item()


def said(text, messages):
    return [message for message in messages if text in message]


class Scaled(nn.Module):
    """Only its constructor knows `scale`."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)
        self.register_buffer("scale", torch.arange(1.0, 65.0), persistent=False)


class Resettable(Scaled):
    def reset_parameters(self):
        self.scale.copy_(torch.arange(1.0, 65.0))


class RemoteCode(PreTrainedModel):
    """As models are written for transformers 4: `_init_weights` knows neither its buffer nor its attribute."""

    config_class = PretrainedConfig

    def __init__(self, config):
        super().__init__(config)
        self.body = Scaled()
        self.body.offsets = torch.arange(3) * 2
        self.post_init()


@pytest.mark.parametrize("context", [lambda: torch.device("meta"), init_empty_weights])
@pytest.mark.parametrize("make", [models.llama, models.bert, models.t5, models.mixtral, models.gemma3])
def test_a_model_on_the_meta_device_loads_as_from_pretrained_does(make, context, caplog):
    reference = make()
    with context():
        model = type(reference)(copy.deepcopy(reference.config))
    state = torch.get_rng_state()

    assert dts.load_model(model, reference.name_or_path) == ([], [])

    assert torch.equal(torch.get_rng_state(), state)
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in reference.named_parameters()]
    assert_same_buffers(model, reference)
    assert torch.equal(models.logits(model), models.logits(reference))
    assert not caplog.messages


def test_parameters_stay_the_objects_that_they_were():
    reference = models.llama()
    model = on_meta(reference)
    model.model.norm.weight.requires_grad_(False)
    reference.model.norm.weight.requires_grad_(False)
    head, seen = model.lm_head.weight, []
    head.label = "mine"
    head.register_hook(lambda _: seen.append("gradient"))
    head.register_post_accumulate_grad_hook(lambda _: seen.append("accumulated"))
    optimizer = torch.optim.AdamW(model.parameters())

    dts.load_model(model, reference.name_or_path)

    assert model.lm_head.weight is head is model.model.embed_tokens.weight
    assert type(head) is nn.Parameter and head.label == "mine" and not model.model.norm.weight.requires_grad
    assert loss_after_a_step(model, optimizer) == loss_after_a_step(
        reference, torch.optim.AdamW(reference.parameters())
    )
    assert seen == ["gradient", "accumulated"]


def test_an_optimizer_keeps_both_halves_of_a_tie_that_init_empty_weights_has_split():
    reference = models.llama()
    with init_empty_weights():
        model = LlamaForCausalLM(reference.config)
    optimizer = torch.optim.SGD(model.parameters())

    dts.load_model(model, reference.name_or_path)

    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
    assert model.lm_head.weight.data_ptr() == model.model.embed_tokens.weight.data_ptr()
    assert torch.equal(models.logits(model), models.logits(reference))


def test_a_refused_load_leaves_the_model_on_the_meta_device():
    reference = models.llama()
    with init_empty_weights():
        model = LlamaForCausalLM(reference.config)
    before = dict(model.named_parameters(remove_duplicate=False))

    with pytest.raises(dts.MismatchError, match="Misshapen"):
        dts.load_model(model, models.llama(intermediate_size=29).name_or_path)

    assert all(
        param is before[name] and param.is_meta for name, param in model.named_parameters(remove_duplicate=False)
    )
    dts.load_model(model, reference.name_or_path)
    assert torch.equal(models.logits(model), models.logits(reference))


@pytest.mark.parametrize("garbage", [zeros, pointers, old_weights, lambda like: torch.full_like(like, torch.nan)])
def test_buffers_are_rebuilt_after_to_empty_and_the_broken_tie_is_named(garbage, caplog):
    reference = models.llama()
    model = emptied(on_meta(reference), garbage)

    dts.load_model(model, reference.name_or_path)

    assert_same_buffers(model, reference)
    assert torch.equal(models.logits(model), models.logits(reference))
    (message,) = caplog.messages
    assert "ties lm_head.weight to model.embed_tokens.weight" in message and "tie_weights()" in message


def test_buffers_are_rebuilt_in_a_model_that_had_values_before_to_empty():
    reference = models.llama(tied=False)
    model = emptied(models.llama(1, tied=False), pointers)
    dts.load_model(model, reference.name_or_path)
    assert_same_buffers(model, reference)


CHANGES = {
    "scaled": lambda rotary, right: setattr(rotary, "inv_freq", right / 4),
    "written": lambda rotary, right: rotary.inv_freq.copy_(right.flip(0)),
    "zeroed": lambda rotary, right: rotary.inv_freq.zero_(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_buffer_that_the_script_has_set_is_kept(change, caplog):
    reference = models.llama(tied=False)
    right = reference.model.rotary_emb.inv_freq
    for model, is_named in ((models.llama(1, tied=False), False), (emptied(on_meta(reference), pointers), True)):
        CHANGES[change](model.model.rotary_emb, right)
        chosen = model.model.rotary_emb.inv_freq.clone()

        dts.load_model(model, reference.name_or_path)

        assert torch.equal(model.model.rotary_emb.inv_freq, chosen)
        assert bool(said("model.rotary_emb.inv_freq", caplog.messages)) == is_named


def test_any_buffer_is_kept_in_a_model_that_was_never_emptied(caplog):
    reference = models.llama()
    for model in (models.llama(1), on_meta(reference)):
        for chosen in (torch.zeros(5), old_weights(torch.zeros(5))):
            model.model.rotary_emb.inv_freq = chosen.clone()
            dts.load_model(model, reference.name_or_path)
            assert torch.equal(model.model.rotary_emb.inv_freq, chosen)
    assert not caplog.messages


def test_a_buffer_that_the_script_has_filled_with_nan_is_no_sign_of_to_empty(tmp_path, caplog):
    model = Resettable()
    dts.save_model(model, tmp_path)
    model.scale.fill_(torch.nan)
    dts.load_model(model, tmp_path)
    assert model.scale.isnan().all() and not caplog.messages


def test_a_plain_module_rebuilds_a_buffer_with_reset_parameters(tmp_path, caplog):
    dts.save_model(Resettable(), tmp_path)
    for prepare in (lambda model: model, lambda model: emptied(model, zeros), lambda model: emptied(model, pointers)):
        with torch.device("meta"):
            model = Resettable()
        dts.load_model(prepare(model), tmp_path)
        assert torch.equal(model.scale, torch.arange(1.0, 65.0))
    assert not caplog.messages


def test_a_buffer_that_cannot_be_rebuilt_is_named(tmp_path, caplog):
    dts.save_model(Scaled(), tmp_path)
    dts.load_model(Scaled(), tmp_path)
    assert not caplog.messages
    with torch.device("meta"):
        model, second, third = Scaled(), Scaled(), Scaled()

    model.register_buffer("positions", torch.arange(9, device="meta"), persistent=False)
    with pytest.raises(dts.MismatchError, match=r"values for scale, positions.*reset_parameters.*strict=False"):
        dts.load_model(model, tmp_path)
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))

    model.positions = torch.arange(9)
    dts.load_model(model, tmp_path, strict=False)
    assert model.scale.isnan().all() and model.positions.tolist() == list(range(9))
    assert said("values for scale. They are now NaN", caplog.messages)

    dts.load_model(emptied(second, zeros), tmp_path)
    dts.load_model(emptied(third, pointers), tmp_path)
    assert len(said("no values for scale, and the model looks as it does after to_empty()", caplog.messages)) == 2


def test_what_only_a_constructor_knows_comes_from_building_the_model_again(tmp_path, caplog):
    reference = RemoteCode(PretrainedConfig())
    reference.save_pretrained(tmp_path)
    model = on_meta(reference)

    dts.load_model(model, tmp_path)

    assert_same_buffers(model, reference)
    assert model.body.offsets.tolist() == [0, 2, 4]
    assert not nn.Linear(2, 2).weight.is_meta and not caplog.messages


def test_a_diffusers_model_is_built_again_for_its_position_table(tmp_path, caplog):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 4, "num_layers": 1, "sample_size": 4, "in_channels": 2}
    reference = diffusers.DiTTransformer2DModel(**sizes, num_embeds_ada_norm=5)
    dts.save_model(reference, tmp_path)
    with torch.device("meta"):
        model = diffusers.DiTTransformer2DModel.from_config(reference.config)
    assert model.pos_embed.pos_embed.is_meta
    caplog.clear()  # of what diffusers' imports have said

    dts.load_model(model, tmp_path)

    assert_same_buffers(model, reference)
    assert not caplog.messages


def test_load_hooks_see_the_rebuilt_buffers_and_have_the_last_word(tmp_path):
    dts.save_model(Resettable(), tmp_path)
    with torch.device("meta"):
        model, adapting = Resettable(), Resettable()

    def double(module, _):
        module.scale.mul_(2)

    model.register_load_state_dict_post_hook(double)
    adapting.register_load_state_dict_pre_hook(lambda module, *_: module.scale.fill_(3))
    dts.load_model(model, tmp_path)
    dts.load_model(adapting, tmp_path)

    assert torch.equal(model.scale, 2 * torch.arange(1.0, 65.0))
    assert adapting.scale.eq(3).all()


def test_a_new_head_is_initialized_as_its_model_would(caplog):
    reference = models.llama(num_labels=300, initializer_range=0.5)
    for prepare in (lambda model: model, lambda model: emptied(model, zeros), lambda model: emptied(model, pointers)):
        caplog.clear()
        model = prepare(on_meta(reference, LlamaForSequenceClassification))
        with pytest.raises(dts.MismatchError, match=r"Missing: score\.weight"):
            dts.load_model(model, reference.name_or_path)

        assert dts.load_model(model, reference.name_or_path, strict=False).missing_keys == ["score.weight"]

        assert model.score.weight.std().item() == pytest.approx(0.5, rel=0.05)
        assert said("lacks score.weight, which the model's own code has initialized", caplog.messages)


def test_weights_with_ordinary_values_are_never_replaced(tmp_path, caplog):
    reference = models.llama(tied=False)
    save_file({"lm_head.weight": reference.lm_head.weight.detach()}, tmp_path / "head.safetensors")
    with torch.no_grad():
        reference.model.norm.weight.zero_()
    save_file({f"model.{n}": v for n, v in models.weights(reference.model).items()}, tmp_path / "body.safetensors")

    model = emptied(on_meta(reference), old_weights)
    dts.load_model(model, tmp_path / "body.safetensors", strict=False)
    assert torch.equal(model.lm_head.weight, old_weights(model.lm_head.weight))
    assert said("no values for lm_head.weight, and the model looks as it does after to_empty()", caplog.messages)

    for model in (model, on_meta(reference), emptied(on_meta(reference), zeros)):  # noqa: B020
        dts.load_model(model, tmp_path / "body.safetensors", strict=False)
        dts.load_model(model, tmp_path / "head.safetensors", strict=False)
        models.assert_same(models.weights(model), models.weights(reference))


def test_a_missing_parameter_that_no_code_sets_is_nan_and_named(tmp_path, caplog):
    dts.save_model(nn.Sequential(nn.Linear(3, 3)), tmp_path)
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3))
        model.gain = nn.Parameter(torch.ones(3))

    dts.load_model(model, tmp_path, strict=False)

    assert model[1].weight.eq(1).all() and model[1].bias.eq(0).all() and model.gain.isnan().all()
    assert said("values for gain. They are now NaN", caplog.messages)


def test_the_base_of_an_adapter_is_not_filled_with_noise(tmp_path, caplog):
    def with_adapter(base):
        return get_peft_model(base, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))

    reference = with_adapter(models.llama())
    dts.save_model(reference, tmp_path)
    model = with_adapter(on_meta(models.llama()))

    dts.load_model(model, tmp_path)

    for name, param in model.named_parameters():
        assert torch.equal(param, reference.get_parameter(name)) if "lora_" in name else param.is_meta
    assert said("which stay on the meta device", caplog.messages)
    dts.load_model(model.get_base_model(), models.llama().name_or_path, strict=False)
    assert torch.equal(models.logits(model), models.logits(reference))


def test_frozen_weights_that_a_save_left_out_are_not_filled_with_noise(tmp_path, caplog):
    reference = models.llama(tied=False)
    model = on_meta(reference)
    for frozen in (reference, model):
        frozen.model.requires_grad_(False)
    dts.save_model(reference, tmp_path, trainable_only=True)

    dts.load_model(model, tmp_path)

    assert all(param.is_meta for param in model.model.parameters())
    assert said("which stay on the meta device", caplog.messages)
    dts.load_model(model.model, reference.name_or_path, strict=False)
    assert torch.equal(models.logits(model), models.logits(reference))


def test_old_files_load_as_from_pretrained_loads_them(tmp_path):
    reference = models.bert()
    stored = models.stock_read(reference.name_or_path)
    old = {n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v for n, v in stored.items()}
    old["bert.embeddings.position_ids"] = torch.arange(11)[None]
    base = {name.removeprefix("bert."): value for name, value in old.items() if name.startswith("bert.")}
    for cls, tensors in ((BertForMaskedLM, old), (BertModel, old), (BertForMaskedLM, base)):
        folder = tmp_path / f"{cls.__name__}-{len(tensors)}"
        reference.config.save_pretrained(folder)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        expected, info = cls.from_pretrained(folder, output_loading_info=True)
        model = on_meta(reference, cls)

        loaded = dts.load_model(model, folder, strict=False)

        assert set(loaded.missing_keys) <= set(info["missing_keys"])
        assert len(loaded.unexpected_keys) == len(info["unexpected_keys"])
        assert_same_buffers(model, expected)
        for name, value in model.state_dict().items():
            assert value.isfinite().all() if name in info["missing_keys"] else value.equal(expected.state_dict()[name])


def test_fsdp2():
    def work(rank):
        engines.start_process_group("fsdp2")
        reference = models.llama()
        folder, logits = reference.name_or_path, models.logits(reference)
        loss = loss_after_a_step(reference, torch.optim.SGD(reference.parameters(), lr=0.1))

        for options in ({}, {"offload_policy": CPUOffloadPolicy(pin_memory=False)}):
            model = sharded(on_meta(reference), **options)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            with pytest.raises(dts.MismatchError):
                dts.load_model(model, models.llama(intermediate_size=29).name_or_path)
            assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
            dts.load_model(model, folder)
            assert model.lm_head.weight is model.model.embed_tokens.weight
            assert model.lm_head.weight.to_local().shape[0] == (19, 18)[rank]
            assert loss_after_a_step(model, optimizer) == pytest.approx(loss, rel=1e-6)

        # The garbage differs between the ranks.
        model = emptied(sharded(on_meta(reference)), (zeros, pointers)[rank])
        dts.load_model(model, folder)
        assert torch.equal(models.logits(model), logits)
        assert not warnings

        heads = []
        for prepare in (lambda model: model, lambda model: emptied(model, (old_weights, pointers)[rank])):
            torch.manual_seed(rank)
            model = prepare(sharded(on_meta(reference, LlamaForSequenceClassification)))
            dts.load_model(model, folder, strict=False)
            heads.append(model.score.weight.full_tensor().detach())
        return heads

    torch.manual_seed(0)
    alone = on_meta(models.llama(), LlamaForSequenceClassification)
    dts.load_model(alone, models.llama().name_or_path, strict=False)
    assert all(torch.equal(head, alone.score.weight) for heads in run(work) for head in heads)


def test_accelerates_fsdp2_with_a_model_on_the_meta_device():
    def work(rank):
        accelerator = engines.start("fsdp2")
        reference = models.llama()
        model = on_meta(reference)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        dts.load_model(model, reference.name_or_path)
        assert torch.equal(models.logits(model), models.logits(reference))
        loss = loss_after_a_step(reference, torch.optim.SGD(reference.parameters(), lr=0.1))
        assert loss_after_a_step(model, optimizer) == pytest.approx(loss, rel=1e-6)

    run(work)


def test_fsdp1():
    def work(rank):
        engines.start_process_group("fsdp1")
        reference = models.llama(tied=False)

        def wrapped(cls, use_orig_params):
            def to_empty(module):
                module.to_empty(device="cpu", recurse=False)
                for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                    tensor.data.copy_(pointers(tensor))

            options = {"param_init_fn": to_empty, "use_orig_params": use_orig_params, "device_id": torch.device("cpu")}
            return FullyShardedDataParallel(on_meta(reference, cls), **options)

        for use_orig_params in (True, False):
            model = wrapped(LlamaForCausalLM, use_orig_params)
            dts.load_model(model, reference.name_or_path)
            ids = torch.arange(3, 11)[None]
            assert torch.equal(model(input_ids=ids).logits, models.logits(reference))
        assert not warnings

        model = wrapped(LlamaForSequenceClassification, False)
        dts.load_model(model, reference.name_or_path, strict=False)
        assert 0.01 < engines.gathered(model)["score.weight"].std() < 0.04

    run(work)


@pytest.mark.parametrize("precision", [pytest.param("no", marks=pytest.mark.sweep), "bf16"])
def test_zero_init(precision):
    def work(rank):
        engines.start_process_group("zero3")
        config = engines.zero_config(3, precision)
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        folder = models.llama().name_or_path
        reference = LlamaForCausalLM.from_pretrained(folder, dtype=dtype)

        def start(model):
            return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]

        def two_losses(engine):
            losses = []
            for step in range(2):
                losses.append(engine(**batch(step)).loss)
                engine.backward(losses[-1])
                engine.step()
            return [loss.item() for loss in losses]

        expected = two_losses(start(copy.deepcopy(reference)))
        for is_started in (False, True):
            with deepspeed.zero.Init(config_dict_or_path=config):
                model = LlamaForCausalLM(reference.config)
            engine = start(model) if is_started else None
            dts.load_model(engine or model, folder)
            assert two_losses(engine or start(model)) == expected
        assert not warnings

    run(work)


def test_a_resume_after_to_empty_rebuilds_the_buffers(tmp_path):
    def work(rank):
        engines.start_process_group("fsdp2")
        saved = sharded(models.llama())
        dts.Checkpointer(tmp_path, {"model": saved}).save(1)
        model = emptied(sharded(on_meta(models.llama())), zeros)
        dts.Checkpointer(tmp_path, {"model": model}).resume()
        assert torch.equal(models.logits(model), models.logits(models.llama()))

    run(work)
