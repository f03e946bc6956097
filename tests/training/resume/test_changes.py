"""What a resume may change, with `fresh=` and `strict=False`."""

import copy

import pytest
import torch
from torch.optim import lr_scheduler

import dist_tiedsave as dts
from tests.support import engines, models, trainers
from tests.support.loops import network, shuffled, with_checkpointer
from tests.support.marks import sweep
from tests.support.models import assert_same, optimizer_state
from tests.support.ranks import run, warnings
from tests.support.training import job, linear_decay

SCHEDULERS = {
    "lambda": linear_decay(10),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 10),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], total_steps=10),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.StepLR(optimizer, 2)], [2]
    ),
    "chained": lambda optimizer: lr_scheduler.ChainedScheduler(
        [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    ),
}


def build(kind="lambda", lr=0.1, optimizer=torch.optim.AdamW, **options):
    model = network()
    built = optimizer(model.parameters(), lr=lr, **options)
    return {"model": model, "opt": built, "schedule": SCHEDULERS[kind](built), "notes": {"best": 1}}


def rates(state, steps):
    found = []
    for _ in range(steps):
        found.append(state["opt"].param_groups[0]["lr"])
        state["model"](torch.ones(2, 1)).sum().backward()
        state["opt"].step()
        state["schedule"].step()
    return found


def saved(folder, kind="lambda"):
    state = build(kind)
    rates(state, 4)
    state["notes"]["best"] = 2
    dts.Checkpointer(folder, state).save(4)
    return state


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_new_rate_gives_the_curve_of_a_run_that_always_had_it_and_keeps_the_moments(tmp_path, caplog, kind):
    before, state = saved(tmp_path, kind), build(kind, lr=0.5, weight_decay=0.3)
    dts.Checkpointer(tmp_path, state, fresh=["lr"]).resume()
    torch.testing.assert_close(state["opt"].state_dict()["state"], before["opt"].state_dict()["state"], atol=0, rtol=0)
    assert state["opt"].param_groups[0]["weight_decay"] == 0.3
    assert rates(state, 4) == pytest.approx(rates(build(kind, lr=0.5), 8)[4:])
    assert len(caplog.messages) == 1 and "fresh=['lr']" in caplog.text


def test_without_fresh_the_saved_rate_is_kept_and_the_scripts_is_mentioned(tmp_path, caplog):
    before, state = saved(tmp_path), build(lr=0.5)
    dts.Checkpointer(tmp_path, state).resume()
    assert rates(state, 2) == rates(before, 2)
    assert "learning rate to 0.5, and the checkpoint has 0.1" in caplog.text


@pytest.mark.parametrize("name", ["optimizer", "opt"])
def test_a_new_optimizer_has_no_state_and_goes_on_with_the_schedule(tmp_path, name):
    before, state = saved(tmp_path), build(lr=0.5, optimizer=torch.optim.SGD, momentum=0.9)
    with pytest.raises(dts.MismatchError, match=r'fresh=\["optimizer"\]'):
        dts.Checkpointer(tmp_path, state).resume()
    assert dts.Checkpointer(tmp_path, state, fresh=[name]).resume().step == 4
    assert not state["opt"].state
    assert_same(state["model"].state_dict(), before["model"].state_dict())
    assert rates(state, 2) == pytest.approx([0.3, 0.25])


def test_a_new_scheduler_starts_from_its_beginning(tmp_path):
    saved(tmp_path)
    state = build("cosine", lr=0.5)
    dts.Checkpointer(tmp_path, state, fresh=["scheduler"]).resume()
    assert state["opt"].state and rates(state, 3) == rates(build("cosine", lr=0.5), 3)


def test_an_object_a_model_the_data_and_the_random_states_can_stay_as_built(tmp_path):
    saved(tmp_path / "a")
    state = build()
    weights, random_state = copy.deepcopy(state["model"].state_dict()), torch.get_rng_state()
    dts.Checkpointer(tmp_path / "a", state, fresh=["notes", "model", "rng"]).resume()
    assert state["notes"] == {"best": 1} and torch.equal(torch.get_rng_state(), random_state)
    assert_same(state["model"].state_dict(), weights)

    with_checkpointer(tmp_path / "b", shuffled(9, 3)).run(2, stop=4)
    loop = with_checkpointer(tmp_path / "b", shuffled(9, 3), fresh=["data"]).run(1)
    assert (loop.start.step, loop.start.epoch, sorted(loop.seen[0])) == (4, 0, list(range(9)))


@pytest.mark.parametrize("saver", ["portable", "native", "stock"])
def test_under_deepspeed_a_new_rate_holds_whoever_loads_the_optimizer(tmp_path, saver):
    def work(rank):
        register = None if saver == "stock" else {"native": saver == "native"}
        first = job("zero2", scheduler=linear_decay(20), register=register)
        first.train(range(2))
        first.accelerator.save_state(tmp_path)

        def faster(model):
            return torch.optim.AdamW(model.parameters(), lr=0.05)

        engines.forget_accelerator()
        rest = job("zero2", optimizer=faster, scheduler=linear_decay(20), register={"fresh": ["lr"]})
        assert rest.handle.resume(tmp_path).step == 2
        assert rest.rates([2, 3]) == pytest.approx([5 * rate for rate in first.rates([2, 3])])

    run(work)


def changed_llama(seed):
    """Three more tokens, one layer frozen, and the other trained for the first time."""
    model = models.llama(seed)
    model.resize_token_embeddings(models.VOCAB + 3, mean_resizing=False)
    model.model.layers[1].requires_grad_(False)
    return model


def half_frozen_llama(seed):
    model = models.llama(seed)
    model.model.layers[0].requires_grad_(False)
    return model


def of_trainable(model):
    return torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=0.01)


@pytest.mark.parametrize(
    ("engine", "precision"), [("ddp", "no"), ("zero3", "bf16"), sweep("zero2", "no"), sweep("fsdp2", "no")]
)
def test_added_tokens_and_other_frozen_layers_keep_all_that_matches(tmp_path, engine, precision):
    def work(rank):
        first = job(engine, precision, model=half_frozen_llama, optimizer=of_trainable)
        first.train(range(2))
        first.accelerator.save_state(tmp_path / "old")

        if engine in engines.ZERO:
            engines.forget_accelerator()
        rest = job(engine, precision, model=changed_llama, seed=1, optimizer=of_trainable)
        built = rest.weights()
        with pytest.raises(dts.MismatchError, match="Misshapen"):
            rest.handle.resume(tmp_path / "old")
        dts.register(rest.accelerator, strict=False).resume(tmp_path / "old")
        rest.accelerator.save_state(tmp_path / "new")
        loaded = rest.weights()
        assert all(torch.isfinite(torch.tensor(rest.train([2, 3]))))
        return first.weights(), built, loaded, warnings

    before, built, loaded, said = run(work)[0]
    for name, value in loaded.items():
        rows = len(before[name])
        assert torch.equal(value[:rows], before[name]) and torch.equal(value[rows:], built[name][rows:]), name
    old, new = (optimizer_state(tmp_path / name) for name in ("old", "new"))
    for name, value in new.items():
        kept = old.get(name, value[:0])
        assert torch.equal(value[: len(kept)], kept), name
        assert name.startswith("master/") or not value[len(kept) :].any(), name
    assert len(new["exp_avg/model.embed_tokens.weight"]) == models.VOCAB + 3
    for part in ("The saved rows are loaded", "were not trained before", "no longer trained"):
        assert any(part in message for message in said), said


def test_a_wider_layer_stays_as_built_and_a_new_group_joins_the_schedule(tmp_path, caplog):
    before = saved(tmp_path)
    model = torch.nn.Sequential(torch.nn.Linear(1, 7), torch.nn.Dropout(), torch.nn.Linear(7, 2), torch.nn.Linear(2, 1))
    groups = [{"params": model[:3].parameters()}, {"params": model[3].parameters(), "lr": 1.0}]
    optimizer, wider = torch.optim.AdamW(groups, lr=0.1), model[2].weight.clone()
    state = {"model": model, "opt": optimizer, "schedule": linear_decay(10)(optimizer)}
    dts.Checkpointer(tmp_path, state, strict=False).resume()
    assert torch.equal(model[0].weight, before["model"][0].weight) and torch.equal(model[2].weight, wider)
    assert set(optimizer.state) == set(model[0].parameters())
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.06, 0.6])
    assert "2.weight is (1, 7) there and (2, 7) here" in caplog.text


@pytest.mark.parametrize("engine", ["ddp", "zero3"])
def test_trainer_takes_a_new_rate_and_added_tokens(tmp_path, engine):
    def work(rank):
        options = {"logging_steps": 1, "max_steps": 5}
        first = trainers.make(engine, tmp_path, models.llama(), **options)
        first.train()
        register = {"fresh": ["lr"], "strict": False}
        engines.forget_accelerator()
        rest = trainers.make(engine, tmp_path, changed_llama(1), register=register, learning_rate=0.03, **options)
        rest.train(str(tmp_path / "checkpoint-3"))
        return [[row["learning_rate"] for row in t.state.log_history if "loss" in row] for t in (first, rest)]

    old, new = run(work)[0]
    assert new[3:] == pytest.approx([3 * rate for rate in old[3:]]) and len(new) == 5


def test_an_optimizers_own_option_named_max_lr_may_be_none(tmp_path):
    """As optimi's optimizers have it."""

    def started():
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD([{"params": model.parameters(), "max_lr": None}], lr=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        return dts.Checkpointer(tmp_path, state), optimizer, scheduler

    checkpointer, optimizer, scheduler = started()
    optimizer.step()
    scheduler.step()
    checkpointer.save(1)
    checkpointer, optimizer, _ = started()
    checkpointer.resume()
    assert optimizer.param_groups[0]["lr"] == 0.05
