"""A pickle of a registered object holds nothing of ours, and opens as the stock object."""

import copy
import io
import pickle
import subprocess
import sys

import cloudpickle
import pytest
import torch
from torch.nn.utils import parametrize
from torch.utils.data import DataLoader
from transformers import LlamaForCausalLM, Trainer

import dist_tiedsave as dts
from tests.support import engines, peft_methods, trainers
from tests.support.models import assert_same, llama, randomized, stock_model, weights
from tests.support.ranks import run
from tests.support.training import job


class WithoutUs(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith("dist_tiedsave"), f"the pickle names {module}.{name}"
        return super().find_class(module, name)


def reopened(value, dumps=pickle.dumps):
    return WithoutUs(io.BytesIO(dumps(value))).load()


def in_a_container():
    return torch.nn.Sequential(llama())


@pytest.mark.parametrize("protocol", [1, 2, pickle.HIGHEST_PROTOCOL])
@pytest.mark.parametrize("build", [llama, lambda: peft_methods.build("lora"), in_a_container])
def test_a_pickled_model_has_the_attributes_of_an_unregistered_one(build, protocol):
    model = build()
    stock = [set(vars(module)) for module in model.modules()]
    dts.register(model)
    opened = reopened(model, lambda value: pickle.dumps(value, protocol))
    assert [set(vars(module)) for module in opened.modules()] == stock
    assert_same(weights(opened), weights(model))


def test_the_stock_method_saves_a_pickled_model_and_ours_the_original(tmp_path):
    model = llama()
    dts.register(model)
    opened = randomized(reopened(model), 5)
    for saved, name in ((model, "ours"), (opened, "stock")):
        saved.save_pretrained(tmp_path / name)
        assert (tmp_path / name / "tiedsave.json").exists() == (name == "ours")
        assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / name)), weights(saved))


def own_method(folder):
    return f"saved to {folder}"


def test_a_method_that_the_user_put_on_the_model_is_in_its_pickle():
    model = llama()
    model.save_pretrained = own_method
    dts.register(model)
    assert reopened(model).save_pretrained is own_method
    assert copy.deepcopy(model).save_pretrained("here") == "saved to here"


def test_a_model_whose_class_copies_all_attributes_gives_its_copy_our_method(tmp_path):
    model = llama()
    dts.register(model)
    model.scale = torch.nn.Parameter(torch.ones(1))
    parametrize.register_parametrization(model, "scale", torch.nn.Identity())  # which adds a __deepcopy__
    twin = copy.deepcopy(model)
    twin.model.norm.weight.data.add_(1)
    twin.save_pretrained(tmp_path)
    assert (tmp_path / "tiedsave.json").exists()
    assert torch.equal(dts.load_file(tmp_path / "model.safetensors")["model.norm.weight"], twin.model.norm.weight)


def test_a_pickled_accelerator_is_a_stock_one_with_its_optimizer_and_loader(tmp_path):
    def work(rank):
        live = job("single", register=None)
        accelerator, stock = live.accelerator, set(vars(live.accelerator))
        dts.register(accelerator, background=True, every=100)
        loader = accelerator.prepare(DataLoader(list(range(8)), batch_size=2))
        assert len(list(loader)) == 4
        live.train(range(1))
        accelerator.save_state(tmp_path / "ours")
        opened, optimizer, opened_loader = reopened((accelerator, live.optimizer, loader))
        assert set(vars(opened)) == stock and opened._optimizers == [optimizer]
        assert [batch.tolist() for batch in opened_loader] == [[0, 1], [2, 3], [4, 5], [6, 7]]
        opened.save_state(tmp_path / "stock")
        accelerator.save_state(tmp_path / "ours again")
        accelerator.end_training()

    run(work, 1)
    assert {path.parent.name for path in tmp_path.glob("*/tiedsave.json")} == {"ours", "ours again"}
    assert (tmp_path / "stock/optimizer.bin").exists()


@pytest.mark.parametrize("dumps", [pickle.dumps, cloudpickle.dumps])
def test_a_pickled_trainer_is_a_stock_one(tmp_path, dumps):
    """hyperparameter_search sends a Trainer to Ray's workers through cloudpickle."""

    def work(rank):
        trainer = trainers.make("single", tmp_path, llama(), register=None, max_steps=3)
        stock = set(vars(trainer)), set(vars(trainer.accelerator))
        dts.register(trainer)
        opened = reopened(trainer, dumps)
        assert type(opened) is Trainer and type(trainer) is not Trainer
        assert (set(vars(opened)), set(vars(opened.accelerator))) == stock
        opened.train()

    run(work, 1)
    assert (tmp_path / "checkpoint-3/optimizer.pt").exists() and not list(tmp_path.rglob("tiedsave.json"))


def test_torch_save_of_registered_objects_opens_where_we_cannot_be_imported(tmp_path):
    def work(rank):
        accelerator = engines.start("single")
        dts.register(accelerator)
        model = torch.nn.Linear(2, 2)
        prepared = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), DataLoader([1, 2]))
        torch.save((accelerator, *prepared), tmp_path / "all.pt")

    run(work, 1)
    code = "import sys, torch; sys.modules['dist_tiedsave'] = None; torch.load('all.pt', weights_only=False)"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
