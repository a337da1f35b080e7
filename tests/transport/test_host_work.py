"""HostWork: the Work that an asynchronous call returns for CPU tensors."""

import time

import pytest
import torch

from nimble_moe.transport.works import HostWork


def test_its_result_waits_and_its_wait_raises_what_went_wrong():
    output = torch.zeros(1)
    assert HostWork(lambda: time.sleep(0.05) or output.add_(1), output).result()[0].item() == 1
    with pytest.raises(ZeroDivisionError):
        HostWork(lambda: 1 / 0, output).wait()
