"""The Works that asynchronous calls return for CPU tensors."""

import time
from datetime import timedelta

import pytest
import torch

from nimble_moe.alltoall.outputs_work import OutputsWork
from nimble_moe.transport.works import HostWork


def test_its_result_waits_and_its_wait_raises_what_went_wrong():
    output = torch.zeros(1)
    assert HostWork(lambda: time.sleep(0.05) or output.add_(1), output).result()[0].item() == 1
    with pytest.raises(ZeroDivisionError):
        HostWork(lambda: 1 / 0, output).wait()


def test_the_list_forms_work_waits_and_raises_too():
    outputs = [torch.zeros(1)]

    def start(run):
        return OutputsWork(HostWork(run, outputs[0]), outputs)

    assert start(lambda: time.sleep(0.05) or outputs[0].add_(1)).result()[0].item() == 1
    with pytest.raises(ZeroDivisionError):
        start(lambda: 1 / 0).wait(timedelta(seconds=60))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        start(lambda: 1 / 0).get_future().wait()
