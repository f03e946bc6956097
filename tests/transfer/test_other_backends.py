"""Backends that do not count their collectives, such as hccl, cncl, smddp and MPI.

The stand-in is gloo, registered under another name in the way that those from outside torch are.
"""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from dist_tiedsave.transfer.arrival import replicated
from tests.support.models import assert_same, llama, stock_model, weights
from tests.support.ranks import run
from tests.support.training import job


def start_backend():
    dist.Backend.register_backend("vendor", dist.ProcessGroupGloo, devices=["cpu"])
    dist.init_process_group("vendor")
    with pytest.raises(RuntimeError, match="sequence numbers"):
        dist.group.WORLD._get_sequence_number_for_group()


@pytest.mark.parametrize("before", ["rank 0 saves alone", "the weights drift apart"])
def test_each_rank_of_ddp_gets_its_random_state_back(tmp_path, before):
    def work(rank):
        start_backend()
        live = job("ddp")
        if before == "rank 0 saves alone" and rank == 0:
            with mock.patch.object(replicated, "_WAIT_SECONDS", 0.05):  # for rank 1, which does not come
                live.accelerator.save_state(tmp_path)
        live.train([0])
        if before == "the weights drift apart":
            for param in live.model.parameters():
                param.data += rank
        live.accelerator.save_state(tmp_path)
        dist.barrier()
        expected = torch.rand(3)
        live.accelerator.load_state(tmp_path)
        assert torch.equal(torch.rand(3), expected)

    run(work)


def test_a_sharded_model_is_exported_by_all_ranks_and_by_rank_0_alone(tmp_path):
    def work(rank):
        start_backend()
        model = llama(1)
        fully_shard(model, mesh=DeviceMesh.from_group(dist.group.WORLD, "cpu"))
        dts.save_model(model, tmp_path / "alone", state_dict=None if rank else llama(2).state_dict())
        dts.save_model(model, tmp_path / "together")

    run(work)
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / "alone")), weights(llama(2)))
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / "together")), weights(llama(1)))
