"""Tensor subclasses that only wrap a plain tensor."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._pytree import tree_map_only

import dist_tiedsave as dts
from tests.support.models import assert_same, randomized, stock_read, weights
from tests.support.ranks import run


def test_float8_training_under_fsdp2_is_exact(tmp_path):
    float8 = pytest.importorskip("torchao.float8")

    def plain(seed):
        return randomized(nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 16)), seed)

    def build(seed):
        config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        model = float8.convert_to_float8_training(plain(seed), config=config)
        return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))

    other = plain(1)
    other[0].weight.data.mul_(8)  # the scale that was computed for the old weights would clip these
    dts.save_model(other, tmp_path / "other")

    def work(rank):
        dist.init_process_group("gloo")
        model, oracle, inputs = build(0), build(1), torch.ones(16, 16)
        assert "Float8" in type(model[0].weight.to_local()).__name__
        model(inputs).sum().backward()
        float8.precompute_float8_dynamic_scale_for_fsdp(model)
        dts.save_model(model, tmp_path / "out")
        dts.load_model(model, tmp_path / "other")
        dts.save_model(model, tmp_path / "again")
        oracle[0].weight.data.mul_(8)
        assert torch.equal(model(inputs), oracle(inputs))

    run(work)
    assert_same(stock_read(tmp_path / "out"), weights(plain(0)))
    assert_same(stock_read(tmp_path / "again"), weights(other))


class Scaled(torch.Tensor):
    """Its values are those of `held`, times `factor`."""

    def __new__(cls, held, factor):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, held.shape, dtype=held.dtype)
        wrapper.held, wrapper.factor = held, factor
        return wrapper

    def __tensor_flatten__(self):
        return ["held"], self.factor

    @staticmethod
    def __tensor_unflatten__(tensors, factor, size, stride):
        return Scaled(tensors["held"], factor)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        return func(*tree_map_only(cls, lambda wrapper: wrapper.held * wrapper.factor, args), **kwargs or {})


def test_a_wrapper_is_saved_only_if_it_changes_no_value(tmp_path):
    held = torch.randn(2, 5)
    dts.save_file({"same": Scaled(held, 1)}, tmp_path / "x.safetensors")
    assert_same(stock_read(tmp_path), {"same": held})
    with pytest.raises(dts.UnsupportedError, match="doubled is a Scaled, whose values are not plain memory"):
        dts.save_file({"doubled": Scaled(held, 2)}, tmp_path / "x.safetensors")
