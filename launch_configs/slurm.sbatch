#!/usr/bin/env bash
# From the root of the repository: sbatch launch_configs/slurm.sbatch
# A requeued job resumes from its newest checkpoint, on however many nodes it then has.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --requeue
set -euo pipefail

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR NODES="$SLURM_NNODES" ENGINE=zero3

srun bash -c 'NODE_RANK=$SLURM_NODEID launch_configs/multinode.sh examples/train.py --output "runs/$SLURM_JOB_ID"'
