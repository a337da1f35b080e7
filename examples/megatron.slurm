#!/bin/bash
#SBATCH --job-name=nimble-moe
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive

# Runs your own Megatron job with nimble-moe switched on. From the root of a Megatron-LM checkout:
#
#     sbatch /path/to/megatron.slurm pretrain_gpt.py <the job's own flags>

set -euo pipefail
# nimble-moe discovers the topology of each node. If the network between the nodes is oversubscribed,
# describe it in a topology file and export NIMBLE_TOPOLOGY with the path of that file.
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-endpoint "$head:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m nimble_moe run "$@" --moe-dispatcher nimble
