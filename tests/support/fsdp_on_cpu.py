"""Runs the script in its arguments under an FSDP launch config, which Accelerate honours only on a GPU."""

import os
import runpy
import sys
from pathlib import Path

from tests.support import engines

os.environ["FSDP_SYNC_MODULE_STATES"] = "false"  # it needs a GPU
engines.start_process_group("fsdp1")
del sys.argv[0]
sys.path.insert(0, str(Path(sys.argv[0]).parent))
runpy.run_path(sys.argv[0], run_name="__main__")
