"""The fallback topology, for a job that names none and in which discovery fails.

Only the launcher's environment is left to go by, and it says only which ranks share a node.
"""

import os

from nimble_moe.topology.model import Topology
from nimble_moe.topology.presets import PRESETS

# The number of ranks on a node, as set by torchrun, the deepspeed launcher, Slurm and Open MPI.
_LOCAL_SIZE_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "SLURM_NTASKS_PER_NODE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
)


def assumed_topology(num_ranks: int, gpus_per_node: int = 0) -> Topology:
    """Build a topology of equal nodes, with an H100's link rates and one NIC for each GPU.

    Args:
        num_ranks: The job's world size.
        gpus_per_node: The size of a node. With 0 it comes from the launcher's environment, and
            if the launcher sets no size that divides `num_ranks`, all ranks are on one node.

    Returns:
        The assumed topology of the whole job.
    """
    gpus_per_node = gpus_per_node or _launcher_node_size(num_ranks)
    h100 = Topology.from_dict(PRESETS["h100"])
    return Topology(
        nodes=num_ranks // gpus_per_node,
        gpus_per_node=gpus_per_node,
        nvlink_kind=h100.nvlink_kind,
        nvlink_rate=h100.nvlink_rate,
        nics_per_node=gpus_per_node,
        nic_rate=h100.nic_rate,
    )


def _launcher_node_size(num_ranks: int) -> int:
    for name in _LOCAL_SIZE_VARIABLES:
        text = os.environ.get(name, "")
        if text.isdecimal() and int(text) and num_ranks % int(text) == 0:
            return int(text)
    return num_ranks
