"""Ends ranks that wait for each other, long before a time limit that a busy machine could meet would."""

import faulthandler
import os
import threading
import time

IDLE_SECONDS = 8


def watch(shared_file, on_hang):
    """Call it on every rank. One rank may be idle while it waits for another, so only all being idle is a hang."""

    def loop():
        while time.time() - shared_file.stat().st_mtime < IDLE_SECONDS:
            before = time.process_time()
            time.sleep(0.5)
            if time.process_time() - before > 0.01:
                shared_file.touch()
        on_hang()
        faulthandler.dump_traceback()
        os._exit(1)

    shared_file.touch()
    threading.Thread(target=loop, daemon=True).start()
