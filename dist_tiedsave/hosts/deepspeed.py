"""A DeepSpeed engine's `save_checkpoint`. A checkpoint is the folder of one tag."""

from dist_tiedsave.format.engine_files import ZERO_MODEL, ZERO_OPTIMIZER
from dist_tiedsave.hosts.checkpointer import OUR_RNG_FILES
from dist_tiedsave.hosts.record import FrontEnd, Role

DEEPSPEED = FrontEnd(
    "deepspeed",
    prefix="global_step",
    searches=False,
    logger="DeepSpeed",
    files={Role.OPTIMIZER: ZERO_OPTIMIZER, Role.OTHER: ZERO_MODEL},
    rng=OUR_RNG_FILES,
    has_stock_save=True,
    marker="*_model_states.pt",
    needs_optimizer=True,
    unpickles_objects_in_full=True,
    takes_fresh=False,
    without_optimizer="load_optimizer_states=False",
    without_scheduler="load_lr_scheduler_states=False",
    not_strict="load_module_strict=False",
)
