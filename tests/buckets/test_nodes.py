"""Two nodes with their own networks and disks, and a server that both can reach."""

import os
import shutil
import socket
import tempfile
import time

import pytest
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from tests.buckets.test_training import StopAt
from tests.support import engines, trainers
from tests.support.buckets import Bucket, Server, needs_minio
from tests.support.models import assert_same, stock_model, weights
from tests.support.nodes import join, network, skip_without_namespaces
from tests.support.ranks import run
from tests.support.training import job

pytestmark = needs_minio


@pytest.fixture
def cluster(tmp_path):
    """Yields `on_nodes(work, ranks)`, which gives each call new, empty disks, and the bucket."""
    skip_without_namespaces()
    (tmp_path / "server/data/runs").mkdir(parents=True)
    with (
        network() as namespaces,
        Server(tmp_path / "server", host="10.1.0.1", prefix=["nsenter", f"--net={namespaces[0]}"]) as server,
    ):
        bucket, address = Bucket(server.endpoint, "runs"), (server.host, server.port)

        def on_nodes(work, ranks):
            def on_node(rank):
                join(namespaces, tmp_path / "disks", 2 * rank // ranks, "127.0.1.1")
                os.environ.update(MASTER_ADDR="10.1.0.1", GLOO_SOCKET_IFNAME="eth0")
                tempfile.tempdir = os.getcwd()
                while socket.socket().connect_ex(address):
                    time.sleep(0.1)
                bucket.use()
                return work()

            shutil.rmtree(tmp_path / "disks", ignore_errors=True)
            (tmp_path / "disks").mkdir()
            return run(on_node, ranks, per_node=ranks // 2, limit=240)

        yield on_nodes, bucket


def trained(engine, folder, build, *, seed=0, stop=None, resume=None):
    register = {"folder": folder, "background": True, "max_shard_size": "9KB"}
    trainer = trainers.make(engine, "out", build(seed), register=register, callbacks=[StopAt(stop)])
    trainer.train(resume_from_checkpoint=resume)
    return engines.gathered(trainer.model_wrapped)


@pytest.mark.parametrize("engine", ["zero3", "ddp"])
def test_both_nodes_lose_their_disks_and_the_run_resumes_bit_for_bit(cluster, tmp_path, engine):
    on_nodes, bucket = cluster
    unbroken = on_nodes(lambda: trained(engine, "local", trainers.noisy), 4)[0]
    on_nodes(lambda: trained(engine, bucket / "run", trainers.noisy, stop=3), 4)
    assert not list((tmp_path / "disks").rglob("*.safetensors"))
    resumed = on_nodes(lambda: trained(engine, bucket / "run", trainers.noisy, seed=1, resume=True), 4)[3]
    assert_same(resumed, unbroken)
    on_nodes(lambda: bucket.download("run/checkpoint-6", tmp_path / f"copy{os.environ['RANK']}"), 2)
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / "copy1")), unbroken)


def test_the_run_resumes_on_another_engine_and_number_of_ranks(cluster):
    on_nodes, bucket = cluster
    unbroken = on_nodes(lambda: trained("zero3", bucket / "run", trainers.llama), 4)[0]
    third = bucket / "run/checkpoint-3"
    found = on_nodes(lambda: trained("fsdp2", bucket / "other", trainers.llama, seed=1, resume=third), 2)[0]
    for name, value in unbroken.items():
        assert (found[name] - value).abs().max() < 1e-5, name


def test_each_node_uploads_the_files_that_it_owns(cluster):
    on_nodes, bucket = cluster

    def work():
        from dist_tiedsave.storage.stores.buckets.streams import Upload

        uploaded, finish = [], Upload.finish
        Upload.finish = lambda self, sync: uploaded.append(self._path.name) or finish(self, sync=sync)
        dts.save_model(job("zero3").model, bucket / "model", max_shard_size="9KB")
        return {name for name in uploaded if name.endswith(".safetensors")}, set(bucket.sizes("model/"))

    (first, stored), (second, _) = on_nodes(work, 2)
    assert first and second and not first & second
    assert first | second == {name for name in stored if name.endswith(".safetensors")}
