"""A registered model is freed when a stock one would be."""

import copy
import gc
import weakref

import pytest
import torch
import transformers

import dist_tiedsave as dts
from tests.support import models, peft_methods, training
from tests.support.ranks import run


@pytest.fixture
def no_garbage_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_garbage_collector")
@pytest.mark.parametrize("registers", [False, True])
@pytest.mark.parametrize("build", [models.llama, lambda: peft_methods.build("lora")], ids=["llama", "lora"])
def test_del_frees_the_weights_at_once(tmp_path, build, registers):
    model = build()
    gc.collect()  # from_pretrained leaves cycles of its own
    handle = dts.register(model) if registers else None
    model.save_pretrained(tmp_path)
    references = [weakref.ref(held) for held in (model, *model.parameters())]
    del model
    assert not any(reference() is not None for reference in references)
    if handle:
        handle.remove()


def test_a_copy_that_nothing_else_holds_can_be_saved(tmp_path):
    model = models.llama()
    dts.register(model)
    save = copy.deepcopy(model).save_pretrained
    gc.collect()
    save(tmp_path)
    models.assert_same(models.weights(models.stock_model(type(model), tmp_path)), models.weights(model))


@pytest.mark.parametrize("engine", ["single", "zero2"])
def test_free_memory_frees_what_it_frees_in_stock(tmp_path, engine):
    def work(rank, register):
        live = training.job(engine, register=register)
        live.train(range(1))
        live.accelerator.save_state(tmp_path / str(register))
        references = [weakref.ref(getattr(live.model, "module", live.model)), weakref.ref(live.optimizer)]
        live.model = live.optimizer = None
        live.accelerator.free_memory()
        return [reference() is None for reference in references]

    (stock,) = run(lambda rank: work(rank, None), 1)
    assert any(stock) and run(lambda rank: work(rank, ()), 1) == [stock]


def test_model_init_frees_the_models_of_earlier_runs(tmp_path):
    def work(rank, registers):
        references = []

        def model_init():
            model = models.llama()
            references.append(weakref.ref(model))
            return model

        args = transformers.TrainingArguments(tmp_path / str(registers), max_steps=1, use_cpu=True, report_to=[])
        rows = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 8
        trainer = transformers.Trainer(args=args, model_init=model_init, train_dataset=rows)
        if registers:
            dts.register(trainer)
        for _ in range(3):
            trainer.train()
        gc.collect()
        return [reference() is None for reference in references]

    (stock,) = run(lambda rank: work(rank, False), 1)
    assert any(stock) and run(lambda rank: work(rank, True), 1) == [stock]
