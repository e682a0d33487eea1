#!/usr/bin/env bash
# Converts a checkpoint on several nodes, and verifies the result.
#   sbatch launch/convert.sbatch SRC DST [--select NAME] [--policy P] [--to FORMAT] ...
# Both paths must be on a file system that the nodes share.
#SBATCH --job-name=shardwright-convert
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=2
#SBATCH --mem-per-cpu=512M
#SBATCH --time=01:00:00
set -euo pipefail

srun --mpi=pmix shardwright convert "$@" --progress lines
srun --mpi=pmix shardwright verify "$2" --progress lines
