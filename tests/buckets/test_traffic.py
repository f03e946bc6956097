"""What a checkpoint in a bucket costs in bytes between the ranks, and in requests."""

from urllib.parse import urlsplit

import pytest
import torch

import dist_tiedsave as dts
from tests.support.buckets import Bucket
from tests.support.marks import sweep
from tests.support.models import llama
from tests.support.proxy import Proxy
from tests.support.ranks import run
from tests.support.traffic import bytes_sent
from tests.support.training import job


@pytest.mark.parametrize("engine", ["zero3", sweep("fsdp2")])
def test_on_the_same_sharding_each_rank_downloads_what_it_loads(bucket, engine):
    def work(rank):
        bucket.use()
        live = job(engine, model=lambda seed: llama(seed, vocab_size=100_003))
        live.train([0])
        live.accelerator.save_state(bucket / "run")
        unbroken, port = live.train([1]), urlsplit(bucket.endpoint).port
        sent = bytes_sent(lambda: live.accelerator.load_state(bucket / "run"), except_to_port=port)
        assert live.train([1]) == unbroken
        return sent

    assert 0 < sum(run(work)) < 0.1 * sum(bucket.sizes().values())


def test_with_keep_state_a_save_does_not_read_the_old_manifests_again(bucket):
    def work(rank):
        through.use()
        model = torch.nn.Linear(2, 2)
        state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
        checkpointer = dts.Checkpointer(bucket / "run", state, keep_state=1)
        for step in range(1, 8):
            checkpointer.save(step)

    with Proxy(bucket.endpoint) as proxy:
        through = Bucket(proxy.endpoint, bucket.name)
        run(work, 1)
    paths = [request.path for request in proxy.requests]
    last_save = paths[next(at for at, path in enumerate(paths) if "checkpoint-7" in path) :]
    assert any("checkpoint-6/tiedsave.json" in path for path in last_save)
    assert not [path for path in last_save if "checkpoint-1/" in path or "checkpoint-3/" in path]
