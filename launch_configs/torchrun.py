"""torchrun, for a job that saves when it is told to stop. It takes torchrun's arguments.

After a signal, torchrun kills its ranks within 30 seconds, and only recent releases of torch let you change that. Here
the ranks get TORCH_ELASTIC_SHUTDOWN_TIMEOUT seconds with any release, and further signals do not cut that time short.
"""

import os
import signal

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import PContext

stock_close = PContext.close


def close(self, death_sig=None, timeout=30):
    """Signals the ranks, waits for them, and kills those that are left."""
    handler = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        stock_close(self, death_sig, int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", timeout)))
    finally:
        signal.signal(signal.SIGTERM, handler)


if __name__ == "__main__":
    PContext.close = close
    run.main()
