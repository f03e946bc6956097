"""What `register` does to an Accelerator, and what it leaves alone."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import ProjectConfiguration
from torch.utils.data import DataLoader
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from tests.support import engines
from tests.support.marks import sweep
from tests.support.models import TRANSFORMERS_5, TiedNet, assert_same, digests, llama, stock_model, stock_read, weights
from tests.support.ranks import run, warnings
from tests.support.training import batch, job


@pytest.mark.parametrize(
    ("source", "target", "optimizers"), [sweep("ddp", "fsdp1", 2), ("fsdp2", "ddp", 2), sweep("fsdp1", "ddp", 1)]
)
def test_several_models_and_optimizers(tmp_path, source, target, optimizers):
    def work(rank, engine, resume):
        accelerator = engines.start(engine)
        dts.register(accelerator)
        frozen = llama(7 + resume).requires_grad_(False)
        # DDP refuses to wrap a frozen model.
        reference = (
            accelerator.prepare_model(frozen, evaluation_mode=True) if engine == "ddp" else accelerator.prepare(frozen)
        )
        if optimizers == 2:
            pairs = [engines.prepare(accelerator, engine, llama(seed + 2 * resume)) for seed in (0, 1)]
            trained, stepped = zip(*pairs, strict=True)
        else:
            trained = [accelerator.prepare(llama(seed + 2 * resume)) for seed in (0, 1)]
            stepped = [accelerator.prepare(torch.optim.AdamW([p for m in trained for p in m.parameters()], lr=0.01))]

        def train(steps):
            for step in steps:
                inputs = batch(step, rank, accelerator.num_processes)
                accelerator.backward(sum(model(**inputs).loss for model in trained))
                for optimizer in stepped:
                    optimizer.step()
                    optimizer.zero_grad()

        if resume:
            accelerator.load_state(tmp_path)
        else:
            train(range(2))
            accelerator.save_state(tmp_path)
        train(range(2, 5))
        return [model(**batch(9)).loss.item() for model in (reference, *trained)]

    unbroken = run(lambda rank: work(rank, source, 0), 2)[0]
    assert run(lambda rank: work(rank, target, 1), 3)[0] == pytest.approx(unbroken, abs=1e-5)
    assert all(stock_model(LlamaForCausalLM, tmp_path / name) for name in ("", "model_1", "model_2"))


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.mark.parametrize("engine", ["ddp", "zero3"])
def test_users_hooks_objects_and_stateful_loaders(tmp_path, engine):
    def work(rank):
        live = job(engine, dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True))
        accelerator, counter, seen = live.accelerator, Counter(), []
        loader = accelerator.prepare_data_loader(DataLoader(range(20), batch_size=1))
        accelerator.register_for_checkpointing(counter)

        def save_hook(models, state_dicts, folder):
            seen.append((models is accelerator._models and len(models) == 1, len(state_dicts), Path(folder).name))
            Path(folder, f"note{rank}.bin").write_text("mine")
            Path(folder, "left/empty").mkdir(parents=True, exist_ok=True)

        def load_hook(models, folder):
            assert Path(folder, "left/empty").is_dir()
            seen.append((len(models), Path(folder, f"note{rank}.bin").read_text()))

        accelerator.register_save_state_pre_hook(save_hook)
        accelerator.register_load_state_pre_hook(load_hook)
        batches = iter(loader)
        counter.count, _ = 5, [next(batches) for _ in range(3)]
        assert accelerator.save_state(tmp_path / "step_3") == tmp_path / "step_3"
        counter.count, rest = 6, [item.item() for item in batches]
        accelerator.load_state(tmp_path / "step_3")
        assert counter.count == 5 and [item.item() for item in loader] == rest
        accelerator.register_for_checkpointing(Counter())
        with pytest.raises(dts.MismatchError, match="1 objects from register_for_checkpointing, and this run has 2"):
            accelerator.load_state(tmp_path / "step_3")
        return seen

    given = int(engine == "ddp")
    assert run(work) == [[(True, given, "step_3"), (given, "mine")]] * 2


def test_hooks_that_save_the_model_themselves_or_change_its_weights(tmp_path):
    def work(rank):
        live = job("single")
        accelerator = live.accelerator

        def own_folder(models, state_dicts, folder):
            models[0].save_pretrained(Path(folder, "policy"))
            state_dicts.pop()

        with accelerator.register_save_state_pre_hook(own_folder):
            accelerator.save_state(tmp_path / "own")
        live.train([0])
        with pytest.raises(dts.MismatchError, match="saved without model 0"):
            accelerator.load_state(tmp_path / "own")
        with accelerator.register_load_state_pre_hook(
            lambda ms, folder: dts.load_model(ms.pop(), Path(folder, "policy"))
        ):
            accelerator.load_state(tmp_path / "own")
        assert_same(live.weights(), weights(llama()))
        accelerator.register_save_state_pre_hook(
            lambda ms, state_dicts, folder: state_dicts[0].update(weights(llama(1)))
        )
        accelerator.save_state(tmp_path / "changed")

    run(work, 1)
    assert not stock_read(tmp_path / "own")
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / "changed")), weights(llama(1)))


@pytest.mark.parametrize("engine", ["ddp", sweep("zero2"), "zero3", sweep("fsdp2")])
def test_the_bare_hooks(tmp_path, engine):
    def work(rank):
        live = job(engine, register=None)
        accelerator = live.accelerator
        accelerator.register_save_state_pre_hook(dts.save_hook(accelerator, max_shard_size="5KB"))
        accelerator.register_load_state_pre_hook(dts.load_hook(accelerator))
        live.train([0])
        accelerator.save_state(tmp_path)
        saved, unbroken = live.weights(), live.train([1, 2])
        accelerator.wait_for_everyone()
        accelerator.load_state(tmp_path)
        assert live.train([1, 2]) == unbroken and "save_state" not in vars(accelerator)
        accelerator._load_model_state_pre_hook.clear()
        dts.register(accelerator)
        accelerator.load_state(tmp_path)
        assert live.train([1, 2]) == unbroken
        return saved

    assert_same(run(work)[0], weights(stock_model(LlamaForCausalLM, tmp_path)))


def test_a_handle_replaces_the_one_before_and_restores_stock(tmp_path):
    def work(rank):
        live = job("single", register=None)
        accelerator, before = live.accelerator, set(vars(live.accelerator))
        dts.register(accelerator, max_shard_size="5KB")
        with dts.register(accelerator, ties="copy"):
            accelerator.save_model(live.model, tmp_path / "ours")
            assert "save_state" not in vars(Accelerator(cpu=True))
            accelerator.save_state(tmp_path / "pickled", safe_serialization=False)
            assert "stock code" in warnings[-1]
            accelerator.load_state(tmp_path / "pickled")
        assert set(vars(accelerator)) == before and "save_pretrained" not in vars(live.model)
        accelerator.save_state(tmp_path / "stock")

    run(work, 1)
    assert_same(stock_read(tmp_path / "ours"), weights(llama()))
    assert (tmp_path / "ours/model.safetensors").exists() and (tmp_path / "pickled/pytorch_model.bin").exists()
    assert not (tmp_path / "stock/tiedsave.json").exists()


def test_register_refuses_other_objects():
    with pytest.raises(dts.UsageError, match="call save_model"):
        dts.register(TiedNet())


def project(path, **options):
    return {"project_config": ProjectConfiguration(str(path), automatic_checkpoint_naming=True, **options)}


def names(path):
    return sorted(entry.name for entry in (path / "checkpoints").iterdir())


@pytest.mark.parametrize("engine", ["ddp", sweep("zero2")])
def test_the_newest_complete_checkpoint_is_taken_and_numbering_goes_on(tmp_path, engine):
    def first(rank):
        live, saved = job(engine, **project(tmp_path, total_limit=3)), []
        for step in range(11):
            live.train([step])
            live.accelerator.save_state()
            saved.append(live.weights())
        return saved

    def second(rank):
        live = job(engine, seed=1, **project(tmp_path, total_limit=3))
        live.accelerator.load_state()
        loaded = live.weights()
        assert live.accelerator.save_state().name == "checkpoint_10"
        assert live.accelerator.save_state().name == "checkpoint_11"
        return loaded, warnings

    saved = run(first)[0]
    assert names(tmp_path) == ["checkpoint_10", "checkpoint_8", "checkpoint_9"]
    damaged = max(tmp_path.glob("checkpoints/checkpoint_10/optimizer/*.safetensors"))
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\xff")
    (tmp_path / "checkpoints/checkpoint_11/.tiedsave").mkdir(parents=True)
    (tmp_path / "checkpoints/logs").mkdir()
    loaded, said = run(second)[0]
    assert_same(loaded, saved[9])
    assert "checkpoint_11" in said[0] and f"checkpoint_10/optimizer/{damaged.name} was altered" in said[1]
    assert names(tmp_path) == ["checkpoint_10", "checkpoint_11", "checkpoint_9", "logs"]


def test_a_new_run_does_not_overwrite_an_earlier_runs_checkpoint(tmp_path):
    def work(rank, seed):
        accelerator = job("ddp", seed=seed, **project(tmp_path)).accelerator
        if seed == 0:
            with pytest.raises(dts.DamagedError, match="no complete checkpoint"):
                accelerator.load_state()
        if seed == 1 and rank == 0:
            with pytest.raises(dts.UsageError, match="checkpoint_0 already exists"):
                accelerator.save_state()
        else:
            accelerator.save_state()

    run(lambda rank: work(rank, 0))
    before = digests(tmp_path, "*")
    run(lambda rank: work(rank, 1))
    assert digests(tmp_path, "*") == before


def test_main_process_alone_under_ddp_and_the_other_ranks_rng_files(tmp_path):
    def work(rank):
        live = job("ddp", register={"timeout": 20})
        for step, callers, message in ((0, [0], "is missing"), (1, [0, 1], None), (2, [0], "is missing")):
            live.train([step])
            if rank in callers:
                live.accelerator.save_state(tmp_path)
            warnings.clear()
            live.accelerator.load_state(tmp_path)
            assert [message in line for line in warnings] == ([True] if rank and message else [])
            live.accelerator.wait_for_everyone()

    run(work)


@pytest.mark.parametrize("engine", ["ddp", sweep("zero2"), "zero3", sweep("fsdp1"), "fsdp2"])
def test_save_pretrained_after_register(tmp_path, engine):
    dts.save_model(llama(), tmp_path / "unwrapped")

    def work(rank):
        live = job(engine, zero={"stage3_gather_16bit_weights_on_model_save": True})
        accelerator, model = live.accelerator, live.accelerator.unwrap_model(live.model)
        state_dict = accelerator.get_state_dict(live.model)
        model.save_pretrained(tmp_path / "all", state_dict=state_dict)
        flags = {"is_main_process": accelerator.is_main_process, "save_function": accelerator.save}
        model.save_pretrained(tmp_path / "flagged", state_dict=state_dict, **flags)
        if rank == 0:
            model.save_pretrained(tmp_path / "main", state_dict=state_dict)
            assert state_dict.keys() == weights(llama()).keys()
        if rank == 0 and engine not in ("ddp", "zero2"):
            with pytest.raises(dts.UsageError, match=r"dist_tiedsave.save_model\(model, path\) on every rank"):
                model.save_pretrained(tmp_path / "bare")
            assert not (tmp_path / "bare").exists()
        if engine == "zero3":
            with engines.deepspeed.zero.GatheredParameters(list(model.parameters())):
                model.save_pretrained(tmp_path / "bare")
        elif engine in ("ddp", "zero2"):
            model.save_pretrained(tmp_path / "bare")
        accelerator.save_model(live.model, tmp_path / "accelerator")

    run(work)
    for folder in tmp_path.iterdir():
        assert digests(folder) == digests(tmp_path / "unwrapped"), folder.name


def test_a_copy_of_a_registered_model_saves_its_own_weights(tmp_path):
    model = llama()
    model.model.layers[1].mlp = model.model.layers[0].mlp  # stock save_pretrained refuses this
    dts.register(model)
    twin = copy.deepcopy(model)
    twin.model.norm.weight.data.add_(1)
    for saved, name in ((model, "model"), (twin, "twin")):
        saved.save_pretrained(tmp_path / name)
        assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / name)), weights(saved))


def test_save_pretrained_arguments(tmp_path, monkeypatch):
    model, pushed = llama(), tmp_path / "pushed"
    dts.register(model)
    model.save_pretrained(tmp_path / "out", variant="fp32", max_shard_size="5KB")
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / "out", variant="fp32")), weights(model))
    model.save_pretrained(tmp_path / "unsafe", safe_serialization=False)
    assert (tmp_path / "unsafe/pytorch_model.bin").exists() != TRANSFORMERS_5

    def upload(api, *, repo_id, folder_path, allow_patterns, **_):
        (pushed / repo_id).mkdir(parents=True)
        for name in allow_patterns:
            shutil.copy(folder_path / name, pushed / repo_id)

    monkeypatch.setattr("huggingface_hub.HfApi.create_repo", lambda api, name, **_: type("Url", (), {"repo_id": name}))
    monkeypatch.setattr("huggingface_hub.HfApi.upload_folder", upload)
    model.save_pretrained(tmp_path / "local", push_to_hub=True, repo_id="org/name")
    assert_same(weights(stock_model(LlamaForCausalLM, pushed / "org/name")), weights(model))


def test_deepspeeds_own_arguments_keep_their_meaning(tmp_path):
    from tests.training.resume.test_resume import half_frozen

    def work(rank):
        live = job("zero2", model=half_frozen)
        live.train([0])
        live.accelerator.save_state(tmp_path, exclude_frozen_parameters=True)
        saved = live.weights()
        live.train([1, 2])
        live.accelerator.load_state(tmp_path, load_module_only=True)
        assert_same(live.weights(), saved)
        return [state["step"].item() for state in live.optimizer.state.values()], warnings

    assert run(work)[0] == ([3], [])
    assert not any("layers.0" in name for name in stock_read(tmp_path))
