#!/bin/bash
#SBATCH --job-name=nimble-moe
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive

# A job of yours, with nimble-moe on. From the root of a Megatron-LM checkout:
#
#     sbatch /path/to/megatron.slurm pretrain_gpt.py <the job's own flags>

set -euo pipefail
# The topology is discovered. Where the network blocks, export NIMBLE_TOPOLOGY with a file of it.
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-endpoint "$head:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m nimble_moe run "$@" --moe-dispatcher nimble
