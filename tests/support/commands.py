"""Run the command line as a user would."""

import os
import subprocess
import sys
from functools import cache

import pytest

NIMBLE = [sys.executable, "-m", "nimble_moe"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def run(*command, code=0, timeout=280, **options):
    """What the command printed, on both streams."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(list(map(str, command)), timeout=timeout, **pipes, **options)
    assert done.returncode == code, done.stdout[-6000:]
    return done.stdout


@cache
def _testbed_refusal():
    done = subprocess.run([*NIMBLE, "testbed", "true"], capture_output=True, text=True, timeout=60)
    return done.stderr if "does not allow" in done.stderr else ""


def need_testbed():
    """CI sets NIMBLE_TESTS_NEED_TESTBED, so that it cannot pass without these tests."""
    if refusal := _testbed_refusal():
        assert os.environ.get("NIMBLE_TESTS_NEED_TESTBED") != "1", refusal
        pytest.skip(refusal)
