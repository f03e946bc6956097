"""Model parallelism through each framework, wherever that runs it."""

import json

import pytest
from transformers import AutoModelForCausalLM

import dist_tiedsave as dts
from tests.support import engines, parallel, trainers
from tests.support.models import assert_same, digests, stock_model, stock_read, weights
from tests.support.parallel import config_of, needs_maps, start
from tests.support.ranks import run, warnings
from tests.support.training import Job, batch

AUTO = [pytest.param(kind, marks=needs_maps) for kind in ("autotp", "autoep")]
# Under stages 1 and 2, DeepSpeed refuses AutoEP with an optimizer that a framework has built.
ZERO = {"autotp": "zero2", "autoep": "zero3"}


def is_portable(folder):
    return json.loads((folder / "tiedsave.json").read_text())["state"]["native"] is None


@pytest.mark.parametrize(
    "setup", [*(pytest.param(s, marks=needs_maps) for s in ("autotp:2:1", "autoep:2:3")), "moe:2:2", "pipeline:2:1"]
)
def test_a_registered_engine(tmp_path, setup):
    def work(seed):
        live = start(setup, seed, precision="bf16")
        with dts.register(live.model, background=True):
            if seed:
                assert live.model.load_checkpoint(str(tmp_path))[1]["epoch"] == 7
            else:
                live.train([0, 1])
                live.model.save_checkpoint(str(tmp_path), client_state={"epoch": 7})
            losses = live.train([2, 3])
        assert not warnings
        return losses

    assert run(lambda rank: work(0)) == run(lambda rank: work(1))
    assert is_portable(tmp_path / "global_step2")


@pytest.mark.parametrize("setup", [pytest.param("autoep:2:2", marks=needs_maps), "pipeline:2:1"])
def test_native_files_stay_beside_whole_weights(tmp_path, setup):
    def work(seed):
        live = start(setup, seed)
        dts.register(live.model, native=True)
        if seed:
            live.model.load_checkpoint(str(tmp_path / "run"))
        else:
            live.train([0, 1])
            live.model.save_checkpoint(str(tmp_path / "run"))
            dts.save_model(live.model, tmp_path / "export")
        return live.train([2, 3])

    assert run(lambda rank: work(0)) == run(lambda rank: work(1))
    assert_same(stock_read(tmp_path / "run/global_step2"), stock_read(tmp_path / "export"))


@pytest.mark.parametrize("kind", AUTO)
def test_accelerate(tmp_path, kind):
    def work(seed):
        accelerator = engines.start(ZERO[kind], deepspeed_config=config_of(kind, 2))
        handle = dts.register(accelerator, background=True)
        live = Job(accelerator, handle, *engines.prepare(accelerator, ZERO[kind], parallel.whole_model(kind, seed)))

        def train(steps):
            for step in steps:
                accelerator.backward(live.model(**batch(step)).loss)

        if seed:
            accelerator.load_state(tmp_path / "state")
        else:
            accelerator.save_model(live.model, tmp_path / "untrained")
            train([0, 1])
            accelerator.save_state(tmp_path / "state")
        train([2, 3])
        accelerator.save_model(live.model, tmp_path / f"final{seed}")
        assert not warnings

    for seed in range(2):
        run(lambda rank, seed=seed: work(seed))
    assert digests(tmp_path / "final0") == digests(tmp_path / "final1") != digests(tmp_path / "untrained")
    assert is_portable(tmp_path / "state")
    untrained = stock_model(AutoModelForCausalLM, tmp_path / "untrained")
    assert_same(weights(untrained), weights(parallel.whole_model(kind, 0)))


@pytest.mark.parametrize("kind", AUTO)
def test_trainer(tmp_path, kind):
    def work(name, engine, degree=None, seed=0, resume=None):
        options = {"deepspeed": config_of(kind, degree)} if degree else {}
        # The ranks of a tensor-parallel group have the same batch.
        options["per_device_train_batch_size"] = 6 if degree and kind == "autoep" else 12
        model = parallel.whole_model(kind, seed)
        trainer = trainers.make(engine, tmp_path / name, model, register={"background": True}, **options)
        trainer.train(resume_from_checkpoint=resume)
        trainer.save_model()
        assert not warnings

    third = str(tmp_path / "unbroken/checkpoint-3")
    run(lambda rank: work("unbroken", ZERO[kind], 2))
    run(lambda rank: work("same", ZERO[kind], 2, 1, third))
    run(lambda rank: work("alone", "single", None, 1, third), 1)
    unbroken, same, alone = (
        weights(stock_model(AutoModelForCausalLM, tmp_path / name)) for name in ("unbroken", "same", "alone")
    )
    assert_same(same, unbroken)
    assert (
        max((alone[name] - value).abs().max() for name, value in unbroken.items() if "k_proj.bias" not in name) < 1e-5
    )
