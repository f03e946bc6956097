"""Accelerate's `save_state`."""

from dist_tiedsave.format.engine_files import BESIDE_ZERO, LATEST
from dist_tiedsave.hosts.record import FrontEnd, RngFiles, Role


def rng_file(rank: int, ranks: int = 1) -> str:
    return f"random_states_{rank}.pkl"


RNG_FILES = RngFiles(
    rng_file, ("random_state", "numpy_random_seed", "torch_manual_seed"), "torch_cuda_manual_seed", may_come_late=True
)

ACCELERATE = FrontEnd(
    "accelerate",
    prefix="checkpoint_",
    subfolder="checkpoints",
    logger="accelerate",
    files={
        Role.OPTIMIZER: r"optimizer(_\d+)?\.bin|optimizer_\d+/",
        Role.SCHEDULER: r"scheduler(_\d+)?\.bin",
        Role.SCALER: r"scaler\.pt",
        Role.RNG: r"random_states_\d+\.pkl",
        Role.ENGINE: rf"pytorch_model(_fsdp)?(_\d+)?/|pytorch_model_fsdp(_\d+)?\.bin|{BESIDE_ZERO}",
        Role.STOCK_LOADERS: r"(sampler|dl_state_dict)(_\d+)?\.bin",
        Role.OTHER: r"model_\d+\.safetensors|custom_checkpoint_\d+\.pkl|tiedsave\.rank\d+\.json",
    },
    rng=RNG_FILES,
    has_stock_save=True,
    marker=rng_file(0),
    optimizer_entries=("optimizer.bin", "optimizer_0/.metadata", LATEST),
    stock_saves_objects=True,
    unpickles_objects_in_full=True,
)
