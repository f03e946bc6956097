"""Tensors on the meta device that only load code could set. The oracle is stock's load of a model with values."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dist_tiedsave as dts
from tests.support import engines
from tests.support.models import assert_same, weights
from tests.support.ranks import run
from tests.support.warm_starts import Resettable, Scaled, assert_same_buffers, said

KINDS = ["pre-hook", "post-hook", "override"]


def with_code(kind, code, cls=Scaled):
    class Overriding(cls):
        def load_state_dict(self, state_dict, strict=True):
            code(self)
            return super().load_state_dict(state_dict, strict)

    model = Overriding() if kind == "override" else cls()
    if cls is Scaled:
        model.register_buffer("positions", torch.arange(9), persistent=False)
        model.register_buffer("mask", torch.arange(4) > 1, persistent=False)
    if kind == "pre-hook":
        model.register_load_state_dict_pre_hook(lambda module, *_: code(module))
    if kind == "post-hook":
        model.register_load_state_dict_post_hook(lambda module, _: code(module))
    return model


def set_all(module):
    module.scale.data.fill_(3)
    module.positions = torch.arange(9)
    module.mask.copy_(torch.arange(4) > 1)


def double(module):
    module.scale.mul_(2)


@pytest.mark.parametrize(("code", "cls"), [(set_all, Scaled), (double, Resettable)])
@pytest.mark.parametrize("kind", KINDS)
def test_what_load_code_makes_of_a_buffer_is_kept(tmp_path, caplog, kind, code, cls):
    saved, stock = Scaled(), with_code(kind, code, cls)
    dts.save_model(saved, tmp_path)
    stock.load_state_dict(saved.state_dict())
    with torch.device("meta"):
        model = with_code(kind, code, cls)

    dts.load_model(model, tmp_path)

    assert_same_buffers(model, stock)
    assert_same(weights(model), weights(stock))
    assert not caplog.messages


@pytest.mark.parametrize("kind", KINDS)
def test_a_buffer_that_load_code_leaves_unset_is_refused_and_nothing_changes(tmp_path, caplog, kind):
    dts.save_model(Scaled(), tmp_path)
    with torch.device("meta"):
        model = with_code(kind, double)
    model.second = nn.Linear(64, 64)
    before = weights(model.second)

    with pytest.raises(dts.MismatchError, match=r"values for scale, positions, mask.*Nothing was loaded.*strict=False"):
        dts.load_model(model, tmp_path)

    assert all(tensor.is_meta for tensor in (*model.first.parameters(), *model.buffers()))
    assert_same(weights(model.second), before)
    dts.load_model(model, tmp_path, strict=False)
    assert model.scale.isnan().all() and not model.positions.any() and not model.mask.any()
    assert said("values for scale, positions, mask. They are now NaN", caplog.messages)


def test_the_refusal_leaves_shards_on_the_meta_device(tmp_path):
    saved = Scaled()
    dts.save_model(saved, tmp_path)

    def work(rank):
        engines.start_process_group("fsdp2")
        with torch.device("meta"):
            model = with_code("post-hook", lambda module: None)
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        with pytest.raises(dts.MismatchError, match=r"values for scale.*Nothing was loaded"):
            dts.load_model(model, tmp_path)
        assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
        model.register_load_state_dict_post_hook(lambda module, _: set_all(module))
        dts.load_model(model, tmp_path)
        assert torch.equal(model.first.weight.full_tensor(), saved.first.weight) and model.scale.eq(3).all()

    run(work)


def test_a_persistent_buffer_that_load_code_does_without_is_initialized_or_refused(tmp_path):
    def keep_own(module, state_dict, prefix, *_):
        state_dict.setdefault(prefix + "count", module.count)

    class Counting(nn.Linear):
        def reset_parameters(self):
            if hasattr(self, "count"):
                self.count.fill_(7)

    def build(cls):
        with torch.device("meta"):
            model = cls(2, 2)
            model.register_buffer("count", torch.tensor(7))
        model.register_load_state_dict_pre_hook(keep_own)
        return model

    save_file(weights(nn.Linear(2, 2)), tmp_path / "model.safetensors")
    model = build(Counting)
    dts.load_model(model, tmp_path)
    assert model.count == 7
    with pytest.raises(dts.MismatchError, match=r"values for count.*Nothing was loaded"):
        dts.load_model(build(nn.Linear), tmp_path)
