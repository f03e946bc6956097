"""What other people's code does around Trainer's save, as LLaMA-Factory, ms-swift and axolotl do it."""

import json
import os
import pickle
import shutil
import threading
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save, save_file
from transformers import LlamaForCausalLM, Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

import dist_tiedsave as dts
from dist_tiedsave.core import options
from dist_tiedsave.pipeline.save import phases as save_phases
from dist_tiedsave.storage.stores import file_system
from tests.support import engines, faults, models
from tests.support.cli import cli
from tests.support.histories import steps_in
from tests.support.marks import matrix
from tests.support.models import assert_same, llama, stock_model, weights
from tests.support.ranks import KILLED, run, warnings
from tests.support.trainers import make, train


def alone(work, **more):
    return run(lambda rank: work(), 1, **more)[0]


def lora(seed):
    model = llama()
    torch.manual_seed(seed)
    return get_peft_model(model, LoraConfig(r=2, init_lora_weights=False))


def weight_files(folder):
    return sorted(str(p.relative_to(folder)) for p in folder.rglob("*.safetensors") if "optimizer" not in p.parts)


class SavesItself(Trainer):
    def _save(self, output_dir=None, state_dict=None):
        if not self.args.should_save:
            return
        os.makedirs(output_dir, exist_ok=True)
        self.model.save_pretrained(output_dir, state_dict=state_dict)
        torch.save(self.args, Path(output_dir, "training_args.bin"))
        if Path(output_dir).with_name("args.json").exists():
            shutil.copy(Path(output_dir).with_name("args.json"), output_dir)
        Path(output_dir).with_name("last_saved.txt").write_text(Path(output_dir).name)


class SavesHalves(SavesItself):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, {name: value / 2 for name, value in self.model.state_dict().items()})


@pytest.mark.parametrize(
    ("engine", "build"), matrix(["single", "zero2", "zero3"], [llama, lora], quick=[("single", lora), ("zero3", llama)])
)
def test_a_subclass_that_saves_the_model_itself_stores_it_once_and_finds_its_files(tmp_path, engine, build):
    ranks, folder = 1 if engine == "single" else 2, tmp_path / "a/checkpoint-3"
    folder.parent.mkdir()
    (tmp_path / "a/args.json").write_text("{}")
    unbroken = train(engine, ranks, tmp_path / "a", build, cls=SavesItself)
    assert weight_files(folder) == ["adapter_model.safetensors" if build is lora else "model.safetensors"]
    assert {path.name for path in folder.iterdir() if path.is_dir()} == {"loaders", "optimizer"}
    assert (folder / "args.json").exists() and not (folder / "args.json").is_symlink()
    assert sorted(os.listdir(folder.parent)) == ["args.json", "checkpoint-3", "checkpoint-6", "final", "last_saved.txt"]
    assert_same(train(engine, ranks, tmp_path / "b", build, cls=SavesItself, seed=1, resume=str(folder)), unbroken)


def test_other_weights_at_the_root_get_a_copy_that_looks_like_no_adapter(tmp_path):
    unbroken, folder = train("single", 1, tmp_path / "a", lora, cls=SavesHalves), tmp_path / "a/checkpoint-3"
    assert weight_files(folder) == ["adapter_model.safetensors", "resume/weights/adapter_model.safetensors"]
    assert list(folder.rglob("adapter_config.json")) == [folder / "adapter_config.json"]
    assert_same(train("single", 1, tmp_path / "b", lora, cls=SavesHalves, seed=1, resume=str(folder)), unbroken)


class WithValueHead(torch.nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        self.pretrained_model = llama(seed, tied=False)
        self.v_head = models.randomized(torch.nn.Linear(models.VOCAB, 1), seed)

    def forward(self, input_ids, labels, attention_mask=None):
        output = self.pretrained_model(input_ids, labels=labels)
        return {"loss": output.loss + self.v_head(output.logits).square().mean()}


class SplitsOffTheHead(TrainerCallback):
    def __init__(self, how):
        self.how = how

    def on_save(self, args, state, control, model, **_):
        if not args.should_save:
            return
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        saved = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
        head = {name: saved.pop(name) for name in list(saved) if name.startswith("v_head")}
        base = {name.removeprefix("pretrained_model."): value for name, value in saved.items()}
        if self.how == "remove":
            (folder / "model.safetensors").unlink()
        if self.how == "in place":
            (folder / "model.safetensors").write_bytes(save(base))
            model.pretrained_model.config.save_pretrained(folder)
        else:
            model.pretrained_model.save_pretrained(folder, state_dict=base)
        save_file(head, folder / "value_head.safetensors")


@pytest.mark.parametrize(
    ("engine", "how"),
    matrix(
        ["single", "ddp", "zero3"],
        ["remove", "in place", "export"],
        quick=[("single", "in place"), ("single", "export"), ("ddp", "remove")],
    ),
)
def test_checkpoints_that_a_callback_rewrites_resume_exactly(tmp_path, engine, how):
    ranks, out = 1 if engine == "single" else 2, tmp_path / "b"
    given = {"callbacks": [SplitsOffTheHead(how)], "register": {"background": True}, "save_total_limit": 1}
    given["lr_scheduler_type"] = "constant"
    unbroken = train(engine, ranks, tmp_path / "a", WithValueHead, lr_scheduler_type="constant")
    at_3 = train(engine, ranks, out, WithValueHead, max_steps=3, **given)
    assert cli("verify", out)["would_resume"] == str(out / "checkpoint-3")
    base = weights(stock_model(LlamaForCausalLM, out / "checkpoint-3"))
    assert_same(
        {f"pretrained_model.{n}": v for n, v in base.items()} | load_file(out / "checkpoint-3/value_head.safetensors"),
        at_3,
    )
    assert_same(train(engine, ranks, out, WithValueHead, seed=1, resume=True, **given), unbroken)
    assert sorted(os.listdir(out)) == ["checkpoint-6", "final"]


class AdaptedWithValueHead(WithValueHead):
    """As TRL's, its state_dict() has only the head."""

    def __init__(self, seed=0):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.pretrained_model = peft.get_peft_model(llama(0, tied=False), peft.LoraConfig(init_lora_weights=False))

    def state_dict(self, *args, **kwargs):
        return self.v_head.state_dict(prefix="v_head.")


class ExportsTheAdapterInstead(TrainerCallback):
    def on_save(self, args, state, control, model, **_):
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if args.should_save:
            (folder / "model.safetensors").rename(folder / "value_head.safetensors")
            model.pretrained_model.save_pretrained(folder)


@pytest.mark.parametrize(("engine", "ranks"), [("single", 1), ("zero2", 2)])
def test_an_adapter_that_state_dict_leaves_out_resumes_beside_its_value_head(tmp_path, engine, ranks):
    def trained(seed, resume):
        model = AdaptedWithValueHead(seed)
        make(engine, tmp_path, model, callbacks=[ExportsTheAdapterInstead()]).train(resume_from_checkpoint=resume)
        return {name: param.detach().clone() for name, param in model.named_parameters()}

    unbroken = run(lambda rank: trained(0, None), ranks)[0]
    assert_same(run(lambda rank: trained(1, str(tmp_path / "checkpoint-3")), ranks)[0], unbroken)


def test_a_kill_in_a_callback_that_rewrites_the_only_checkpoint_leaves_the_one_before(tmp_path):
    class Dies(TrainerCallback):
        def on_save(self, args, state, control, **_):
            if state.global_step == 6:
                (tmp_path / "checkpoint-6/model.safetensors").unlink()
                faults.strike("kill")

    work = lambda: make("single", tmp_path, llama(), callbacks=[Dies()], save_total_limit=1).train()  # noqa: E731
    assert alone(work, may_die=True) == KILLED
    assert cli("verify", tmp_path, status=1)["would_resume"] == str(tmp_path / "checkpoint-3")


@pytest.mark.parametrize("build", [WithValueHead, llama])
def test_a_model_over_the_default_size_is_one_file_where_stock_writes_one(tmp_path, build):
    def work():
        stock = options.parse_size
        options.parse_size = save_phases.parse_size = lambda size: 9000 if size == "2GB" else stock(size)
        for name, register in (("default", {}), ("chosen", {"max_shard_size": "2GB"})):
            trainer = make("single", tmp_path / name, build(), register=register, max_steps=1)
            trainer.train()
            trainer.save_model(tmp_path / name / "final")
            if build is llama:
                trainer.model.save_pretrained(tmp_path / name / "pretrained")

    alone(work)
    for folder in (tmp_path / "default").iterdir():
        assert weight_files(folder) == ["model.safetensors"], folder
        assert len(weight_files(tmp_path / "chosen" / folder.name)) > 1


def test_an_unknown_callback_on_one_rank_finds_the_files_of_a_background_save(tmp_path):
    def work(rank):
        seen = []

        class Reads(TrainerCallback):
            def on_save(self, args, state, control, model, **_):
                assert_same(
                    weights(stock_model(LlamaForCausalLM, tmp_path / f"checkpoint-{state.global_step}")), weights(model)
                )
                seen.append(state.global_step)

        make("ddp", tmp_path, llama(), callbacks=[Reads()] * rank, register={"background": True}).train()
        return seen, list(warnings)

    (_, said), (seen, _) = run(work)
    assert seen == [3, 6]
    assert len(said) == 1 and "Reads.on_save may open its files" in said[0]


def test_an_integration_finds_its_checkpoint_and_training_does_not_wait_for_it(tmp_path):
    def work():
        has_gone_on, seen, stock = threading.Event(), [], save_phases.commit

        class Steps(TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                if state.global_step == 3:
                    has_gone_on.set()

        def held_back(written):
            assert has_gone_on.wait(30)
            return stock(written)

        # The real class, with a stand-in for the service's client.
        flyte = object.__new__(transformers.integrations.FlyteCallback)
        upload = lambda path: seen.append(json.loads(Path(path, "trainer_state.json").read_text())["global_step"])  # noqa: E731
        vars(flyte).update(sync_checkpoints=True, save_log_history=False, cp=type("Client", (), {"save": upload}))
        save_phases.commit = held_back
        given = {"callbacks": [flyte, Steps()], "register": {"background": True}, "save_total_limit": 1}
        make("single", tmp_path, llama(), **given).train()
        return seen, list(warnings)

    assert alone(work) == ([3, 6], [])


def test_after_a_kill_the_highest_name_is_the_last_commit(tmp_path):
    def killed():
        trainer = make("single", tmp_path / "b", llama())
        faults.inject(file_system.FileOutput, "write", "kill", lambda: trainer.state.global_step == 6)
        trainer.train()

    assert alone(killed, may_die=True) == KILLED
    last = get_last_checkpoint(tmp_path / "b")
    assert last == str(tmp_path / "b/checkpoint-3")
    assert_same(train("single", 1, tmp_path / "b", seed=1, resume=last), train("single", 1, tmp_path / "a"))
    assert sorted(os.listdir(tmp_path / "b")) == ["checkpoint-3", "checkpoint-6", "final"]


def test_a_diverged_trainer_keeps_and_resumes_its_last_finite_checkpoint(tmp_path):
    class Diverges(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if state.global_step == 2:
                model.model.norm.weight.data[0] = float("nan")

    alone(lambda: make("single", tmp_path, llama(), callbacks=[Diverges()], save_steps=1, save_total_limit=2).train())
    assert steps_in(tmp_path) == [1, 2, 6]
    assert all(value.isfinite().all() for value in train("single", 1, tmp_path, resume=True).values())


@pytest.mark.parametrize("cls", [Trainer, SavesItself])
def test_the_hub_gets_no_token_and_no_stale_manifest_when_a_finished_run_is_extended(tmp_path, cls):
    token, repository = "hf_dummy_token_for_this_test", tmp_path / "repository"

    class PicklesArguments(TrainerCallback):
        def on_save(self, args, state, control, **_):
            torch.save(args, tmp_path / "arguments.bin")

    def upload(api=None, *, folder_path, ignore_patterns=(), **given):
        assert given["token"] == token
        shutil.copytree(folder_path, repository, ignore=shutil.ignore_patterns(*ignore_patterns), dirs_exist_ok=True)
        dts.load_model(llama(), repository)
        return type("Done", (), {"done": lambda self: True, "result": lambda self: None})()

    def work(steps):
        huggingface_hub.HfApi.upload_folder = transformers.trainer.upload_folder = upload
        Trainer.init_hf_repo = lambda self, **_: vars(self).update(hub_model_id="org/name", push_in_progress=None)
        trainer = make("single", tmp_path / "run", llama(), cls=cls, max_steps=steps, push_to_hub=True, hub_token=token)
        trainer.add_callback(PicklesArguments())
        trainer.train(resume_from_checkpoint=steps > 3)
        assert not [path for path in tmp_path.rglob("*") if path.is_file() and token.encode() in path.read_bytes()]
        trainer.save_model()
        assert pickle.loads(pickle.dumps(trainer.args)).hub_token == token
        assert torch.load(repository / "training_args.bin", weights_only=False).max_steps == steps
        return engines.gathered(trainer.model)

    alone(lambda: work(3))
    assert_same(alone(lambda: work(6)), weights(stock_model(LlamaForCausalLM, repository)))
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and token.encode() in path.read_bytes()]


def test_a_subclass_moves_deletes_and_copies_beside_the_checkpoint_as_in_stock(tmp_path):
    class Rearranges(Trainer):
        def save_model(self, output_dir=None, _internal_call=False):
            super().save_model(output_dir, _internal_call)
            beside = Path(output_dir).parent
            shutil.move(beside / "predict.bin", output_dir)
            shutil.rmtree(beside / "serve", ignore_errors=False)
            shutil.copytree(output_dir, beside / "serve", ignore=shutil.ignore_patterns("tiedsave.json"))

        def training_step(self, *args, **kwargs):
            with open(Path(self.args.output_dir, "predict.bin"), "a") as file:
                file.write(str(self.state.global_step))
            return super().training_step(*args, **kwargs)

    for name, register in (("ours", {}), ("stock", None)):
        (tmp_path / name / "serve/old").mkdir(parents=True)
        (tmp_path / name / "serve/old/stale.txt").touch()
        alone(lambda n=name, r=register: make("single", tmp_path / n, llama(), cls=Rearranges, register=r).train())
    for folder in ("", "serve"):
        assert sorted(os.listdir(tmp_path / "ours" / folder)) == sorted(os.listdir(tmp_path / "stock" / folder))
    assert [(tmp_path / f"ours/checkpoint-{step}/predict.bin").read_text() for step in (3, 6)] == ["012", "345"]
    assert weight_files(tmp_path / "ours/checkpoint-3") == ["model.safetensors"]
    assert not [found for found in cli("verify", tmp_path / "ours")["checkpoints"] if found["findings"]]


def test_the_end_of_training_leaves_one_to_resume_from_beside_a_best_one_without_state(tmp_path):
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 3, "greater_is_better": True}
    alone(lambda: make("single", tmp_path, llama(), register={"keep_state": 1}, save_total_limit=1, **best).train())
    assert steps_in(tmp_path) == [3, 6] and cli("verify", tmp_path)["would_resume"] == str(tmp_path / "checkpoint-6")
