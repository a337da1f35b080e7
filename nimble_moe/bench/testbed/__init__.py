"""A cluster on one Linux machine: each rank in its own network namespace, on links whose rates the
kernel enforces. It needs no root and imports no torch.

    namespaces   the few system calls that Python lacks
    wiring       a topology as veth pairs, bridges and shapers
    launch       the ranks' processes, from start to clean-up
"""

from nimble_moe.bench.testbed.launch import TestbedUnavailable, run, run_on_loopback
from nimble_moe.bench.testbed.wiring import nic_bytes_sent

__all__ = ["TestbedUnavailable", "nic_bytes_sent", "run", "run_on_loopback"]
