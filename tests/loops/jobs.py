"""Jobs of 1, 2 and 3 ranks that stay up from one script to the next. One that fails or hangs is replaced."""

import faulthandler
import multiprocessing
import os
import signal
import time
from multiprocessing.connection import wait

from tests.loops.starts import Trace
from tests.support.ranks import _start_fork_server, free_port

# How long the other ranks get once one has raised. A launcher would end them too.
GRACE_SECONDS = 2


def _rank_main(connection, rank, ranks, port, log):
    if ranks > 1:
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks))
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    multiprocessing.set_start_method(None, force=True)  # a data loader's workers start as they do in a script
    faulthandler.register(signal.SIGUSR2, all_threads=False)
    from tests.loops.rank import serve  # here, so that the process that leads the jobs needs no torch

    serve(connection, rank, ranks)


class Job:
    def __init__(self, ranks, folder):
        context, port = multiprocessing.get_context("forkserver"), free_port()
        self.logs = [folder / f"{rank}-of-{ranks}.log" for rank in range(ranks)]
        self.connections, self.processes = [], []
        for rank, log in enumerate(self.logs):
            ours, theirs = context.Pipe()
            process = context.Process(target=_rank_main, args=(theirs, rank, ranks, port, log))
            process.start()
            theirs.close()
            self.connections.append(ours)
            self.processes.append(process)

    def run(self, start, limit):
        for log, connection in zip(self.logs, self.connections, strict=True):
            log.write_text("")
            connection.send(start)
        traces, deadline = {}, time.monotonic() + limit
        while waiting := [connection for connection in self.connections if connection not in traces]:
            ready = wait(waiting, deadline - time.monotonic())
            if not ready:
                self._log_stacks()
                break
            for connection in ready:
                try:
                    traces[connection] = connection.recv()
                except (EOFError, ConnectionError):
                    traces[connection] = Trace("failed", "the process died")
                if traces[connection].end in ("refused", "failed"):
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        return [traces.get(connection, Trace("hung")) for connection in self.connections]

    def _log_stacks(self):
        for process in self.processes:
            if process.is_alive():
                os.kill(process.pid, signal.SIGUSR2)
        time.sleep(0.2)

    def close(self):
        for process, connection in zip(self.processes, self.connections, strict=True):
            process.kill()
            process.join()
            connection.close()


class Jobs:
    """At most one job of each size. A start that takes more than `limit` seconds counts as hung."""

    def __init__(self, folder, limit, *, verbose=False):
        self.folder, self.limit, self.verbose, self._jobs = folder, limit, verbose, {}
        folder.mkdir()
        _start_fork_server()

    def run(self, start):
        """Returns each rank's trace."""
        if start.ranks not in self._jobs:
            self._jobs[start.ranks] = Job(start.ranks, self.folder)
        job = self._jobs[start.ranks]
        traces = job.run(start, self.limit)
        if self.verbose:
            print(f"\n{start.saver or 'unbroken'}, start {start.number}")
            for rank, (trace, log) in enumerate(zip(traces, job.logs, strict=True)):
                batches = " ".join(f"{batch.step}:{batch.ids}".replace(" ", "") for batch in trace.batches)
                print(f"  rank {rank} {trace.end}: {batches}\n{log.read_text()}".rstrip())
        if {trace.end for trace in traces} not in ({"finished"}, {"killed"}):
            self._jobs.pop(start.ranks).close()  # its collectives may be out of step
        return traces

    def close(self):
        while self._jobs:
            self._jobs.popitem()[1].close()
