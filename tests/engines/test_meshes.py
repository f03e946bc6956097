"""HSDP, tensor parallelism and other placements, on plain torch."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import dist_tiedsave as dts
from dist_tiedsave.compat.base import at_least
from tests.support.engines import gathered
from tests.support.models import assert_same, digests, llama, stock_read, weights
from tests.support.ranks import run
from tests.support.scripts import give_cpu_streams_events
from tests.support.training import batch


def test_same_bytes_from_a_mesh(tmp_path):
    kinds = ["hsdp", "tp", "fsdp+tp", "fsdp1-hybrid"]

    def build(seed):
        # 22 leaves 11 rows for two FSDP ranks, and stock torch 2.6 refuses uneven shards under tensor parallelism.
        return llama(seed, intermediate_size=22 if at_least("torch", "2.8") else 24)

    for seed in (0, 1):
        dts.save_model(build(seed), tmp_path / f"unwrapped{seed}")

    def export_and_fill(mesh, kind):
        model = build(0)
        if "tp" in kind:
            for layer in model.model.layers:
                plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
                parallelize_module(layer.mlp, mesh["inner"], plan)
        if kind == "fsdp1-hybrid":
            hybrid = {"device_mesh": mesh, "sharding_strategy": ShardingStrategy.HYBRID_SHARD}
            model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), **hybrid)
        if kind in ("hsdp", "fsdp+tp"):
            for module in (*model.model.layers, model):
                fully_shard(module, mesh=mesh if kind == "hsdp" else mesh["outer"])
        model(**batch(0))
        dts.save_model(model, tmp_path / kind / "auto")
        dts.save_model(model, tmp_path / kind / "one", writers=1)
        dts.load_model(model, tmp_path / "unwrapped1")
        return model(**batch(1)).loss.item()

    def work(rank):
        dist.init_process_group("gloo")
        give_cpu_streams_events()
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
        return {kind: export_and_fill(mesh, kind) for kind in kinds}

    expected = dict.fromkeys(kinds, build(1)(**batch(1)).loss.item())
    assert run(work, 4) == [pytest.approx(expected, abs=1e-5)] * 4
    for kind in kinds:
        assert digests(tmp_path / kind / "auto") == digests(tmp_path / "unwrapped0"), kind
        assert digests(tmp_path / kind / "one") == digests(tmp_path / "unwrapped0"), kind


def test_any_placement_matches_a_distributed_arange(tmp_path):
    placements = {
        "rows_columns": [Shard(0), Shard(1)],
        "rows_twice": [Shard(0), Shard(0)],
        "inner_two": [Shard(2), Shard(1)],
        "last": [Replicate(), Shard(2)],
        "nowhere": [Replicate(), Replicate()],
        "packed": [Replicate(), _StridedShard(1, split_factor=2)],
    }
    shapes = {"odd": (5, 8, 3), "thin": (1, 4, 1)}
    full = {
        f"{p}_{s}": torch.arange(float(torch.Size(shape).numel())).view(shape)
        for p in placements
        for s, shape in shapes.items()
    }

    def work(rank):
        dist.init_process_group("gloo")
        mesh = init_device_mesh("cpu", (2, 2))

        def build(scale):
            values = {n: distribute_tensor(v * scale, mesh, placements[n.rpartition("_")[0]]) for n, v in full.items()}
            return nn.ParameterDict(values)

        dts.save_model(build(1), tmp_path / "out")
        target = build(0)
        dts.load_model(target, tmp_path / "out")
        for name, expected in build(1).items():
            assert torch.equal(target[name].to_local(), expected.to_local()), name
        pending = nn.ParameterDict({"sum": DTensor.from_local(torch.ones(2), mesh, [Partial(), Replicate()])})
        if rank == 0:
            with pytest.raises(dts.UnsupportedError, match="sum is a DTensor that waits for a reduction"):
                dts.save_model(pending, tmp_path / "refused")

    run(work, 4)
    assert_same(stock_read(tmp_path / "out"), full)


def test_fsdp1_buffers_keep_their_dtype_and_channels_last_is_refused(tmp_path):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 5, 2), nn.BatchNorm2d(5)).eval()

    def work(rank):
        dist.init_process_group("gloo")
        precision = MixedPrecision(param_dtype=torch.bfloat16, buffer_dtype=torch.bfloat16)
        model = FullyShardedDataParallel(build(), device_id=torch.device("cpu"), mixed_precision=precision)
        model(torch.ones(1, 3, 4, 4))
        dts.save_model(model, tmp_path)
        dts.load_model(model, tmp_path)
        permuted = FullyShardedDataParallel(
            build().to(memory_format=torch.channels_last), device_id=torch.device("cpu")
        )
        with pytest.raises(dts.UnsupportedError, match=r"0.weight is not contiguous"):
            dts.save_model(permuted, tmp_path)
        return gathered(model)

    assert_same(run(work)[0], weights(build()))
    assert_same(stock_read(tmp_path), weights(build()))
