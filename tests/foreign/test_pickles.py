"""Pickles that hold more than a state dict, and Lightning's objects."""

import collections
import os
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import dist_tiedsave as dts
from dist_tiedsave.foreign.archives import read_archive
from tests.cli.test_input import Touch
from tests.support.cli import cli, findings, text
from tests.support.models import assert_same, llama, weights
from tests.support.ranks import run
from tests.support.training import batch


def test_lightnings_checkpoint_and_fabrics_model(tmp_path):
    def work(rank):
        lightning, omegaconf = pytest.importorskip("lightning"), pytest.importorskip("omegaconf")
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
            del os.environ[name]

        class Task(lightning.LightningModule):
            def __init__(self, settings, data, config):
                super().__init__()
                self.save_hyperparameters()
                self.network = llama()

            def training_step(self, step, _):
                return self.network(**batch(step)).loss

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters(), lr=0.01)

        task = Task(omegaconf.OmegaConf.create({"sizes": [1, 2]}), Path("data"), llama().config)
        trainer = lightning.Trainer(max_steps=2, logger=False, enable_checkpointing=False, accelerator="cpu")
        trainer.fit(task, range(2))
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        with pytest.raises(dts.UsageError, match=r"Lightning's Trainer cannot be registered.*save_model.*consolidate"):
            dts.register(trainer)
        dts.save_model(lightning.Fabric(accelerator="cpu").setup(task.network), tmp_path / "fabric")
        return weights(task.network)

    [trained] = run(work, 1)
    assert "omegaconf.dictconfig.DictConfig" in torch.serialization.get_unsafe_globals_in_checkpoint(
        tmp_path / "last.ckpt"
    )
    cli("consolidate", tmp_path / "last.ckpt", tmp_path / "out", "--config", tmp_path / "fabric")
    for folder in ("out", "fabric"):
        assert_same(weights(AutoModelForCausalLM.from_pretrained(tmp_path / folder)), trained)
    model = llama(1)
    assert dts.load_model(model, tmp_path / "last.ckpt") == ([], [])
    assert_same(weights(model), trained)


def test_tensors_beside_unknown_objects_are_as_torch_saved_them(tmp_path):
    whole, marked = torch.randn(4, 6), torch.ones(2)
    marked.note = "an attribute"
    tensors = {
        "transposed": whole.T,
        "view": whole[1:, ::2],
        "parameter": torch.nn.Parameter(whole.bfloat16()),
        "float8": whole.to(torch.float8_e4m3fn),
        "flag": torch.tensor(True),
        "empty": torch.empty(0, 3),
        "marked": marked,
    }
    others = [Touch(tmp_path / "ran"), collections.defaultdict(list, a=[1]), collections.deque([1]), {1}, b"\xff"]
    torch.save({"tensors": tensors, "others": others}, tmp_path / "file.pt")
    found = read_archive(tmp_path / "file.pt")["tensors"]
    for name, tensor in tensors.items():
        assert found[name].dtype == tensor.dtype and torch.equal(found[name].float(), tensor.float())
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("value", [torch.eye(2).to_sparse(), torch.ones(2, dtype=torch.complex64).conj()])
def test_a_tensor_that_is_left_unbuilt_is_refused_and_not_dropped(tmp_path, value):
    torch.save({"odd": value, "plain": torch.ones(1), "path": Path()}, tmp_path / "file.pt")
    assert "odd is a" in text("consolidate", tmp_path / "file.pt", tmp_path / "out", status=2)


def test_the_names_choose_among_several_state_dicts_or_the_user_has_to(tmp_path):
    config, critic = llama().name_or_path, torch.nn.Linear(2, 2).state_dict()
    torch.save({"G": weights(llama()), "D": critic, "epoch": 3}, tmp_path / "gan.pt")
    torch.save({"online": weights(llama(1)), "target": weights(llama())}, tmp_path / "two.pt")
    model = llama(2)
    assert dts.load_model(model, tmp_path / "gan.pt") == ([], [])
    assert_same(weights(model), weights(llama()))
    with pytest.raises(dts.UsageError, match="2 times: as online, target"):
        dts.load_model(model, tmp_path / "two.pt")
    assert "--submodule" in text("consolidate", tmp_path / "two.pt", tmp_path / "out", "--config", config, status=2)
    for name, option in (("gan.pt", []), ("two.pt", ["--submodule", "target"])):
        cli("consolidate", tmp_path / name, tmp_path / f"from {name}", "--config", config, *option)
        assert_same(weights(AutoModelForCausalLM.from_pretrained(tmp_path / f"from {name}")), weights(llama()))


def test_a_model_that_lacks_one_tensor_gets_a_true_cause_and_a_way_on(tmp_path):
    model = llama()
    model.save_pretrained(
        tmp_path / "source", state_dict={n: t for n, t in model.state_dict().items() if n != "model.norm.weight"}
    )
    missing = findings(tmp_path / "source")["missing"]
    assert "ZeRO" not in missing["cause"] and "dist-tiedsave repair" in missing["remedy"]
    cli("repair", tmp_path / "source", tmp_path / "out", status=1)
    stock, ours = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("source", "out"))
    assert_same(weights(ours), weights(stock))
