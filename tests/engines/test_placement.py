"""Each engine says where a tensor's values are, and what none of them knows is never called replicated."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

import dist_tiedsave as dts
from dist_tiedsave.core.placement import Replicated, Unrecognised
from dist_tiedsave.core.sharding import Cut, Grid, Striped
from dist_tiedsave.engines.model import describe
from tests.support.ranks import run
from tests.support.scripts import script


def placement_of_weight(model):
    return describe(model).tensors["weight"].placement


def test_each_engine_gives_its_placement():
    def work(rank):
        dist.init_process_group("gloo")
        mesh = init_device_mesh("cpu", (2,))
        ddp, fsdp1, fsdp2, split = (nn.Linear(4, 6, bias=False) for _ in range(4))
        assert placement_of_weight(nn.parallel.DistributedDataParallel(ddp)) == Replicated()
        fully_shard(fsdp2, mesh=mesh)
        for model, sharding in (
            (FullyShardedDataParallel(fsdp1, device_id=torch.device("cpu")), Striped(24, 2, 12)),
            (fsdp2, Striped(24, 2, 12)),
            (parallelize_module(split, mesh, RowwiseParallel()), Grid((6, 4), (Cut(1, 2),))),
        ):
            placement = placement_of_weight(model)
            assert (placement.sharding, placement.index.part) == (sharding, rank)

        megatron = nn.Linear(4, 6)
        megatron.weight.tensor_model_parallel = True
        assert placement_of_weight(megatron) == Unrecognised(
            "is under tensor parallelism with plain tensors, where ranks hold different tensors",
            "Pass a gathered state_dict=.",
        )

    run(work)


def test_a_zero3_model_whose_partitions_are_all_out_of_reach_is_still_sharded():
    def work(rank):
        engine = script("zero3").model
        for param in engine.parameters():
            param.ds_tensor.final_location = "nvme"  # real offload needs a compiled extension
        tensors = [tensor for tensor in describe(engine).tensors.values() if tensor.is_parameter]
        return {(type(tensor.placement), tensor.sharding.parts, tensor.pieces) for tensor in tensors}

    assert run(work) == [{(Unrecognised, 2, ())}] * 2


def test_all_ranks_refuse_shards_that_cannot_be_read(tmp_path):
    def work(rank):
        dist.init_process_group("gloo")
        conv = nn.Conv2d(2, 2, 3, bias=False).to(memory_format=torch.channels_last)
        model = FullyShardedDataParallel(conv, device_id=torch.device("cpu"))
        with pytest.raises(dts.UnsupportedError, match="weight is not contiguous") as raised:
            dts.save_model(model, tmp_path / "out")
        assert raised.value.cause.endswith("so FSDP1 holds it in another order")

    run(work)
    assert not (tmp_path / "out").exists()
