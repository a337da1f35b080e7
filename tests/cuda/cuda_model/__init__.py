"""A model of one CUDA device and of NCCL, under which unchanged code takes its GPU branches.

Every operation is computed at once on the CPU, and collectives move their bytes over gloo. But the
model takes the device to be as late as CUDA allows: work counts as done only when the host has
synchronised with it, and two streams are ordered only by an event. So a missing wait is a fault in
every run, whatever the timing.

The modules, in reading order:

faults     what went wrong, and where
streams    streams, events and futures, ordered by vector clocks
memory     the caching allocator and pinned memory, and the check of every access
operators  the reads, writes and host syncs of torch's operators
tensors    makes tensors say that they are on CUDA, and moves them
autograd   the streams of the backward pass
kernels    nimble_kernels' operations, and the rows that each launch touches
nccl       ProcessGroupNCCL
symmetric  torch's symmetric memory
"""

import gc

from tests.cuda.cuda_model import autograd, kernels, nccl, operators, streams, symmetric, tensors
from tests.cuda.cuda_model.faults import Fault, collect_faults, no_faults
from tests.cuda.cuda_model.memory import recorded_streams
from tests.cuda.cuda_model.nccl import torch_before_2_8
from tests.cuda.cuda_model.streams import graph_capture, host_syncs

__all__ = [
    "Fault",
    "collect_faults",
    "graph_capture",
    "host_syncs",
    "install",
    "no_faults",
    "recorded_streams",
    "torch_before_2_8",
]


def install() -> None:
    """Patch torch permanently. Call it on each rank of a gloo job before using nimble-moe."""
    gc.freeze()  # so that later collections scan only the tests' objects
    for part in (streams, tensors, autograd, kernels, nccl, symmetric, operators):
        part.install()
