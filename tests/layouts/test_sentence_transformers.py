"""sentence-transformers models. The oracles are their own save, and SentenceTransformer(path)."""

import copy
import json
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from torch import nn

import dist_tiedsave as dts
from tests.support import engines, models, wrapped
from tests.support.cli import cli
from tests.support.marks import sweep
from tests.support.models import assert_same, weights
from tests.support.ranks import run
from tests.support.wrapped import SentenceTransformer, Trained, modules, open_sentence_model, sentence_model


class Scale(nn.Module):
    """A user's module, with a format of its own."""

    def __init__(self):
        super().__init__()
        self.factors = nn.Parameter(torch.ones(7, 7))

    def forward(self, features):
        return {**features, "sentence_embedding": features["sentence_embedding"] @ self.factors}

    def save(self, path):
        Path(path, "factors.json").write_text(json.dumps(self.factors.tolist()))

    @classmethod
    def load(cls, path):
        module = cls()
        module.factors.data = torch.tensor(json.loads(Path(path, "factors.json").read_text()))
        return module


def files_in(folder):
    return {str(p.relative_to(folder)): p for p in folder.rglob("*") if p.is_file() and p.name != "tiedsave.json"}


@pytest.mark.sweep
def test_it_saves_whole_and_resumes_on_every_engine(tmp_path):
    def work(rank):
        engines.start_process_group("zero3")
        found = {}
        for engine in wrapped.ENGINES:
            job, out = Trained(engine, sentence_model(extra=[Scale()])).step(), tmp_path / engine
            found[engine] = saved = job.weights()
            dts.save_model(job.model, out / "export")
            with dts.register(job.bare):
                job.bare.save_pretrained(str(out / "own"))
            assert job.bare.training
            checkpointer = dts.Checkpointer(out, job.state)
            checkpointer.save(1)
            expected = job.step().weights()
            checkpointer.resume()
            assert_same(job.step().weights(), expected)
            dts.load_model(job.model, out / "own")
            assert_same(job.weights(), saved)
        return found

    for engine, expected in run(work)[0].items():
        assert (tmp_path / engine / "own/README.md").exists()
        for name in ("export", "own", "checkpoint-1"):
            assert_same(weights(open_sentence_model(tmp_path / engine / name, trust_remote_code=True)), expected)


def with_router(seed):
    shared = wrapped.backbone(seed)
    routes = [[shared, modules.Pooling(20), models.randomized(modules.Dense(20, 7), seed + n)] for n in (0, 10)]
    return SentenceTransformer(modules=[modules.Router.for_query_document(*routes)], local_files_only=True)


def static(seed):
    embedding = modules.StaticEmbedding(models.tokenizer(), embedding_dim=6)
    return models.randomized(SentenceTransformer(modules=[embedding, modules.Dense(6, 3)], local_files_only=True), seed)


def with_lstm(seed):
    parts = [wrapped.backbone(seed), models.randomized(modules.LSTM(20, 3), seed), modules.Pooling(6)]
    return SentenceTransformer(modules=parts, local_files_only=True)


def with_lora(seed):
    model = sentence_model()
    model.add_adapter(LoraConfig(r=2, task_type="FEATURE_EXTRACTION"))
    models.randomized(nn.ParameterList(p for p in model.parameters() if p.requires_grad), seed)
    return model


def cross_encoder(seed):
    from sentence_transformers import CrossEncoder

    return models.randomized(CrossEncoder(wrapped.backbone().config.name_or_path, local_files_only=True), seed)


@pytest.mark.parametrize("build", [sentence_model, with_router, static, with_lstm, with_lora, cross_encoder])
def test_the_files_are_those_of_its_own_save(tmp_path, build):
    model = build(0)
    model.save(str(tmp_path / "first"))  # its card runs the model, after which the tokenizer records its padding
    model.save(str(tmp_path / "stock"))
    with dts.register(model):
        copy.deepcopy(model).save(str(tmp_path / "ours"))
    assert "save" not in vars(model) and (tmp_path / "ours/tiedsave.json").exists()

    ours, stock = files_in(tmp_path / "ours"), files_in(tmp_path / "stock")
    assert ours.keys() == stock.keys()
    for name, path in stock.items():
        if name.endswith(".safetensors"):
            assert_same(dts.load_file(ours[name]), dts.load_file(path))
        elif name.endswith(".json") and name != "adapter_config.json":
            assert json.loads(ours[name].read_text()) == json.loads(path.read_text()), name
    for folder in ("ours", "stock"):
        other = build(1)
        dts.load_model(other, tmp_path / folder)
        assert_same(weights(other), weights(model))


def test_what_the_released_layout_stored_still_loads_and_resumes(tmp_path, monkeypatch):
    job = Trained("plain", sentence_model()).step()
    with monkeypatch.context() as patch:
        patch.setattr("dist_tiedsave.layouts.is_sentence_model", lambda _: False)
        dts.Checkpointer(tmp_path, job.state).save(1)
    assert not (tmp_path / "checkpoint-1/modules.json").exists()
    model, resumed = sentence_model(1), Trained("plain", sentence_model(1))
    dts.load_model(model, tmp_path / "checkpoint-1")
    assert_same(weights(model), job.weights())
    dts.Checkpointer(tmp_path, resumed.state).resume()
    assert_same(resumed.step().weights(), job.step().weights())


def test_a_folder_without_one_module_is_refused_by_name(tmp_path):
    sentence_model().save(str(tmp_path), create_model_card=False)
    (tmp_path / "2_Dense/model.safetensors").unlink()
    model = sentence_model(1)
    with pytest.raises(dts.MismatchError, match=r"Missing.*2\.linear\.weight"):
        dts.load_model(model, tmp_path)
    assert_same(weights(model), weights(sentence_model(1)))


def test_a_module_that_cannot_save_leaves_a_plain_export(tmp_path, caplog):
    model, other = (sentence_model(seed, [nn.Linear(7, 7)]) for seed in (0, 1))
    dts.save_model(model, tmp_path)
    assert "saved as a plain module" in caplog.text
    dts.load_model(other, tmp_path)
    assert_same(weights(other), weights(model))


def test_a_subclasses_own_save_runs_once(tmp_path):
    class Mine(SentenceTransformer):
        def save(self, path, **kwargs):
            super().save(path, **kwargs)
            with Path(path, "calls.txt").open("a") as file:
                file.write("once")

    model = Mine(modules=list(sentence_model()), local_files_only=True)
    with dts.register(model):
        model.save_pretrained(str(tmp_path), create_model_card=False)
    assert (tmp_path / "calls.txt").read_text() == "once" and (tmp_path / "tiedsave.json").exists()
    assert_same(weights(open_sentence_model(tmp_path)), weights(model))


@pytest.mark.sweep
def test_stock_load_state_reads_what_the_bare_hook_wrote(tmp_path):
    def work(rank):
        accelerator = engines.start("single")
        model = accelerator.prepare(sentence_model())
        accelerator.register_save_state_pre_hook(dts.save_hook(accelerator))
        accelerator.save_state(tmp_path)
        models.randomized(model, 5)
        accelerator.load_state(tmp_path)
        return weights(model)

    assert_same(run(work, 1)[0], weights(sentence_model()))


def train(engine, out, seed, *, resume=None, register=(), **options):
    from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model = sentence_model(seed)
    if engine == "fsdp2":
        # Accelerate shards a child with "Norm" in its name by itself, which fully_shard cannot do to these modules.
        model = SentenceTransformer(modules=list(model)[:3], device="cpu", local_files_only=True)
    texts = {column: [f"w{3 + row} w{start + row}" for row in range(8)] for column, start in (("a", 12), ("b", 22))}
    rows, arguments = Dataset.from_dict(texts), engines.trainer_arguments(engine)
    if engine in engines.ZERO:
        arguments["deepspeed"]["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = False
    arguments |= {"max_steps": 2, "save_steps": 1, "learning_rate": 0.01, "per_device_train_batch_size": 2}
    args = SentenceTransformerTrainingArguments(str(out), ddp_find_unused_parameters=True, **arguments | options)
    loss = MultipleNegativesRankingLoss(model)
    trainer = SentenceTransformerTrainer(model, args, train_dataset=rows, eval_dataset=rows, loss=loss)
    evaluate = trainer.evaluate
    trainer.evaluate = lambda *a, **k: evaluate(*a, **k) | {"eval_step": trainer.state.global_step}
    if register is not None:
        dts.register(trainer, **dict(register))
    trainer.train(resume_from_checkpoint=resume)
    if register is not None:
        trainer.save_model(str(out / "final"))
    return engines.gathered(trainer.model_wrapped)


def on_two_ranks(engine, *args, **kwargs):
    def work(rank):
        engines.start_process_group(engine)
        return train(engine, *args, **kwargs)

    return run(work)[0]


OTHERS = [("ddp", {}), ("ddp", {"native": True}), ("zero2", {"background": True}), ("zero3", {"native": True})]
OTHERS += [("fsdp1", {}), ("fsdp2", {}), ("fsdp2", {"native": True})]


@pytest.mark.parametrize(("engine", "register"), [("zero3", {}), *(sweep(*case) for case in OTHERS)])
def test_its_trainer_saves_resumes_and_loads_the_best_model(tmp_path, engine, register):
    unbroken = on_two_ranks(engine, tmp_path / "a", 0, register=register)
    for name in ("checkpoint-2", "final"):
        assert_same(weights(open_sentence_model(tmp_path / "a" / name)), unbroken)
        assert (tmp_path / "a" / name / "README.md").exists()
    assert register.get("native") or not (tmp_path / "a/checkpoint-2/model_0").exists()

    resumed = on_two_ranks(engine, tmp_path / "b", 1, resume=str(tmp_path / "a/checkpoint-1"), register=register)
    assert_same(resumed, unbroken)

    best = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    best |= {"metric_for_best_model": "step", "greater_is_better": False}
    first = on_two_ranks(engine, tmp_path / "c", 0, register=register, **best)
    assert_same(first, weights(open_sentence_model(tmp_path / "c/checkpoint-1")))
    assert not torch.equal(first["2.linear.weight"], unbroken["2.linear.weight"])


@pytest.mark.sweep
def test_a_stock_checkpoint_of_its_trainer_resumes_on_another_engine(tmp_path):
    unbroken = on_two_ranks("ddp", tmp_path / "a", 0, register=None)
    cli("consolidate", tmp_path / "a/checkpoint-1", tmp_path / "portable", "--with-optimizer")
    assert_same(*(weights(open_sentence_model(tmp_path / name)) for name in ("portable", "a/checkpoint-1")))
    for source in ("a/checkpoint-1", "portable"):
        resumed = on_two_ranks("zero2", tmp_path / "b", 1, resume=str(tmp_path / source))
        torch.testing.assert_close(resumed, unbroken, atol=1e-5, rtol=0)


def test_a_stock_zero3_checkpoint_is_seen_to_be_empty_and_is_rebuilt(tmp_path):
    def work(rank):
        engines.start_process_group("zero3")
        job = Trained("zero3", sentence_model()).step()
        job.model.save_checkpoint(tmp_path / "in")
        if rank == 0:
            job.bare.save(str(tmp_path / "in"), create_model_card=False, safe_serialization=False)
        return job.weights()

    expected = run(work)[0]
    empty = [f for f in cli("verify", tmp_path / "in", status=1)["findings"] if f["kind"] == "placeholder"]
    assert "2_Dense/linear.weight" in [name for finding in empty for name in finding["subjects"]]
    cli("consolidate", tmp_path / "in", tmp_path / "out")
    assert_same(weights(open_sentence_model(tmp_path / "out")), expected)
    assert list(cli("verify", tmp_path / "out")["also_checked"]) == ["2_Dense/model", "3_LayerNorm/model"]


def test_the_command_line_takes_every_module(tmp_path):
    model = sentence_model()
    dts.save_model(model, tmp_path / "a")
    cli("consolidate", tmp_path / "a", tmp_path / "copy", "--max-shard-size", "100")
    assert_same(weights(open_sentence_model(tmp_path / "copy")), weights(model))
    model[2].linear.bias.data += 1
    dts.save_model(model, tmp_path / "b")
    (difference,) = cli("diff", tmp_path / "a", tmp_path / "b", status=1)["differences"]
    assert difference["name"] == "2_Dense/linear.bias"

    dense = tmp_path / "b/2_Dense/model.safetensors"
    dense.write_bytes(dense.read_bytes()[:-1] + b"\x01")
    assert "checksum" in cli("consolidate", tmp_path / "b", tmp_path / "bad", status=2)["error"]
    assert [finding["kind"] for finding in cli("verify", tmp_path / "b", status=1)["findings"]] == ["checksum"]

    routed = with_router(0)
    routed.save(str(tmp_path / "routed"), create_model_card=False)
    torch.save(routed.state_dict(), tmp_path / "whole.pt")
    cli("consolidate", tmp_path / "whole.pt", tmp_path / "rebuilt", "--config", tmp_path / "routed")
    assert_same(weights(open_sentence_model(tmp_path / "rebuilt")), weights(routed))
    assert "query_0_Transformer/model" in cli("verify", tmp_path / "rebuilt")["also_checked"]


def test_a_module_in_a_format_of_its_own_is_copied_and_is_never_left_stale(tmp_path):
    model = sentence_model(extra=[Scale()])
    dts.save_model(model, tmp_path / "a")
    (tmp_path / "a/4_Scale/more.npy").write_bytes(b"mine")
    cli("consolidate", tmp_path / "a", tmp_path / "copy")
    assert (tmp_path / "copy/4_Scale/more.npy").read_bytes() == b"mine"
    assert_same(weights(open_sentence_model(tmp_path / "copy", trust_remote_code=True)), weights(model))

    torch.save(sentence_model(1, [Scale()]).state_dict(), tmp_path / "later.pt")
    refusal = cli("consolidate", tmp_path / "later.pt", tmp_path / "no", "--config", tmp_path / "a", status=2)["error"]
    assert "4_Scale has no weights in a format" in refusal and not (tmp_path / "no").exists()
