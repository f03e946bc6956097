"""Jobs whose store outlives their ranks, as torchrun's does.

`python -m tests.support.restarts ARGUMENTS...` is torchrun with the libraries already imported, so that under
`--start-method fork` a restart costs a fork.
"""

import importlib

from torch.distributed import distributed_c10d


def renew_torchs_own_keys(attempt):
    """A gloo group that torch makes would read the dead ranks' addresses. Other keys in the store stay as they are."""
    stock = distributed_c10d.PrefixStore

    def prefixed(prefix, store):
        return stock(f"{prefix}{attempt}" if prefix in ("cpu/", "cuda/") else prefix, store)

    distributed_c10d.PrefixStore = prefixed


if __name__ == "__main__":
    importlib.import_module("tests.support.preload")
    importlib.import_module("torch.distributed.run").main()
