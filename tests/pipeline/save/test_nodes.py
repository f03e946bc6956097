"""Two nodes of two ranks. Each node has its own host name, and its own disk at one and the same path."""

import os
import shutil

import pytest
from accelerate.utils import ProjectConfiguration
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from tests.support import models
from tests.support.marks import sweep
from tests.support.models import assert_same, digests, weights
from tests.support.nodes import on_node, skip_without_namespaces
from tests.support.ranks import run, warnings
from tests.support.training import job


@pytest.fixture(autouse=True)
def namespaces():
    skip_without_namespaces()


def noisy(seed):
    return models.llama(seed, attention_dropout=0.3)


def nodes(tmp_path, engine, resume, *, shared=False, register=(), each_node=False):
    def work(rank):
        on_node(rank, tmp_path, shared=shared)
        project = ProjectConfiguration(
            ".", automatic_checkpoint_naming=True, total_limit=1, save_on_each_node=each_node
        )
        live = job(
            engine,
            model=noisy,
            seed=resume,
            register={"max_shard_size": "9KB", **dict(register)},
            project_config=project,
        )
        if resume:
            live.accelerator.load_state()
        for step in () if resume else range(2):
            live.train([step])
            live.accelerator.save_state()
        return live.train([2, 3]), warnings

    results = run(work, 4, per_node=2)
    return results[0][0], [line for _, said in results for line in said]


def test_a_shared_folder(tmp_path):
    assert nodes(tmp_path, "fsdp2", 0, shared=True) == nodes(tmp_path, "fsdp2", 1, shared=True)


@pytest.mark.parametrize("shared", [True, False])
def test_every_node_that_sees_the_folder_writes_and_no_file_is_written_from_two(tmp_path, shared):
    """On NFS, two nodes that write to one file corrupt it."""

    def work(rank):
        on_node(rank, tmp_path, shared=shared)
        written, pwritev = set(), os.pwritev
        os.pwritev = lambda fd, *args: written.add(os.readlink(f"/proc/self/fd/{fd}")) or pwritev(fd, *args)
        dts.save_model(job("zero3").model, "model", max_shard_size="5KB")
        return written

    written = run(work, 4, per_node=2)
    first, second = written[0] | written[1], written[2] | written[3]
    assert first and bool(second) == shared and not first & second
    assert_same(weights(models.stock_model(LlamaForCausalLM, tmp_path / "node0/model")), weights(models.llama()))


@pytest.mark.parametrize(
    ("engine", "register"), [("zero3", {}), sweep("fsdp1", {"writers": 1}), ("zero2", {"native": True})]
)
def test_node_local_disks(tmp_path, engine, register):
    unbroken = nodes(tmp_path, engine, 0, register=register)
    assert not list((tmp_path / "node1").iterdir())
    assert nodes(tmp_path, engine, 1, register=register) == unbroken


def test_ddp_on_node_local_disks_resumes_exactly_without_the_second_nodes_disk(tmp_path):
    unbroken = nodes(tmp_path, "ddp", 0)
    shutil.rmtree(tmp_path / "node1")
    assert nodes(tmp_path, "ddp", 1) == (unbroken[0], [])


@pytest.mark.parametrize("engine", [sweep("ddp"), "zero3"])
def test_save_on_each_node_and_a_copy_that_is_damaged_or_stale(tmp_path, engine):
    unbroken, _ = nodes(tmp_path, engine, 0, each_node=True)
    first, second = (tmp_path / f"node{node}/checkpoints" for node in range(2))
    assert [path.name for path in second.iterdir()] == ["checkpoint_1"]
    assert digests(first) == digests(second)
    assert nodes(tmp_path, engine, 1, each_node=True) == (unbroken, [])

    victim = next(second.rglob("model-00001*"))
    victim.write_bytes(victim.read_bytes()[:-4] + b"\x7f" * 4)
    losses, said = nodes(tmp_path, engine, 1, each_node=True)
    assert losses == unbroken and len(said) == 1 and "This node's copy" in said[0]

    dts.save_model(models.llama(5), second / "checkpoint_1")
    assert nodes(tmp_path, engine, 1, each_node=True) == (unbroken, [])


def test_a_stock_folder_that_differs_between_nodes_is_read_from_rank_0(tmp_path):
    for node in range(2):
        models.mixtral(node + 1).save_pretrained(tmp_path / f"node{node}/model")

    def work(rank):
        on_node(rank, tmp_path)
        live = job("fsdp2", model=models.mixtral)
        dts.load_model(live.model, "model")
        return live.weights()

    assert_same(run(work, 4, per_node=2)[3], weights(models.mixtral(1)))


def test_an_overwrite_leaves_no_file_of_the_earlier_checkpoint_on_any_node(tmp_path):
    def work(rank):
        on_node(rank, tmp_path, shared=False)
        for native in (True, False):
            project = ProjectConfiguration(save_on_each_node=True)
            live = job("ddp", register={"native": native}, project_config=project)
            live.train([0])
            live.accelerator.save_state("ckpt")
            live.accelerator.wait_for_everyone()
            assert os.path.exists("ckpt/optimizer.bin") == native
            live.accelerator.wait_for_everyone()

    run(work, 4, per_node=2)
