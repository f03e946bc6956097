"""Our own `Checkpointer`. The files that it writes are those that we write under any front end."""

from dist_tiedsave.hosts.record import FrontEnd, RngFiles, Role

OUR_RNG_FILES = RngFiles(lambda rank, ranks: f"rng/rank{rank}.pt", ("python", "numpy", "torch"), "cuda")

CHECKPOINTER = FrontEnd(
    "checkpointer",
    prefix="checkpoint-",
    files={
        Role.OPTIMIZER: r"optimizer(_\d+)?/",
        Role.SCHEDULER: r"scheduler(_\d+)?\.bin",
        Role.RNG: r"rng/",
        Role.LOADERS: r"loaders/",
        Role.ENGINE: r"pytorch_model(_\d+)?/",
    },
    rng=OUR_RNG_FILES,
    names_objects=True,
)
