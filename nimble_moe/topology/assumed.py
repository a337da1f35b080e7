"""The topology of a job where none is named or found: only which ranks share a node is known."""

import os

from nimble_moe.topology.model import Topology
from nimble_moe.topology.presets import PRESETS

# As torchrun, the deepspeed launcher, Slurm and Open MPI state the ranks on a node.
_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "SLURM_NTASKS_PER_NODE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
)


def assumed_topology(ranks: int, gpus: int = 0) -> Topology:
    """The launcher's nodes, with an H100's links. If the launcher does not say, one node."""
    stated = (int(text) for name in _VARIABLES if (text := os.environ.get(name, "")).isdecimal())
    gpus = gpus or next((count for count in stated if count and ranks % count == 0), ranks)
    h100 = Topology.from_dict(PRESETS["h100"])
    return Topology(ranks // gpus, gpus, h100.nvlink_kind, h100.nvlink_rate, gpus, h100.nic_rate)
