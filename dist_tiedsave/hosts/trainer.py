"""transformers' `Trainer`."""

from dist_tiedsave.format.engine_files import BESIDE_ZERO, LATEST
from dist_tiedsave.hosts.record import FrontEnd, RngFiles, Role

TRAINER_STATE = "trainer_state.json"
TRAINING_ARGUMENTS = "training_args.bin"


def rng_file(rank: int, ranks: int) -> str:
    return f"rng_state_{rank}.pth" if ranks > 1 else "rng_state.pth"


RNG_FILES = RngFiles(rng_file, ("python", "numpy", "cpu"), "cuda")

TRAINER = FrontEnd(
    "trainer",
    prefix="checkpoint-",
    logger="transformers",
    files={
        Role.OPTIMIZER: r"optimizer\.(pt|bin)|optimizer_0/",
        Role.SCHEDULER: r"scheduler\.pt",
        Role.SCALER: r"scaler\.pt",
        Role.RNG: r"rng_state(_\d+)?\.pth",
        Role.ENGINE: rf"global_step\d+/|pytorch_model_fsdp_0/|pytorch_model_fsdp\.bin|{BESIDE_ZERO}",
    },
    rng=RNG_FILES,
    scheduler_suffix=".pt",
    progress_file=TRAINER_STATE,
    unread_files=(TRAINING_ARGUMENTS,),
    has_stock_save=True,
    marker=TRAINER_STATE,
    optimizer_entries=("optimizer.pt", "optimizer.bin", "optimizer_0/.metadata", LATEST),
    optional_roles=frozenset({Role.SCHEDULER, Role.RNG}),
    stock_writes_config=True,
    needs_optimizer=True,
    can_save_only_model=True,
    skips_ended_epoch=True,
)
