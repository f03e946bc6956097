"""The names of the files that DeepSpeed and FSDP write, whichever front end has called them."""

from __future__ import annotations

import re

# DeepSpeed saves into a folder that is named by a tag. This file beside it has the newest tag.
LATEST = "latest"
RECOVERY_SCRIPTS = ("zero_to_fp32.py", "zero_to_torch.py")
# Regular expressions for what DeepSpeed writes inside that folder, and beside it.
ZERO_OPTIMIZER = r".*_optim_states\.pt"
ZERO_MODEL = r".*_model_states\.pt"
BESIDE_ZERO = r"latest|zero_to_\w+\.py"

# What DeepSpeed and torch.distributed.checkpoint write into a folder of their own.
IN_ENGINES_FOLDER = re.compile(r".*_states\.pt|.*\.distcp|\.metadata")
# The files in which an engine keeps weights.
ENGINES_WEIGHTS = re.compile(rf"{ZERO_MODEL}|.*\.distcp|pytorch_model_fsdp.*\.bin")
