"""A cluster on one Linux machine, with links whose rates the kernel enforces.

Each rank runs in a network namespace of its own. The testbed needs no root, and imports no torch.

    namespaces   the few system calls that Python lacks
    shaping      traffic control on one end of a cable: its rate, its queues and its packet loss
    wiring       a topology as veth pairs and bridges
    faults       slow, busy and lossy links, while a job runs
    processes    the ranks' processes: their variables, their start and their end
    launch       `run` and `run_on_loopback`, which put it all together
"""

from nimble_moe.bench.testbed.faults import Fault, inject
from nimble_moe.bench.testbed.launch import TestbedUnavailable, run, run_on_loopback
from nimble_moe.bench.testbed.wiring import nic_bytes_sent

__all__ = ["Fault", "TestbedUnavailable", "inject", "nic_bytes_sent", "run", "run_on_loopback"]
