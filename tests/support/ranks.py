"""Runs a function on real ranks, each a process of its own."""

import faulthandler
import logging
import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
from multiprocessing import forkserver
from pathlib import Path

import cloudpickle
import pytest

from tests.support.environment import ON_GPU
from tests.support.launchers import ROOT

_context = multiprocessing.get_context("spawn" if ON_GPU else "forkserver")  # CUDA does not survive a fork
_context.set_forkserver_preload(["tests.support.preload"])

KILLED = "killed"


class _Warnings(list):
    """What the package has logged at WARNING or above. Sent to a rank, it becomes that rank's own."""

    def __reduce__(self):
        return "warnings" if multiprocessing.parent_process() is None else (list, (list(self),))


warnings = _Warnings()


class _Skipped(str):
    """The reason for which a rank has called pytest.skip."""


class _Collect(logging.Handler):
    def emit(self, record):
        warnings.append(record.getMessage())


def preload(module):
    """Has the fork server import `module` too. The first `run` starts the server, so this must come before it."""
    _context.set_forkserver_preload(["tests.support.preload", module])


def stop_collecting_warnings():
    """For a rank that forks jobs of its own: they log as any script does."""
    logging.getLogger("dist_tiedsave").handlers.clear()
    faulthandler.cancel_dump_traceback_later()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _start_fork_server():
    """It looks for `tests` in its working directory. Elsewhere it would silently preload nothing, and every rank of
    every later test would import the libraries again."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        # For `warm_up`. Each rank would import its test's module, and with it such libraries as diffusers.
        modules = [name for name in list(sys.modules) if name.startswith("tests.")]
        patch.setenv("TIEDSAVE_TEST_MODULES", " ".join(modules))
        forkserver.ensure_running()


def _rank_main(payload, rank, ranks, per_node, port, out, limit):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(LOCAL_RANK=str(rank % per_node), LOCAL_WORLD_SIZE=str(per_node))
    with open(Path(out, f"{rank}.log"), "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    multiprocessing.set_start_method(None, force=True)  # a data loader's workers start as they do in a script
    faulthandler.dump_traceback_later(limit - 2)
    logging.getLogger("dist_tiedsave").addHandler(_Collect(logging.WARNING))
    try:
        result = pickle.dumps(pickle.loads(payload)(rank))
    except pytest.skip.Exception as skipped:
        result = pickle.dumps(_Skipped(str(skipped)))
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
    Path(out, f"{rank}.tmp").write_bytes(result)
    Path(out, f"{rank}.tmp").rename(Path(out, f"{rank}.result"))
    time.sleep(limit)  # rank 0 serves the store, so no rank leaves before all are done


def run(work, ranks=2, *, per_node=None, limit=120, may_die=False):
    """Returns `work(rank)` of each rank, or KILLED for one that a signal ended if `may_die`."""
    if not ON_GPU:
        _start_fork_server()
    with tempfile.TemporaryDirectory() as out:
        shared = (ranks, per_node or ranks, free_port(), out, limit)
        payload = cloudpickle.dumps(work)
        processes = [_context.Process(target=_rank_main, args=(payload, rank, *shared)) for rank in range(ranks)]
        results = [Path(out, f"{rank}.result") for rank in range(ranks)]
        try:
            for process in processes:
                process.start()
            deadline = time.monotonic() + limit
            while True:
                codes = [process.exitcode for process in processes]
                done = [path.exists() or (may_die and code == -9) for path, code in zip(results, codes, strict=True)]
                failed = any(code is not None and not ok for code, ok in zip(codes, done, strict=True))
                if all(done):
                    found = [pickle.loads(path.read_bytes()) if path.exists() else KILLED for path in results]
                    if isinstance(found[0], _Skipped):
                        pytest.skip(found[0])
                    return found
                if failed or time.monotonic() > deadline:
                    time.sleep(0.3)
                    logs = (f"--- rank {r}\n{Path(out, f'{r}.log').read_text()[-5000:]}" for r in range(ranks))
                    raise AssertionError(f"exit codes {codes}\n" + "\n".join(logs))
                time.sleep(0.01)
        finally:
            for process in processes:
                if process.pid:
                    process.kill()
                    process.join()
