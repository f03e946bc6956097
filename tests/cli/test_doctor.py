"""`dist-tiedsave doctor`, alone and on several ranks and nodes."""

import errno
import fcntl
import importlib.metadata
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from accelerate import Accelerator
from torch.optim.optimizer import register_optimizer_step_post_hook

from dist_tiedsave.cli.doctor import steps, versions
from tests.support import nodes
from tests.support.cli import cli, text
from tests.support.launchers import ROOT, launch
from tests.support.ranks import KILLED, run

SMALL = ["--size", "1MB"]
SAVES = ["foreground save", "foreground resume", "background save", "background resume"]


def without_a_launcher():
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]


def tree(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


def json_in(output):
    return json.JSONDecoder().raw_decode(output[output.index('{\n  "folder"') :])[0]


def test_alone_it_reports_and_leaves_the_folder_as_it_was(tmp_path):
    for name in ("model.safetensors", "foreground/notes.txt", ".tiedsave/probe"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    before = tree(tmp_path)

    def work(rank):
        without_a_launcher()
        os.chdir(tmp_path)
        return cli("doctor", *SMALL), text("doctor", "not/there/yet", *SMALL)

    found, printed = run(work, 1)[0]
    assert tree(tmp_path) == before
    assert found["failure"] is None and set(SAVES) < set(found["passed"])
    assert found["folder"] == str(tmp_path) and found["write_speed"]["bytes"] == 1_000_000
    assert [(rank["host"], rank["device"]) for rank in found["ranks"]] == [(socket.gethostname(), "cpu")]
    kinds = subprocess.run(["df", "--output=fstype", tmp_path], capture_output=True, text=True, check=True).stdout
    assert found["file_system"]["kind"] == kinds.split()[-1]
    assert found["file_system"]["rename"] and found["file_system"]["locks"]
    assert f"torch {importlib.metadata.version('torch')}" in printed and printed.endswith("Healthy.\n")


@pytest.mark.launch
def test_under_torchrun_rank_0_reports_for_both(tmp_path):
    torchrun = ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    output = launch(*torchrun, "-m", "dist_tiedsave", "doctor", tmp_path, "--json", *SMALL)
    found = json_in(output)
    assert output.count('"passed"') == 1 and found["failure"] is None and set(SAVES) < set(found["passed"])
    assert (found["backend"], found["ranks_that_see_folder"]) == ("gloo", [0, 1])
    assert not tree(tmp_path)


def test_two_nodes_with_their_own_folders_under_a_deepspeed_config(tmp_path):
    nodes.skip_without_namespaces()

    def work(rank):
        os.environ.update(ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_MIXED_PRECISION="fp16")
        return text("doctor", nodes.enter(tmp_path, rank) / "runs/first", *SMALL)

    first, second = run(work, 2, per_node=1)
    assert "node0 (1 rank)" in first and "node1 (1 rank)" in first and "only rank 0" in first
    assert first.endswith("Healthy.\n") and "Healthy" not in second
    assert not tree(tmp_path / "node0") and not tree(tmp_path / "node1")


@pytest.mark.parametrize(
    ("options", "step", "cause", "remedy"),
    [
        ("ro", "folder", "Read-only file system", "a folder in which rank 0 may write"),
        ("size=100k", "foreground save", "The disk is full", "a disk that has room"),
    ],
)
def test_a_folder_that_takes_no_checkpoint_fails_on_all_ranks(tmp_path, options, step, cause, remedy):
    nodes.skip_without_namespaces()

    def work(rank):
        disk = nodes.enter(tmp_path, rank)
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "none", disk], check=True)
        return text("doctor", disk / "runs", *SMALL, status=1), os.listdir(disk)

    for printed, left in run(work, 2, per_node=1):
        assert f'The step "{step}" failed' in printed and cause in printed and remedy in printed
        assert not left


@pytest.mark.parametrize("spoiled", ["embedding", "exp_avg_sq of mix"])
def test_a_load_that_is_wrong_on_one_rank_is_found(tmp_path, spoiled):
    def work(rank):
        stock, optimizers = Accelerator.load_state, []

        def load_state(accelerator, *args, **kwargs):
            stock(accelerator, *args, **kwargs)
            embedding, mix = optimizers[0].param_groups[0]["params"]
            tensor = embedding if spoiled == "embedding" else optimizers[0].state[mix]["exp_avg_sq"]
            tensor.detach().to_local()[-1, -1] *= 1.001

        if rank == 1:
            register_optimizer_step_post_hook(lambda optimizer, *_: optimizers.append(optimizer))
            Accelerator.load_state = load_state
        return text("doctor", tmp_path, *SMALL, status=1)

    for printed in run(work):
        assert (
            f'"foreground resume" failed on rank 1. The resumed state differs from what was saved: {spoiled}.'
            in printed
        )
    assert not tree(tmp_path)


def test_a_rank_that_dies_in_a_save_is_named_and_nothing_stays(tmp_path):
    def work(rank):
        if rank == 1:
            os.pwritev = os.fsync = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        steps._GRACE_SECONDS = 0.5
        return cli("doctor", tmp_path / "runs", *SMALL, status=1)["failure"]

    failure, killed = run(work, may_die=True)
    assert killed == KILLED and failure["step"] == "foreground save" and "Rank 1 died" in failure["cause"]
    assert not tree(tmp_path)


def test_sigterm_in_a_save_leaves_nothing(tmp_path):
    def work(rank):
        without_a_launcher()
        os.pwritev = lambda *_: signal.raise_signal(signal.SIGTERM)
        with pytest.raises(SystemExit, match="143"):
            text("doctor", tmp_path / "runs", *SMALL)

    run(work, 1)
    assert not tree(tmp_path)


def test_a_mount_without_rename_or_locks_is_healthy_with_notes(tmp_path):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    def work(rank):
        without_a_launcher()
        os.replace = fcntl.flock = unsupported
        return text("doctor", tmp_path, *SMALL)

    printed = run(work, 1)[0]
    assert "rename: no, locks: no" in printed and "Without rename" in printed and "Without locks" in printed


def test_only_versions_below_a_floor_are_noted():
    found = {"python": "3.10.0", "torch": "2.6.0a0+ecf3bae", "accelerate": "1.9.0", "deepspeed": "0.18.3+unknown"}
    assert list(versions.below_floors(found | {"transformers": None, "numpy": "2.0.0rc1"})) == [
        "accelerate 1.9.0 is older than 1.11, the oldest that is supported.",
        "deepspeed 0.18.3+unknown is older than 0.18.4, the oldest that is supported.",
    ]


def test_bad_usage_is_refused(capsys):
    assert "is a file. Give the folder" in text("doctor", Path(__file__), status=2)
    assert "is a URL" in text("doctor", "hdfs://host/runs", status=2)
    for option, value in (("--size", "big"), ("--timeout", "0")):
        with pytest.raises(SystemExit, match="2"):
            cli("doctor", option, value)
        assert f"argument {option}: '{value}' is not a" in capsys.readouterr().err


def test_its_help_needs_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "dist_tiedsave", "doctor", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "FOLDER" in done.stdout and "argparse" in done.stderr and "torch" not in done.stderr
