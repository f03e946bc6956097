#!/usr/bin/env bash
# From the root of the repository: sbatch launch_configs/slurm.sbatch
# Two minutes before its time is up, the job saves and goes back into the queue. A requeued job resumes from its newest
# checkpoint, on however many nodes it then has. Any arguments go to the training script.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR NODES="$SLURM_NNODES" ENGINE="${ENGINE:-zero3}"

# srun takes SIGTERM as an order to kill its tasks, so scancel delivers it. torchrun passes it on to the ranks.
warned=no
trap 'warned=yes; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

srun bash -c 'NODE_RANK=$SLURM_NODEID exec launch_configs/multinode.sh examples/train.py "$@"' - \
  --output "runs/$SLURM_JOB_ID" "$@" &
status=0
wait $! || status=$?

if [ "$warned" = no ]; then exit "$status"; fi
wait  # the signal ended the first wait, and the job is still saving
scontrol requeue "$SLURM_JOB_ID"
