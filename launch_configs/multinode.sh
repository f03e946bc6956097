#!/usr/bin/env bash
# Run this once on every node:
#   NODES=2 NODE_RANK=0 MASTER_ADDR=node0 ENGINE=zero3 launch_configs/multinode.sh examples/train.py
# ENGINE is ddp, zero0 to zero3, fsdp1 or fsdp2. The nodes need no shared disk.
set -euo pipefail

case "${ENGINE:=zero3}" in
  ddp) ;;
  zero[0-3])
    export ACCELERATE_USE_DEEPSPEED=true ACCELERATE_DEEPSPEED_ZERO_STAGE="${ENGINE#zero}"
    ;;
  fsdp[12])
    export ACCELERATE_USE_FSDP=true FSDP_VERSION="${ENGINE#fsdp}"
    export FSDP_AUTO_WRAP_POLICY=TRANSFORMER_BASED_WRAP FSDP_CPU_RAM_EFFICIENT_LOADING=false
    if [ "$ENGINE" = fsdp1 ]; then export FSDP_USE_ORIG_PARAMS=true; fi
    ;;
  *) echo "ENGINE=$ENGINE is not known. Use ddp, zero0 to zero3, fsdp1 or fsdp2." >&2; exit 2 ;;
esac
export ACCELERATE_MIXED_PRECISION="${PRECISION:-bf16}"

# TORCH_ELASTIC_SHUTDOWN_TIMEOUT gives the ranks that many seconds to save after SIGTERM, in place of 30.
torchrun=(torchrun)
if [ -n "${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-}" ]; then torchrun=(python "$(dirname "$0")/torchrun.py"); fi

exec "${torchrun[@]}" \
  --nnodes "${NODES:?Set NODES to the number of nodes}" \
  --node-rank "${NODE_RANK:?Set NODE_RANK to the number of this node, from 0}" \
  --nproc-per-node "${GPUS_PER_NODE:-gpu}" \
  --master-addr "${MASTER_ADDR:?Set MASTER_ADDR to the address of node 0}" \
  --master-port "${MASTER_PORT:-29500}" \
  "$@"
