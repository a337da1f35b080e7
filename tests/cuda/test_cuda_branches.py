"""The product's CUDA and NCCL branches, under the model in tests/cuda/cuda_model."""

from tests.cuda import cuda_model
from tests.cuda import dispatcher_cases as cuda_dispatcher_cases
from tests.cuda import drop_in_cases as cuda_drop_in_cases
from tests.cuda import megatron_cases as cuda_megatron_cases
from tests.support.ranks import run_ranks


def under_the_model(cases):
    cuda_model.install()
    for case in cases:
        with cuda_model.no_faults(case.__name__):
            case()


def test_the_dispatcher():
    run_ranks(cuda_dispatcher_cases.RANKS, under_the_model, cuda_dispatcher_cases.CASES)


def test_the_drop_in():
    run_ranks(cuda_drop_in_cases.RANKS, under_the_model, cuda_drop_in_cases.CASES)


def test_megatron_with_shared_expert_and_expert_parallel_overlap():
    run_ranks(cuda_megatron_cases.RANKS, cuda_megatron_cases.run_cases)
