#!/usr/bin/env bash
# From the root of the repository: sbatch launch_configs/slurm.sbatch
# Two minutes before its time is up, the job saves and goes back into the queue. A requeued job resumes from its newest
# checkpoint, on however many nodes it then has. It also saves when it is preempted or cancelled. Any arguments go to the
# training script.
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

# The ranks get as long to save as the --signal line above asks for.
seconds=$(sed -n 's/^#SBATCH --signal=.*@\([0-9]*\).*/\1/p' "$0")
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-${seconds:-120}}"

# USR1 is the warning before the time limit. TERM is a preemption, which Slurm requeues by itself, or a scancel.
received=
stop_for() {
  # srun takes SIGTERM as an order to kill its tasks, so scancel delivers it. torchrun passes it on to the ranks.
  if [ -z "$received" ]; then scancel --signal=TERM "$SLURM_JOB_ID" || true; fi
  if [ "$received" != TERM ]; then received=$1; fi
}
trap 'stop_for USR1' USR1
trap 'stop_for TERM' TERM

srun bash -c 'NODE_RANK=$SLURM_NODEID exec launch_configs/multinode.sh examples/train.py "$@"' - \
  --output "runs/$SLURM_JOB_ID" "$@" &
job=$!

# A signal ends a wait, while the job is still saving.
while kill -0 "$job" 2> /dev/null; do wait "$job" || true; done
status=0
wait "$job" || status=$?

if [ "$received" != USR1 ] || [ "$status" = 0 ]; then exit "$status"; fi
scontrol requeue "$SLURM_JOB_ID"
