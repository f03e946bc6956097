"""Two nodes of two ranks, each node with its own network interfaces, host name and disk."""

import os

import psutil
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard

import dist_tiedsave as dts
from tests.support.nodes import join, network, skip_without_namespaces
from tests.support.ranks import run

LOOPBACK, WRONG_NETWORK = "127.0.1.1", "10.9.{node}.1"
WIDTH = 512


def linear(seed):
    torch.manual_seed(seed)
    return torch.nn.Linear(WIDTH, WIDTH)


@pytest.mark.parametrize(
    ("own_name", "variables", "wire"),
    [
        (LOOPBACK, {}, "eth0"),
        (WRONG_NETWORK, {}, "eth0"),
        (LOOPBACK, {"MASTER_ADDR": "10.2.0.1"}, "ib0"),
        (LOOPBACK, {"NCCL_SOCKET_IFNAME": "ib"}, "ib0"),
        (LOOPBACK, {"NCCL_SOCKET_IFNAME": "=bond0,eth,ib0"}, "ib0"),
        (LOOPBACK, {"NCCL_SOCKET_IFNAME": "^docker,eth"}, "ib0"),
        (WRONG_NETWORK, {"NCCL_SOCKET_IFNAME": "^=lo,eth"}, "eth0"),
        (LOOPBACK, {"NCCL_SOCKET_IFNAME": "absent"}, "eth0"),
        (LOOPBACK, {"NCCL_SOCKET_IFNAME": "eth", "GLOO_SOCKET_IFNAME": "ib0"}, "ib0"),
    ],
    ids=str,
)
def test_the_ranks_connect_whatever_their_host_names_resolve_to(tmp_path, own_name, variables, wire):
    skip_without_namespaces()

    def work(rank):
        join(namespaces, tmp_path, rank // 2, own_name.format(node=rank // 2))
        # The job's own group stands in for NCCL, which finds its way by itself.
        os.environ.update(MASTER_ADDR=variables.get("MASTER_ADDR", "node0"), GLOO_SOCKET_IFNAME="eth0")
        dist.init_process_group("gloo")
        saved, loaded = fully_shard(linear(0)), fully_shard(linear(1))
        del os.environ["GLOO_SOCKET_IFNAME"]
        os.environ.update(variables)
        dts.save_model(saved, "model")
        dts.load_model(loaded, "model")
        assert torch.equal(loaded.weight.to_local(), linear(0).weight.chunk(4)[rank])
        return {name: counts.bytes_recv for name, counts in psutil.net_io_counters(pernic=True).items()}

    with network() as namespaces:
        received = run(work, 4, per_node=2)[0]
    assert torch.equal(load_file(tmp_path / "node0/model/model.safetensors")["weight"], linear(0).weight)
    half_of_the_weights = WIDTH * WIDTH * 2
    assert [name for name in ("eth0", "ib0") if received[name] > half_of_the_weights] == [wire]
