#!/usr/bin/env bash
# For one GPU on a machine that may be taken away: launch_configs/spot_gpu.sh examples/train.py --output /shared/run
# `accelerate launch` with one process kills the script 5 seconds after SIGTERM. Here the script takes this shell's
# place, so it gets the signal itself, and has until the machine goes to save.
set -euo pipefail

export ACCELERATE_MIXED_PRECISION="${PRECISION:-bf16}"
exec python "$@"
