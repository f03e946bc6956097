"""What we rely on in torch.distributed, on whichever torch is installed."""

import os
import threading
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

from dist_tiedsave.compat import distributed
from dist_tiedsave.compat.base import VersionError
from tests.support.ranks import run


def test_the_default_store_is_shared_and_a_prefix_keeps_keys_apart():
    def work(rank):
        dist.init_process_group("gloo")
        ours, theirs = (distributed.prefixed(prefix, distributed.default_store()) for prefix in ("ours", "theirs"))
        ours.append("ranks", str(rank))
        first = ours.compare_set("first", "", str(rank))
        dist.barrier()
        assert sorted(ours.get("ranks").decode()) == ["0", "1"]
        assert ours.check(["ranks", "first"]) and not theirs.check(["ranks"])
        assert distributed.store_server() == (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        return first

    assert len(set(run(work))) == 1


@pytest.mark.parametrize("in_file", [False, True])
def test_a_thread_that_blocks_on_another_connection_holds_up_no_other(tmp_path, in_file):
    def work(rank):
        dist.init_process_group("gloo", f"file://{tmp_path}/store" if in_file else "env://", rank=0, world_size=1)
        assert (distributed.store_server() is None) == in_file
        waiting = threading.Thread(target=distributed.another_connection().wait, args=(["key"],))
        waiting.start()
        time.sleep(0.2)
        assert distributed.default_store().add("count", 1) == 1 and waiting.is_alive()
        distributed.another_connection().set("key", "value")
        waiting.join()

    run(work, 1)


def test_the_count_of_collectives_is_the_same_on_all_ranks_and_rises_with_each():
    def work(rank):
        dist.init_process_group("gloo")
        counts = [distributed.collectives_so_far(), distributed.collectives_so_far()]
        dist.all_reduce(torch.ones(1))
        return [*counts, distributed.collectives_so_far()]

    first, second = run(work)
    assert first == second and first[0] == first[1] < first[2]


@pytest.mark.parametrize(("backend", "debug"), [("gloo", "OFF"), ("cpu:gloo", "OFF"), ("gloo", "DETAIL")])
def test_the_jobs_timeout_is_the_one_given_to_init_process_group(backend, debug):
    def work(rank):
        dist.set_debug_level(getattr(dist.DebugLevel, debug))
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timedelta(seconds=77))
        return distributed.job_timeout()

    assert run(work, 1) == [77]


def test_a_gloo_group_listens_where_it_is_told_and_a_receive_can_outlast_its_timeout():
    def work(rank):
        dist.init_process_group("gloo")
        store = distributed.prefixed("ours", distributed.another_connection())
        dist.barrier()
        group = distributed.gloo_group(store, rank, 2, timedelta(seconds=2), "127.0.0.5")
        assert "127.0.0.5" in {socket.laddr.ip for socket in psutil.Process().net_connections("tcp")}
        data = torch.tensor([rank])
        time.sleep(2.5 * rank)
        (group.send if rank else group.recv)([data], 1 - rank, 0).wait(timedelta(days=30))
        dist.barrier()
        return data.item()

    assert run(work) == [1, 1]


def test_a_name_that_torch_has_dropped_is_reported_with_the_version(monkeypatch):
    monkeypatch.delattr(dist.distributed_c10d, "_get_default_store")
    with pytest.raises(VersionError, match=r"torch \d.* has no .*_get_default_store"):
        distributed.default_store()
