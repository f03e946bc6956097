"""A module's load hooks and `_load_from_state_dict` have the effect that they have under `load_state_dict`."""

import resource
import signal
import tempfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from accelerate import cpu_offload
from torch import nn

import dist_tiedsave as dts
from dist_tiedsave.pipeline.load import own_code
from dist_tiedsave.storage.stores.mounts import is_in_memory
from tests.support.engines import ENGINES
from tests.support.models import TiedNet, assert_same, randomized, weights
from tests.support.ranks import run, warnings
from tests.support.training import job


def write(folder, state):
    folder.mkdir(exist_ok=True)
    safetensors.torch.save_file({name: value.clone() for name, value in state.items()}, folder / "model.safetensors")
    return folder


def as_stock(build, state, folder, *, strict=True):
    """Loads `state` into two models, by us and by stock, and checks that they end alike."""
    ours, stock = randomized(build(), 5), randomized(build(), 5)
    result = dts.load_model(ours, write(folder, state), strict=strict)
    assert tuple(result) == tuple(stock.load_state_dict(state, strict=strict))
    assert_same(weights(ours), weights(stock))
    return ours, stock


class WithTarget(TiedNet):
    """Its files leave out the target network, which a load copies from the trained one."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self.target = [randomized(nn.Linear(7, 7), seed + 50)]

    def load_state_dict(self, state_dict, strict=True):
        nn.init.zeros_(self.mix.weight)
        result = super().load_state_dict(state_dict, strict)
        self.target[0].load_state_dict(self.mix.state_dict())
        return result


def test_a_models_own_load_state_dict_runs(tmp_path):
    ours, stock = as_stock(WithTarget, weights(WithTarget(1)), tmp_path)
    assert_same(weights(ours.target[0]), weights(stock.target[0]))


@pytest.mark.parametrize(
    ("engine", "is_too_large_for_memory"),
    [*((e, False) for e in ("ddp", "zero2", "zero3", "fsdp1", "fsdp1-flat")), ("fsdp1", True), ("fsdp1-flat", True)],
)
def test_a_resume_runs_a_models_own_load_state_dict(tmp_path, engine, is_too_large_for_memory):
    def work(rank):
        if is_too_large_for_memory:
            own_code._MOST_BYTES_IN_MEMORY = 0
        live = job(engine, model=WithTarget)
        live.train([0])
        live.accelerator.save_state(tmp_path)
        saved, unbroken = live.weights()["mix.weight"], live.train([1, 2])
        live.accelerator.load_state(tmp_path)
        assert torch.equal(live.model.module.target[0].weight, saved)
        assert live.train([1, 2]) == unbroken and not warnings

    run(work)


def test_a_zero3_model_that_is_too_large_to_gather_gets_its_load_state_dict_called_as_in_stock(tmp_path):
    class Counting(TiedNet):
        loads = 0

        def load_state_dict(self, state_dict, strict=True):
            self.loads += 1
            return super().load_state_dict(state_dict, strict)

    def work(rank):
        own_code._MOST_BYTES_IN_MEMORY = 0
        live = job("zero3", model=Counting)
        live.accelerator.save_state(tmp_path)
        unbroken = live.train([0, 1])
        live.accelerator.load_state(tmp_path)
        assert live.model.module.loads == 1 and live.train([0, 1]) == unbroken

    run(work)


def test_a_large_offloaded_model_gets_its_load_state_dict_called_or_is_refused(tmp_path):
    class Large(nn.Sequential):
        def __init__(self, seed):
            super().__init__(randomized(nn.Linear(64, 64), seed))
            self.totals = []

        def load_state_dict(self, state_dict, strict=True):
            result = super().load_state_dict(state_dict, strict)
            self.totals.append(self[0].weight.sum().item())
            return result

    stock, inputs = Large(0), torch.ones(64)
    stock.load_state_dict(weights(Large(1)))
    dts.save_model(Large(1), tmp_path)

    def work(rank):
        own_code._MOST_BYTES_IN_MEMORY = 0
        model = cpu_offload(Large(0), torch.device("cpu"))
        dts.load_model(model, tmp_path)
        assert model.totals == stock.totals and torch.equal(model(inputs), stock(inputs)) and not warnings

        if is_in_memory(Path(tempfile.gettempdir())):
            return
        model = cpu_offload(Large(0), torch.device("cpu"))
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        try:
            with pytest.raises(dts.UnsupportedError, match=r"\(Large\).*Nothing was loaded.*TMPDIR.*strict=False"):
                dts.load_model(model, tmp_path)
            assert torch.equal(model(inputs), Large(0)(inputs))
            dts.load_model(model, tmp_path, strict=False)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert not model.totals and torch.equal(model(inputs), stock(inputs)) and "It is not called" in warnings[0]

    run(work, 1)


def test_a_models_own_load_state_dict_runs_beside_hooks_which_run_once(tmp_path):
    def double(module, state_dict, prefix, *_):
        state_dict[prefix + "weight"] = state_dict[prefix + "weight"] * 2

    def shift(module, keys):
        module.bias.data += 1

    def build():
        model = WithTarget()
        model.mix.register_load_state_dict_pre_hook(double)
        model.mix.register_load_state_dict_post_hook(shift)
        return model

    ours, stock = as_stock(build, weights(WithTarget(1)), tmp_path)
    assert_same(weights(ours.target[0]), weights(stock.target[0]))


class Growing(nn.Linear):
    """Keeps a history, whose length only the checkpoint knows."""

    def __init__(self, length=0):
        super().__init__(7, 7)
        self.register_buffer("history", torch.arange(float(length)))
        self.loads = 0

    def _load_from_state_dict(self, state_dict, prefix, *args):
        self.history.resize_(state_dict[prefix + "history"].shape)
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.loads += 1
        self.seen = self.weight.sum().item()


def take_old_names(module, state_dict, prefix, *_):
    if prefix + "halved" in state_dict:
        state_dict[prefix + "weight"] = state_dict.pop(prefix + "halved") * 2


def renew(module, keys):
    total = module.weight.detach().float().sum()
    module.totals.append(getattr(total, "full_tensor", total.clone)().item())


class Hooked(TiedNet):
    def __init__(self, seed=0, length=0):
        super().__init__(seed)
        self.mix = randomized(Growing(length), seed)
        self.mix.register_load_state_dict_pre_hook(take_old_names)
        self.embed.totals = []
        self.embed.register_load_state_dict_post_hook(renew)


def old_checkpoint():
    state = weights(Hooked(1, length=3))
    state["mix.halved"] = state.pop("mix.weight") / 2
    return state


def test_hooks_and_overrides_run_once_and_as_in_stock(tmp_path):
    ours, stock = as_stock(Hooked, old_checkpoint(), tmp_path)
    assert (ours.mix.loads, ours.mix.seen, ours.embed.totals) == (1, stock.mix.seen, stock.embed.totals)
    assert ours.decoder.weight is ours.embed.weight and ours.mix.history.tolist() == [0, 1, 2]
    state = old_checkpoint() | {"mix.spare": torch.ones(1)}
    del state["mix.bias"]
    as_stock(Hooked, state, tmp_path, strict=False)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_module_has_its_say_on_every_engine(tmp_path, engine):
    write(tmp_path / "old", old_checkpoint())
    write(tmp_path / "misfit", old_checkpoint() | {"spare": torch.ones(1)})
    stock = Hooked()
    stock.load_state_dict(old_checkpoint())

    def work(rank):
        def still(model):
            return torch.optim.AdamW(model.parameters(), lr=0.0)

        live = job(engine, model=Hooked, optimizer=still, fsdp={"auto_wrap_policy": "no_wrap"})
        model = live.accelerator.unwrap_model(live.model)
        live.train([0])
        with pytest.raises(dts.MismatchError, match=r"Unexpected: spare\. Nothing was loaded"):
            dts.load_model(live.model, tmp_path / "misfit")
        assert_same(live.weights(), weights(Hooked()))
        assert model.mix.loads == 0

        dts.load_model(live.model, tmp_path / "old")
        live.train([1])  # stale master weights would show here
        assert_same(live.weights(), weights(stock))
        live.accelerator.save_state(tmp_path / "state")
        live.accelerator.load_state(tmp_path / "state")
        live.train([2])
        assert_same(live.weights(), weights(stock))
        assert (model.mix.loads, model.mix.seen) == (2, stock.mix.seen)
        assert model.embed.totals == stock.embed.totals * 2

    run(work)


def test_a_post_hook_may_change_weights_that_have_masters(tmp_path):
    dts.save_model(TiedNet(1), tmp_path)

    def build(seed):
        def clear_bias(module, keys):
            module.mix.bias.data.zero_()

        model = TiedNet(seed)
        model.register_load_state_dict_post_hook(clear_bias)
        return model

    def work(rank):
        live = job("zero3", "bf16", model=build, optimizer=lambda m: torch.optim.AdamW(m.parameters(), lr=0.0))
        dts.load_model(live.model, tmp_path)
        live.train([0])
        return live.weights()

    assert_same(run(work)[0], weights(TiedNet(1)) | {"mix.bias": torch.zeros(7)}, torch.bfloat16)


def test_hooks_that_only_one_rank_has(tmp_path):
    dts.save_model(TiedNet(1), tmp_path / "other")

    def work(rank):
        live, calls = job("zero3", model=TiedNet, register=None), []
        mix = live.model.module.mix
        failing = mix.register_load_state_dict_pre_hook(lambda *_: 1 / 0) if rank else None
        with pytest.raises(dts.TiedSaveError, match=r"mix .*ZeroDivisionError.*Nothing was loaded"):
            dts.load_model(live.model, tmp_path / "other", timeout=20)
        assert_same(live.weights(), weights(TiedNet()))
        if rank:
            failing.remove()
            mix.register_load_state_dict_post_hook(lambda module, keys: calls.append(keys))
        dts.load_model(live.model, tmp_path / "other", timeout=20)
        assert_same(live.weights(), weights(TiedNet(1)))
        live.train([0])
        return len(calls)

    assert run(work) == [0, 1]


def test_a_post_hook_may_forgive_a_missing_name(tmp_path):
    def build():
        model = nn.Linear(2, 2)
        model.register_load_state_dict_post_hook(lambda module, keys: keys.missing_keys.remove("bias"))
        return model

    as_stock(build, {"weight": torch.ones(2, 2)}, tmp_path)
    with pytest.raises(dts.MismatchError, match=r"Missing: weight\. Nothing was loaded"):
        dts.load_model(build(), write(tmp_path, {}))


def test_torchs_own_modules_take_what_they_take_in_stock(tmp_path):
    state = weights(nn.Sequential(randomized(nn.Linear(3, 2), 1), nn.BatchNorm1d(2)))
    del state["1.num_batches_tracked"]
    as_stock(lambda: nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)), state, tmp_path)
    lazy = nn.Sequential(nn.LazyLinear(2), nn.BatchNorm1d(2))
    with pytest.raises(dts.MismatchError, match="Unexpected: spare"):
        dts.load_model(lazy, write(tmp_path, state | {"spare": torch.ones(1)}))
    assert lazy[0].has_uninitialized_params()
    dts.load_model(lazy, write(tmp_path, state))
    assert torch.equal(lazy[0].weight, state["0.weight"])


def test_a_module_that_refuses_or_raises_leaves_the_model_as_it_was(tmp_path):
    write(tmp_path, old_checkpoint())

    def object_to_it(module, state_dict, prefix, metadata, strict, missing, unexpected, errors):
        errors.append("too old")

    for hook, message in (
        (object_to_it, "Refused by its module: too old"),
        (lambda *_: 1 / 0, r"load code of mix \(Growing\) raised ZeroDivisionError"),
    ):
        model = Hooked()
        model.mix.register_load_state_dict_pre_hook(hook)
        with pytest.raises(dts.TiedSaveError, match=f"{message}.* Nothing was loaded"):
            dts.load_model(model, tmp_path)
        assert_same(weights(model), weights(Hooked()))


def test_a_post_hook_that_raises_says_what_was_loaded(tmp_path):
    model = Hooked()
    model.register_load_state_dict_post_hook(lambda *_: 1 / 0)
    with pytest.raises(dts.TiedSaveError, match=r"the model \(Hooked\) raised ZeroDivisionError.*already loaded"):
        dts.load_model(model, write(tmp_path, old_checkpoint()))
    assert_same(weights(model), weights(Hooked(1, length=3)))
