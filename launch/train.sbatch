#!/usr/bin/env bash
# Trains to a given step, over as many allocations as that takes.
#   sbatch launch/train.sbatch RUN_FOLDER STEPS [--save-every N] ...
# Two minutes before the time limit Slurm sends the ranks SIGUSR1, and on pre-emption SIGTERM.
# Either makes them save one step and leave.
#SBATCH --job-name=shardwright-train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
# Otherwise the shell would end, and the job with it, while the ranks are saving.
trap : TERM

srun --mpi=pmix shardwright-train --checkpoint "$1" --steps "$2" "${@:3}"
# A job that has been cancelled, or that Slurm is requeueing already, is no longer running.
if [[ ! -e $1/step_$2 && $(squeue --noheader --format=%T --job "$SLURM_JOB_ID") == RUNNING ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
