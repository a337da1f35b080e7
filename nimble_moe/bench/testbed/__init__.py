"""A cluster on one Linux machine: each rank in its own network namespace, on links whose rates the
kernel enforces. It needs no root and imports no torch.

    namespaces   the few system calls that Python lacks
    shaping      one end of a cable: its rate and its losses
    wiring       a topology as veth pairs and bridges
    faults       slow, busy and lossy links, while a job runs
    launch       the ranks' processes, from start to clean-up
"""

from nimble_moe.bench.testbed.faults import Fault, inject
from nimble_moe.bench.testbed.launch import TestbedUnavailable, run, run_on_loopback
from nimble_moe.bench.testbed.wiring import nic_bytes_sent

__all__ = ["Fault", "TestbedUnavailable", "inject", "nic_bytes_sent", "run", "run_on_loopback"]
