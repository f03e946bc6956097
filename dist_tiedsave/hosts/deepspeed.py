"""A DeepSpeed engine's `save_checkpoint`. A checkpoint is the folder of one tag, and holds no RNG state."""

from dist_tiedsave.format.engine_files import ZERO_MODEL, ZERO_OPTIMIZER
from dist_tiedsave.hosts.record import FrontEnd, Role

DEEPSPEED = FrontEnd(
    "deepspeed",
    prefix="global_step",
    searches=False,
    files={Role.OPTIMIZER: ZERO_OPTIMIZER, Role.OTHER: ZERO_MODEL},
    has_stock_save=True,
    marker="*_model_states.pt",
    needs_optimizer=True,
    unpickles_objects_in_full=True,
    takes_fresh=False,
)
