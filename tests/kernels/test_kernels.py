"""Runs the kernels on CPU tensors: Triton's through its interpreter, and numba's."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

from nimble_kernels import HOST, Kernels
from nimble_kernels.fp8 import quantise, restore
from tests import gpu_check
from tests.kernels import kernel_cases
from tests.kernels.interpreter import run_interpreted
from tests.support import exchange_cases


def every_kernel():
    for case in kernel_cases.CASES:
        kernel_cases.run_case(case, "cpu")


def test_each_kernel_equals_its_reference():
    run_interpreted(1, every_kernel)


@pytest.mark.parametrize("case", kernel_cases.CASES)
def test_each_host_kernel_equals_its_reference(case):
    kernel_cases.run_case(case, "cpu", HOST)


@patch("nimble_moe.planning.token_planner.block_count", lambda ranks: 8)  # each takes a program
@patch("nimble_moe.dispatch.window_setup._TEST_TOKENS", 4)
def through_triton():
    exchange_cases.static_layer("cpu", scale=1)
    return exchange_cases.run_cases("cpu", 1, exchange_cases.CASES + exchange_cases.WINDOW_CASES)


def test_relayed_exchanges_run_wholly_through_triton():
    relayed = run_interpreted(4, through_triton, timeout=250)
    assert np.sum(relayed, axis=0).all()


def test_gpu_check_times_every_kernel(capfd):
    run_interpreted(1, gpu_check.report_speeds, torch.device("cpu"), 4096, [256], 4, 16, 1)
    assert set(capfd.readouterr().out.split()) >= set(Kernels._fields)


def test_gpu_check_fails_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="needs a GPU"):
        gpu_check.main()


def test_gpu_check_goes_on_after_a_failure():
    ran = []
    checks = {"first": lambda: 1 / 0, "second": lambda: ran.append(True), "third": {}.popitem}
    assert gpu_check.run_checks(checks) == ["first", "third"] and ran


def test_fp8_scales_each_block_on_its_own():
    tokens = torch.randn(50, 3, 128, generator=torch.Generator().manual_seed(0))
    tokens = (tokens * torch.tensor([1e-20, 1, 1e20])[:, None]).flatten(1)
    error = (restore(quantise(tokens), 384, torch.float32) - tokens).abs()
    largest = tokens.abs().view(50, 3, 128).amax(2).repeat_interleave(128, dim=1)
    assert (error <= torch.maximum(tokens.abs() / 16, largest / 2**17)).all()
