"""The product's CUDA and NCCL branches, under the model in tests/cuda/cuda_model."""

from tests.cuda import cuda_model, dispatcher_cases, drop_in_cases, megatron_cases
from tests.support.ranks import run_ranks


def under_the_model(cases):
    cuda_model.install()
    for case in cases:
        with cuda_model.no_faults(case.__name__):
            case()


def test_the_dispatcher():
    run_ranks(dispatcher_cases.RANKS, under_the_model, dispatcher_cases.CASES)


def test_the_drop_in():
    run_ranks(drop_in_cases.RANKS, under_the_model, drop_in_cases.CASES)


def test_megatron_with_shared_expert_and_expert_parallel_overlap():
    run_ranks(megatron_cases.RANKS, megatron_cases.run_cases)
