"""A model inside a wrapper, and weights inside subfolders."""

import json

import pytest
import safetensors.torch
import torch
from torch import nn
from transformers import BertForMaskedLM, BertModel, LlamaForCausalLM, LlamaModel, MixtralForCausalLM

import dist_tiedsave as dts
from tests.support import models
from tests.support.cli import cli, findings, text
from tests.support.models import assert_same, llama, stock_model, stock_read, weights
from tests.support.ranks import run
from tests.support.training import job


def wrapper(folder, config=None, **inner):
    """Saves a module around the `inner` ones, as a script that knows nothing of their library does."""
    folder.mkdir()
    torch.save(nn.ModuleDict({**inner, "head": nn.Linear(3, 1)}).state_dict(), folder / "pytorch_model.bin")
    if config:
        config.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("build", "cls"), [(llama, LlamaForCausalLM), (models.bert, BertForMaskedLM), (models.mixtral, MixtralForCausalLM)]
)
def test_consolidate_finds_the_configs_model_under_a_prefix(tmp_path, build, cls):
    model = build()
    source = wrapper(tmp_path / "in", model.config, net=nn.ModuleDict({"_orig_mod": model}))
    assert findings(source)["prefix"]["subjects"] == ["net"]
    notes = cli("consolidate", source, tmp_path / "out")["notes"]
    assert "2 tensors outside it are left out: head.weight, head.bias." in notes
    assert_same(weights(stock_model(cls, tmp_path / "out")), weights(model))
    cli("verify", tmp_path / "out")


def test_a_config_without_a_class_gets_the_one_that_fits_inside(tmp_path):
    model = llama(tied=False)
    model.config.architectures = None
    cli("consolidate", wrapper(tmp_path / "in", model.config, policy=model), tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["architectures"] == ["LlamaForCausalLM"]
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / "out")), weights(model))


def test_two_models_of_one_config_need_a_name_unless_their_shapes_tell(tmp_path):
    source = wrapper(tmp_path / "in", llama().config, student=llama(), teacher=llama(1))
    refusal = cli("consolidate", source, tmp_path / "out", status=2)["error"]
    assert "student, teacher" in refusal and "--submodule" in refusal and not (tmp_path / "out").exists()
    cli("consolidate", source, tmp_path / "out", "--submodule", "teacher")
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / "out")), weights(llama(1)))

    source = wrapper(tmp_path / "wider", llama().config, student=llama(), teacher=llama(1, intermediate_size=31))
    cli("consolidate", source, tmp_path / "student")
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / "student")), weights(llama()))


def test_a_model_that_is_whole_under_no_prefix_is_not_guessed_at(tmp_path):
    model = llama()
    del model.model.norm
    source = wrapper(tmp_path / "in", model.config, net=model)
    for flags in ((), ("--submodule", "net")):
        assert "are missing" in cli("consolidate", source, tmp_path / "out", *flags, status=2)["error"]


def test_a_submodule_has_its_own_names_and_only_its_own_config(tmp_path):
    model = llama()
    model.save_pretrained(tmp_path / "in")
    cli("consolidate", tmp_path / "in", tmp_path / "base", "--submodule", "model")
    assert_same(stock_read(tmp_path / "base"), weights(model.model))
    assert_same(weights(stock_model(LlamaModel, tmp_path / "base")), weights(model.model))

    cli("consolidate", tmp_path / "in", tmp_path / "layer", "--submodule", "model.layers.1")
    assert_same(stock_read(tmp_path / "layer"), weights(model.model.layers[1]))
    assert not (tmp_path / "layer/config.json").exists()

    refusal = cli("consolidate", tmp_path / "in", tmp_path / "no", "--submodule", "model.layer", status=2)["error"]
    assert "no submodule 'model.layer'" in refusal and "model.embed_tokens, model.layers, model.norm" in refusal

    bert = models.bert()
    source = wrapper(tmp_path / "wrapped", bert.config, net=bert)
    cli("consolidate", source, tmp_path / "head", "--submodule", "head")
    assert sorted(stock_read(tmp_path / "head")) == ["bias", "weight"]
    notes = cli("consolidate", source, tmp_path / "encoder", "--submodule", "net.bert")["notes"]
    assert any("built without pooler.dense.weight" in note for note in notes)
    found = BertModel.from_pretrained(tmp_path / "encoder", add_pooling_layer=False)
    assert_same(weights(found), weights(bert.bert))


class WithValueHead(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.policy, self.value = llama(seed), nn.Linear(models.VOCAB, 1)

    def forward(self, **inputs):
        outputs = self.policy(**inputs)
        return {"loss": outputs.loss + self.value(outputs.logits).mean()}


def test_what_a_hook_wrote_under_zero3_is_found_empty_and_is_rebuilt(tmp_path):
    def work(rank):
        from deepspeed.utils import safe_get_full_fp32_param

        running = job("zero3", "bf16", model=WithValueHead, register=None)
        policy = running.model.module.policy

        def save(_, __, folder):
            if rank == 0:
                policy.config.save_pretrained(f"{folder}/policy")
                empty = {name: value.clone() for name, value in policy.state_dict().items()}
                safetensors.torch.save_file(empty, f"{folder}/policy/model.safetensors")

        running.accelerator.register_save_state_pre_hook(save)
        running.train([0])
        running.accelerator.save_state(tmp_path / "stock")
        dts.register(running.accelerator)
        running.accelerator.save_state(tmp_path / "ours")
        return {name: safe_get_full_fp32_param(p) for name, p in policy.named_parameters(remove_duplicate=False)}

    masters = run(work)[0]
    for name in ("stock", "ours"):
        (finding,) = cli("verify", tmp_path / name, status=1)["findings"]
        # ZeRO-3 keeps the smallest parameters whole.
        empty = {f"policy/{n}" for n, value in stock_read(tmp_path / name / "policy").items() if not value.numel()}
        assert (finding["kind"], set(finding["subjects"])) == ("placeholder", empty)
        out = tmp_path / f"from-{name}"
        cli("consolidate", tmp_path / name, out, "--submodule", "policy", "--dtype", "float32")
        assert_same(weights(stock_model(LlamaForCausalLM, out)), masters)


def test_a_hook_of_rank_0_alone_saves_a_sharded_submodule_whole(tmp_path):
    def work(rank):
        running = job("zero3", "bf16", model=WithValueHead)
        policy = running.model.module.policy
        if rank == 0:
            running.accelerator.register_save_state_pre_hook(lambda _, __, to: policy.save_pretrained(f"{to}/policy"))
        running.accelerator.save_state(tmp_path / "saved")

    run(work)
    assert cli("verify", tmp_path / "saved")["also_checked"] == {"policy/model": "LlamaForCausalLM"}
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / "saved/policy")), weights(llama().bfloat16()))


def test_intact_weights_in_a_subfolder_do_not_hide_a_save_that_was_never_finished(tmp_path):
    llama().save_pretrained(tmp_path / "encoder")
    (tmp_path / ".tiedsave").mkdir()
    assert "never finished" in cli("verify", tmp_path, status=2)["error"]


def test_verify_reads_every_subfolder_but_not_other_checkpoints(tmp_path):
    llama().save_pretrained(tmp_path / "encoder")
    dts.save_model(llama(1), tmp_path / "more/reward")
    assert "more/reward/model (LlamaForCausalLM)" in text("verify", tmp_path)

    safetensors.torch.save_file({"w": torch.tensor([float("nan")])}, tmp_path / "encoder/ema.safetensors")
    reward = tmp_path / "more/reward/model.safetensors"
    reward.write_bytes(reward.read_bytes()[:-9])
    found = findings(tmp_path)
    assert {kind: finding["subjects"] for kind, finding in found.items()} == {
        "not finite": ["encoder/w"],
        "damaged file": ["more/reward/model.safetensors"],
    }

    llama().save_pretrained(tmp_path / "run")
    dts.Checkpointer(tmp_path / "run", {"model": llama(), "best": {"loss": torch.tensor(float("inf"))}}).save(1)
    assert cli("verify", tmp_path / "run")["also_checked"] == {}
