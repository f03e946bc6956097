"""Trainers whose checkpoints are resumed from, and that no script saves through. A search does not find them."""

from dist_tiedsave.hosts.record import FrontEnd

VERL_FILES = "model_world_size_*.pt"
VERL = FrontEnd("verl", prefix="global_step_", searches=False, marker=VERL_FILES, needs_optimizer=True)
# torchtitan, or any script that calls torch.distributed.checkpoint.
DCP_SCRIPT = FrontEnd("dcp", prefix="step-", searches=False, marker=".metadata", needs_optimizer=True)

OTHER_TOOLS = [VERL, DCP_SCRIPT]
