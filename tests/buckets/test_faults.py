"""Whatever happens to a rank, the server or the network, a prefix has the old checkpoint or the new one, whole."""

import collections
import itertools
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from accelerate.utils import ProjectConfiguration
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from dist_tiedsave.storage.commit import claim
from tests.buckets.test_calls import large, loaded
from tests.support import faults
from tests.support.buckets import Bucket, Server, needs_minio
from tests.support.cli import cli
from tests.support.models import assert_same, digest, llama, stock_model, weights
from tests.support.proxy import RESETS, SLOW_DOWN, Proxy, Refusal
from tests.support.ranks import KILLED, run
from tests.support.training import job

COMMITTED = ("move", "prune")
ENTRIES = ("model.safetensors", "model.safetensors.index.json")


def arm(bucket, phase, rank, kind):
    """As on a disk, but the phases that touch files are struck in the bucket's store."""
    from dist_tiedsave.storage.stores.buckets.bucket_store import BUCKETS
    from dist_tiedsave.storage.stores.buckets.streams import Upload

    targets = faults.PHASES | {
        "write": [(Upload, "finish")] * 2,
        "commit": [(BUCKETS, "write_marker"), faults.PHASES["commit"][1]],
        "move": [(BUCKETS, "move"), faults.PHASES["move"][1]],
    }

    def is_due():
        keys = bucket.sizes(f"{phase}/checkpoint_1/") if phase in COMMITTED else ["tiedsave.json"]
        return any(key.endswith("tiedsave.json") for key in keys)

    return faults.inject(*targets[phase][rank], kind, is_due)


def start(bucket, phase, options, seed=0):
    bucket.use()
    register = {"folder": bucket / phase, "max_shard_size": "9KB", "timeout": 20, **options}
    return job("zero3", "bf16", seed=seed, register=register, project_config=ProjectConfiguration(total_limit=1))


def save(live):
    live.accelerator.save_state()
    live.handle.wait()


def assert_no_mixture(folder, versions):
    """Wherever the stock loader would find weights in a download, they are all of one version."""
    for checkpoint in {path.parent for name in ENTRIES for path in folder.glob(f"*/{name}")}:
        assert digest(weights(stock_model(LlamaForCausalLM, checkpoint))) in map(digest, versions)


def assert_tidy(bucket):
    assert not [key for key in bucket.sizes() if ".tiedsave" in key] and not bucket.open_uploads()


@needs_minio
@pytest.mark.parametrize("culprit", [0, 1])
def test_an_error_in_any_phase_is_raised_on_all_and_training_goes_on(bucket, culprit):
    def work(rank):
        live = start(bucket, "first", {})
        for step, phase in enumerate(faults.PHASES):
            live.handle = dts.register(live.accelerator, folder=bucket / phase, max_shard_size="9KB", timeout=20)
            live.accelerator.project_configuration.iteration = 0
            save(live)
            old = live.weights()
            live.train([step])
            new = live.weights()
            struck = arm(bucket, phase, rank, "exception") if rank == culprit else [True]
            dist.barrier()
            with pytest.raises(dts.TiedSaveError, match="RuntimeError: injected"):
                save(live)
            assert struck
            live.train([step])
            live.accelerator.load_state()
            assert_same(live.weights(), new if phase in COMMITTED else old)
            save(live)
            assert len({key.split("/")[0] for key in bucket.sizes(f"{phase}/")}) == 1

    run(work, limit=240)
    assert_tidy(bucket)


@needs_minio
@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("options", [{}, {"background": True}, {"native": True}], ids=str)
def test_a_kill_in_any_phase_leaves_a_whole_checkpoint(bucket, tmp_path, options, culprit):
    versions = faults.kill_in_each_phase(
        culprit, lambda phase: start(bucket, phase, options), save, lambda phase, rank: arm(bucket, phase, rank, "kill")
    )
    for phase in faults.PHASES:
        assert_no_mixture(bucket.download(phase, tmp_path / phase), versions[phase])

    def restarted(rank):
        live = start(bucket, "first", options, seed=1)
        for phase, (old, new) in versions.items():
            live.handle = dts.register(live.accelerator, folder=bucket / phase, **options)
            live.accelerator.load_state()
            assert_same(live.weights(), new if phase in COMMITTED else old)
            save(live)
            assert len({key.split("/")[0] for key in bucket.sizes(f"{phase}/")}) == 1

    run(restarted)
    assert_tidy(bucket)


@needs_minio
@pytest.mark.parametrize(("old_size", "new_size"), [(None, "1GB"), (None, "30KB"), ("30KB", "30KB"), ("30KB", "1GB")])
def test_a_save_that_is_killed_before_each_request_that_changes_something(bucket, tmp_path, old_size, new_size):
    old, new = llama(1, rms_norm_eps=0.1), llama(2, rms_norm_eps=0.2)
    dts.save_model(old, tmp_path / "old", max_shard_size=old_size or "1GB")

    def killed(rank, step):
        changes = itertools.count()

        def kill(request):
            if request.method not in ("GET", "HEAD") and next(changes) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        with Proxy(bucket.endpoint, kill) as proxy:
            Bucket(proxy.endpoint, bucket.name).use()
            dts.save_model(llama(2, rms_norm_eps=0.2), bucket / str(step), max_shard_size=new_size)

    outcomes = []
    for step in itertools.count():
        if old_size:
            bucket.upload(tmp_path / "old", str(step))
        finished = run(lambda rank, step=step: killed(rank, step), 1, may_die=True) != [KILLED]
        try:
            found = digest(loaded(bucket / str(step)))
        except dts.DamagedError:
            found = None
        outcomes.append(found == digest(weights(new)))
        assert outcomes[-1] or found == (old_size and digest(weights(old)))
        copy = bucket.download(str(step), tmp_path / str(step))
        if any((copy / name).exists() for name in ENTRIES) and (copy / "config.json").exists():
            stock = stock_model(LlamaForCausalLM, copy)
            assert_same(weights(stock), weights(new if stock.config.rms_norm_eps == 0.2 else old))
        report = dts.save_model(llama(3), bucket / str(step))
        assert sorted(bucket.sizes(f"{step}/")) == sorted(report.files)
        if finished:
            break
    assert outcomes == sorted(outcomes) and outcomes.count(False) > 3 and outcomes.count(True) > 3


def test_throttling_and_dropped_connections_are_ridden_out(bucket):
    chance, struck = random.Random(0), collections.Counter()

    def flaky(request):
        struck[request] += 1
        if struck[request] % 3 and chance.random() < 0.2:
            return chance.choice([SLOW_DOWN, Refusal(500, "InternalError"), *RESETS])
        return None

    def work(rank):
        through.use()
        live = job("zero3", model=large, register={"timeout": 60})
        for _ in range(2):
            live.accelerator.save_state(bucket / "state")
        dts.load_model(live.model, bucket / "other")
        live.accelerator.load_state(bucket / "state")
        assert_same(live.weights(), weights(large(0)))

    dts.save_model(large(1), bucket / "other")
    with Proxy(bucket.endpoint, flaky) as proxy:
        through = Bucket(proxy.endpoint, bucket.name)
        run(work)
    assert len(set(proxy.faults)) >= 4
    assert cli("verify", bucket / "state")["checksums"]
    assert not [key for key in bucket.sizes() if ".tiedsave" in key]


@pytest.mark.parametrize("fault", [SLOW_DOWN, *RESETS], ids=str)
@needs_minio
def test_each_request_of_an_overwrite_may_fail_once(bucket, monkeypatch, fault):
    dts.save_model(large(1), bucket / "model")
    failed = set()

    def first_try(request):
        if request in failed:
            return failed.remove(request)
        failed.add(request)
        return fault

    with Proxy(bucket.endpoint, first_try) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        dts.save_model(large(2), bucket / "model")
        model = large(3)
        dts.load_model(model, bucket / "model")
    assert_same(weights(model), weights(large(2)))


def test_a_request_that_is_never_answered_is_sent_again(bucket, monkeypatch):
    dts.save_model(llama(1), bucket / "model")
    has_stalled, ended = threading.Event(), threading.Event()

    def stall_the_copy_once(request):
        is_copy = (request.method, request.path) == ("PUT", f"/{bucket.name}/model/model.safetensors")
        if not is_copy or has_stalled.is_set():
            return None
        has_stalled.set()
        ended.wait()
        return "reset before"

    with Proxy(bucket.endpoint, stall_the_copy_once) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        try:
            dts.save_model(llama(2), bucket / "model", timeout=9)
        finally:
            ended.set()
        model = llama(3)
        dts.load_model(model, bucket / "model")
    assert has_stalled.is_set()
    assert_same(weights(model), weights(llama(2)))


def test_a_part_that_never_gets_through_fails_all_ranks_and_aborts_the_uploads(bucket):
    def work(rank):
        through.use()
        live = job("zero3", model=large, seed=1)
        with pytest.raises(dts.TiedSaveError, match=r"503 SlowDown.*raise timeout="):
            dts.save_model(live.model, bucket / "model", timeout=6, max_shard_size="25MB")

    dts.save_model(large(0), bucket / "model")
    before = bucket.sizes()
    with Proxy(bucket.endpoint, lambda request: SLOW_DOWN if "partNumber=3" in request.path else None) as proxy:
        through = Bucket(proxy.endpoint, bucket.name)
        run(work)
    assert bucket.sizes() == before and not bucket.open_uploads()


@needs_minio
@pytest.mark.parametrize("outage", ["short", "killed", "frozen"])
def test_a_server_that_stops_in_mid_upload(tmp_path, outage):
    def work(rank):
        from dist_tiedsave.storage.stores.buckets.streams import Upload

        bucket.use()
        live = job("zero3", model=large, seed=1)
        write = Upload.write

        def then_wait_for_the_outage(upload, buffers, offset):
            write(upload, buffers, offset)
            if offset > 16 << 20:
                (tmp_path / "uploading").touch()
                while not (tmp_path / "stopped").exists():
                    time.sleep(0.01)

        Upload.write = then_wait_for_the_outage
        try:
            dts.save_model(live.model, bucket / "model", timeout=60 if outage == "short" else 6)
        except dts.TiedSaveError as error:
            return str(error)

    with Server(tmp_path / "server") as server, ThreadPoolExecutor() as pool:
        bucket = Bucket.new(server.endpoint)
        dts.save_model(large(0), tmp_path / "old")
        bucket.upload(tmp_path / "old", "model")
        saving = pool.submit(run, work)
        while not (tmp_path / "uploading").exists() and not saving.done():
            time.sleep(0.01)
        server.process.send_signal(signal.SIGSTOP if outage == "frozen" else signal.SIGKILL)
        (tmp_path / "stopped").touch()
        errors = None if outage == "short" else saving.result()
        server.stop()
        server.start()
        if outage == "short":
            assert saving.result() == [None, None]
        else:
            assert all("The server did not answer" in error for error in errors), errors

        def check(rank):
            bucket.use()
            model = large(5)
            dts.load_model(model, bucket / "model")
            assert_same(weights(model), weights(large(1 if outage == "short" else 0)))
            return dts.save_model(model, bucket / "model").files

        assert sorted(run(check, 1)[0]) == sorted(bucket.sizes("model/"))


@needs_minio
def test_listings_of_over_a_thousand_keys(bucket):
    def many(seed, count):
        return torch.nn.ParameterList(torch.full((4,), float(seed + number)) for number in range(count))

    client = bucket.client()
    with ThreadPoolExecutor(8) as pool:  # these sort before the checkpoints
        list(pool.map(lambda n: client.put_object(Bucket=bucket.name, Key=f"run/a{n}/log", Body=b""), range(1050)))
    checkpointer = dts.Checkpointer(bucket / "run", {"model": many(0, 1050)}, keep=1, max_shard_size=16)
    checkpointer.save(1)
    assert len(bucket.sizes("run/checkpoint-1/")) > 1050
    model = many(7, 1050)
    assert dts.Checkpointer(bucket / "run", {"model": model}).resume().step == 1
    assert_same(weights(model), weights(many(0, 1050)))
    dts.Checkpointer(bucket / "run", {"model": model}, keep=1).save(2)
    assert not bucket.sizes("run/checkpoint-1/") and len(bucket.sizes("run/a")) == 1050


@pytest.mark.parametrize("is_new", [True, pytest.param(False, marks=needs_minio)])
def test_two_jobs_on_one_prefix_take_turns(bucket, tmp_path, is_new):
    def work(rank):
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        bucket.use()
        model = llama(rank)
        (tmp_path / f"ready{rank}").touch()
        while not (tmp_path / f"ready{1 - rank}").exists():
            time.sleep(0.001)
        return dts.save_model(model, bucket / "model", max_shard_size=("9KB", "20KB")[rank]).files

    if not is_new:
        dts.save_model(llama(5), bucket / "model")
    files = run(work)
    winner = [digest(weights(llama(seed))) for seed in range(2)].index(digest(loaded(bucket / "model")))
    assert sorted(bucket.sizes("model/")) == sorted(files[winner])
    assert cli("verify", bucket / "model")["checksums"]


@pytest.mark.parametrize("stalls_at", ["finish", "commit"])
def test_a_job_that_stalls_past_its_lease_is_told_and_spoils_nothing(bucket, tmp_path, stalls_at):
    def work(rank):
        from dist_tiedsave.storage.stores.buckets.bucket_store import BUCKETS
        from dist_tiedsave.storage.stores.buckets.streams import Upload

        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        bucket.use()
        claim.LEASE_SECONDS = 1.0
        model = llama(rank)
        if rank == 1:
            while not (tmp_path / "stalled").exists():
                time.sleep(0.01)
            files = dts.save_model(model, bucket / "model").files
            (tmp_path / "overtaken").touch()
            return files

        def stall(kind):
            (tmp_path / "stalled").touch()
            while not (tmp_path / "overtaken").exists():
                time.sleep(0.01)

        claim.Claim._renew = lambda self: None
        faults.strike = stall
        faults.inject(*{"finish": (Upload, "write"), "commit": (BUCKETS, "write_marker")}[stalls_at], "stall")
        with pytest.raises(dts.UsageError, match="Another job has saved"):
            dts.save_model(model, bucket / "model")
        return None

    files = run(work)[1]
    assert_same(loaded(bucket / "model"), weights(llama(1)))
    assert sorted(bucket.sizes("model/")) == sorted(files)
