"""The product's CUDA and NCCL branches, under the model in tests/cuda_model."""

import cuda_cases
import cuda_megatron_cases
from ranks import run_ranks


def test_the_dispatcher_and_the_drop_in():
    run_ranks(cuda_cases.RANKS, cuda_cases.run_cases)


def test_megatron_with_shared_expert_and_expert_parallel_overlap():
    run_ranks(cuda_megatron_cases.RANKS, cuda_megatron_cases.run_cases)
