#!/usr/bin/env bash
# A run under Slurm that saves before the time limit and queues itself again. From the checkout,
# with the environment active:
#
#   sbatch --nodes 2 --gpus-per-node 8 --time 4:00:00 launch/slurm.sh pretrain --config mae_vit_b ...
#
#SBATCH --job-name sslvit
#SBATCH --ntasks-per-node 1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode append
#SBATCH --signal B:USR1@300
set -uo pipefail
HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export HEAD NODES=$SLURM_JOB_NUM_NODES PORT=${PORT:-$((20000 + SLURM_JOB_ID % 10000))}

warned=
# Unlike TERM, USR1 does not start the launcher's countdown to killing the processes that save.
trap 'warned=yes; scancel --signal USR1 "$SLURM_JOB_ID"' USR1
# shellcheck disable=SC2016
srun --kill-on-bad-exit=1 bash -c 'NODE=$SLURM_NODEID exec launch/train.sh "$@"' train "$@" &
step=$!
while wait "$step"; status=$?; kill -0 "$step" 2>/dev/null; do :; done  # a trap ends `wait` early

if [ -n "$warned" ] && [ "$status" -ne 0 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
