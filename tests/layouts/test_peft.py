"""Adapter folders, judged by PEFT's own writer and reader."""

import json

import peft
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from dist_tiedsave.transfer import cuts
from tests.support.marks import sweep
from tests.support.models import assert_same, digests, llama, logits, stock_read, weights
from tests.support.ranks import run
from tests.support.training import job

pytestmark = pytest.mark.filterwarnings("ignore")

ENDS = ("embed_tokens", "lm_head")  # PEFT changes the lists that it is given
LORA = {"r": 3, "target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"}
PROMPT = {"num_virtual_tokens": 3, "task_type": "CAUSAL_LM"}
CONFIGS = {
    "lora": lambda: LoraConfig(**LORA),
    "modules to save": lambda: LoraConfig(**LORA, modules_to_save=[*ENDS]),
    "tied modules to save": lambda: LoraConfig(**LORA, modules_to_save=[*ENDS], ensure_weight_tying=True),
    "tied lora": lambda: LoraConfig(**LORA | {"target_modules": [*ENDS]}, ensure_weight_tying=True),
    "trainable tokens": lambda: LoraConfig(**LORA, trainable_token_indices=[3, 5]),
    "dora": lambda: LoraConfig(**LORA, use_dora=True),
    "ia3": lambda: peft.IA3Config(task_type="CAUSAL_LM"),
    "prompt": lambda: peft.PromptTuningConfig(**PROMPT),
    "p-tuning": lambda: peft.PromptEncoderConfig(**PROMPT, encoder_hidden_size=5),
}


def adapted(kind="lora", seed=0, base=None):
    torch.manual_seed(0)
    model = get_peft_model(base or llama(), CONFIGS[kind]())
    generator = torch.Generator().manual_seed(seed)
    for param in (param for param in model.parameters() if param.requires_grad):
        param.data.copy_(torch.randint(-63, 64, param.shape, generator=generator) / 256)
    return model


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_folder_is_the_one_that_peft_writes(tmp_path, kind):
    model = adapted(kind)
    dts.save_model(model, tmp_path / "ours")
    assert not model.peft_config["default"].inference_mode
    model.save_pretrained(tmp_path / "stock")
    assert_same(stock_read(tmp_path / "ours"), stock_read(tmp_path / "stock"))
    ours, stock = (json.loads((tmp_path / name / "adapter_config.json").read_text()) for name in ("ours", "stock"))
    for config in (ours, stock):
        config["target_modules"] = sorted(config.get("target_modules", []))
    assert ours == stock
    assert torch.equal(logits(PeftModel.from_pretrained(llama(), tmp_path / "ours")), logits(model))
    if kind != "p-tuning":  # its encoder is not in the folder
        target = adapted(kind, seed=1)
        dts.load_model(target, tmp_path / "stock")
        assert torch.equal(logits(target), logits(model))


@pytest.mark.parametrize("engine", ["ddp", sweep("zero2"), "zero3", sweep("fsdp1"), "fsdp2"])
@pytest.mark.parametrize("kind", ["lora", "tied modules to save", "prompt"])
def test_adapter_leaves_every_engine_without_its_base(tmp_path, engine, kind):
    dts.save_model(adapted(kind), tmp_path / "unwrapped")

    def work(rank):
        live = job(engine, model=lambda seed: adapted(kind), register=None, fsdp={"auto_wrap_policy": "no_wrap"})
        moved, stock = [], cuts.as_bytes
        cuts.as_bytes = lambda copier, piece, low, count, *rest: (
            moved.append(count) or stock(copier, piece, low, count, *rest)
        )
        dts.save_model(live.model, tmp_path / "out")
        return sum(moved)

    moved = sum(run(work, 3))
    assert digests(tmp_path / "out") == digests(tmp_path / "unwrapped")
    adapter = stock_read(tmp_path / "out").values()
    assert all(value.numel() for value in adapter) and 0 < moved <= 2 * sum(value.numel() for value in adapter)


def test_lora_on_a_pretrained_base_in_train_mode(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    model = adapted(base=LlamaForCausalLM.from_pretrained(tmp_path / "base")).train()
    dts.save_model(model, tmp_path / "out")
    assert all(module.training for module in model.modules())
    assert torch.equal(logits(PeftModel.from_pretrained(llama(), tmp_path / "out")), logits(model))


@pytest.mark.parametrize("through", ["peft", "add_adapter"])
def test_lora_in_train_mode_goes_through_every_call(tmp_path, through):
    def build(seed):
        torch.manual_seed(seed)
        model, config = llama(), LoraConfig(**LORA, init_lora_weights=False, lora_dropout=0.5)
        if through == "peft":
            return get_peft_model(model, config).train()
        model.add_adapter(config)
        return model.train()

    def work(rank):
        live = job("single", model=build)
        build(0).save_pretrained(tmp_path / "stock", variant="fp16")
        live.model.save_pretrained(tmp_path / "ours", variant="fp16")
        live.accelerator.save_state(tmp_path / "state")
        losses = live.train(range(2))
        live.accelerator.load_state(tmp_path / "state")
        assert live.train(range(2)) == losses
        dts.load_model(live.model, tmp_path / "ours")
        assert all(module.training for module in live.model.modules())
        assert_same(weights(live.model), weights(build(0)))

    run(work, 1)
    ours, stock = ({path.name for path in (tmp_path / name).iterdir()} for name in ("ours", "stock"))
    assert ours == stock | {"tiedsave.json"}
    assert_same(stock_read(tmp_path / "ours"), stock_read(tmp_path / "stock"))


def test_a_model_card_that_is_there_is_added_to_as_in_stock(tmp_path):
    for name, save in (("ours", dts.save_model), ("stock", PeftModel.save_pretrained)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "README.md").write_text("---\nlicense: mit\n---\n# My notes\n")
        save(adapted(), tmp_path / name)
    assert "# My notes" in (tmp_path / "ours/README.md").read_text()
    assert digests(tmp_path / "ours", "README.md") == digests(tmp_path / "stock", "README.md")


def test_several_adapters(tmp_path):
    model = adapted()
    model.add_adapter("second", LoraConfig(**LORA, init_lora_weights=False, modules_to_save=["norm"]))
    dts.save_model(model, tmp_path)
    assert torch.equal(logits(PeftModel.from_pretrained(llama(), tmp_path)), logits(model))
    model.set_adapter("second")
    assert torch.equal(logits(PeftModel.from_pretrained(llama(), tmp_path / "second")), logits(model))
    target = adapted(seed=1)
    target.add_adapter("second", LoraConfig(**LORA, modules_to_save=["norm"]))
    dts.load_model(target, tmp_path)
    assert_same(weights(target), weights(model))


def test_resized_embeddings_come_along(tmp_path):
    llama().save_pretrained(tmp_path / "base")

    def resized(seed):
        base = LlamaForCausalLM.from_pretrained(tmp_path / "base")
        torch.manual_seed(seed)
        base.resize_token_embeddings(41, mean_resizing=False)
        return base

    model = adapted(base=resized(0))
    dts.save_model(model, tmp_path / "out")
    assert torch.equal(logits(PeftModel.from_pretrained(resized(1), tmp_path / "out")), logits(model))


def test_adapter_added_through_transformers(tmp_path):
    model = llama()
    model.add_adapter(LoraConfig(**LORA, init_lora_weights=False))
    dts.save_model(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "stock")
    assert_same(stock_read(tmp_path / "ours"), stock_read(tmp_path / "stock"))
    assert torch.equal(logits(PeftModel.from_pretrained(llama(), tmp_path / "ours")), logits(model))


@pytest.mark.parametrize(
    ("engine", "kind"), [("ddp", "p-tuning"), ("zero3", "lora"), ("fsdp2", "dora"), ("zero2", "modules to save")]
)
def test_save_state_resumes_an_adapter_and_what_is_trained_beside_it(tmp_path, engine, kind):
    def build(seed):
        model = adapted(kind, seed)
        model.get_base_model().model.norm.requires_grad_()
        return model

    def work(rank, resume):
        live = job(engine, model=build, seed=resume, fsdp={"transformer_cls_names_to_wrap": ["LlamaDecoderLayer"]})
        if resume:
            live.accelerator.load_state(tmp_path)
        else:
            live.train(range(2))
            live.accelerator.save_state(tmp_path)
        return live.train(range(2, 5))

    assert run(lambda rank: work(rank, 0)) == run(lambda rank: work(rank, 1))
    assert not list(tmp_path.glob("model*")) and PeftModel.from_pretrained(llama(), tmp_path)
