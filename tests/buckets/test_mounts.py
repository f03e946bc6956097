"""Real FUSE mounts of a bucket, with their default settings. Each rank has a mount of its own, as each node would."""

import contextlib
import os
import shutil
import subprocess
import threading
import time

import pytest
from accelerate.utils import ProjectConfiguration
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from tests.support.buckets import KEY, SECRET, needs_minio
from tests.support.cli import cli
from tests.support.models import assert_same, llama, stock_model, weights
from tests.support.ranks import run
from tests.support.trainers import noisy
from tests.support.training import job

pytestmark = [needs_minio, pytest.mark.parametrize("tool", ["s3fs", "rclone"])]


@contextlib.contextmanager
def mounted(tool, bucket, point):
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip("needs /dev/fuse")
    point.mkdir(exist_ok=True)
    if tool == "s3fs":
        command = ["s3fs", bucket.name, point, "-f", "-o", f"url={bucket.endpoint},use_path_request_style"]
    else:
        command = ["rclone", "mount", f":s3:{bucket.name}", point, "--config", os.devnull, "--s3-provider", "Minio"]
        command += ["--s3-endpoint", bucket.endpoint, "--s3-access-key-id", KEY, "--s3-secret-access-key", SECRET]
        command += ["--cache-dir", point.with_suffix(".cache")]
    with open(point.with_suffix(".log"), "w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        # Only the end of its server frees a process that waits on a mount.
        limit = threading.Timer(150, process.kill)
        limit.start()
        try:
            deadline = time.monotonic() + 30
            while not os.path.ismount(point):
                assert process.poll() is None and time.monotonic() < deadline, point.with_suffix(".log").read_text()
                time.sleep(0.05)
            yield point
        finally:
            limit.cancel()
            subprocess.run(["fusermount3", "-u", "-z", point], check=False)
            process.kill()


def test_an_export_is_saved_and_overwritten(bucket, tmp_path, tool):
    with mounted(tool, bucket, tmp_path / "mount") as point:
        for seed, size in enumerate(["9KB", "9KB", "1GB"]):
            report = dts.save_model(llama(seed), point / "model", max_shard_size=size)
            model = llama(9)
            dts.load_model(model, point / "model")
            assert_same(weights(model), weights(llama(seed)))
    assert sorted(name for name, size in bucket.sizes("model/").items() if size) == sorted(report.files)
    assert cli("verify", bucket / "model")["checksums"]
    with mounted(tool, bucket, tmp_path / "again") as point:
        # s3fs 1.97 can deadlock while the stock loader has a file mapped.
        shutil.copytree(point / "model", tmp_path / "copy")
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path / "copy")), weights(llama(2)))


@pytest.mark.parametrize("engine", ["zero3", "ddp"])
@pytest.mark.parametrize("mounts", [1, 2])
def test_a_run_rotates_and_resumes_through_new_mounts(bucket, tmp_path, tool, engine, mounts):
    def work(rank, seed):
        register = {"folder": points[rank % mounts] / "run", "max_shard_size": "9KB", "timeout": 30}
        live = job(
            engine, model=noisy, seed=seed, register=register, project_config=ProjectConfiguration(total_limit=1)
        )
        start = live.handle.resume()
        for step in range(start.step, 2):
            live.train([step])
            live.accelerator.save_state()
        return start.step, live.train([2, 3])

    results = []
    for seed in range(2):
        with contextlib.ExitStack() as stack:
            points = [stack.enter_context(mounted(tool, bucket, tmp_path / f"mount{n}")) for n in range(mounts)]
            results.append(run(lambda rank, seed=seed: work(rank, seed))[0])
    assert results[1] == (2, results[0][1])
    assert {key.split("/")[0] for key, size in bucket.sizes("run/").items() if size} == {"checkpoint_1"}
