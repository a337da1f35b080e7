"""Named topologies, in the form of a topology file. Rates are for one direction.

"nodes" is only a default: `reader.read` replaces it to fit the job.
"""

from typing import Any


def _testbed(gpus: int, kind: str, nvlink: str, nic: str) -> dict[str, Any]:
    """Describe two nodes with one NIC for each GPU, and no PXN."""
    return {
        "nodes": 2,
        "gpus_per_node": gpus,
        "nvlink": {"kind": kind, "bandwidth": nvlink},
        "nics": {"per_node": gpus, "bandwidth": nic},
    }


def _machine(gpus: int, kind: str, nvlink: str, nic: str, num_nics: int = 0) -> dict[str, Any]:
    """Describe two nodes of real GPUs, on which NCCL uses PXN."""
    return _testbed(gpus, kind, nvlink, nic) | {
        "nics": {"per_node": num_nics or gpus, "bandwidth": nic},
        "network": {"pxn": True},
    }


# The DGX-1's hybrid cube mesh: for each GPU, the number of NVLinks to each later GPU.
_CUBE_MESH = {
    0: {1: 1, 2: 1, 3: 2, 4: 2},
    1: {2: 2, 3: 1, 5: 2},
    2: {3: 2, 6: 1},
    3: {7: 1},
    4: {5: 1, 6: 1, 7: 2},
    5: {6: 2, 7: 1},
    6: {7: 2},
}
_DGX1 = _machine(8, "partial", "25 GB/s", "100 Gb/s", num_nics=4)
_DGX1["pcie"] = {"bandwidth": "12.8 GB/s"}
_DGX1["nvlink"]["pairs"] = {
    f"gpu{a}-gpu{b}": num_links for a, peers in _CUBE_MESH.items() for b, num_links in peers.items()
}

PRESETS: dict[str, dict[str, Any]] = {
    "dgx1": _DGX1,
    "a100": _machine(8, "switch", "300 GB/s", "200 Gb/s"),
    "h100": _machine(8, "switch", "450 GB/s", "400 Gb/s"),
    "h800": _machine(8, "switch", "200 GB/s", "400 Gb/s"),
    "b200": _machine(8, "switch", "900 GB/s", "400 Gb/s"),
    "gb200": _machine(4, "switch", "900 GB/s", "400 Gb/s")
    | {"nodes": 36, "nvlink_domains": {"nodes_per_domain": 18}},
    "h100-nvlink-256": _machine(8, "switch", "450 GB/s", "400 Gb/s")
    | {"nodes": 32, "nvlink_domains": {"nodes_per_domain": 32, "taper": 2}},
    "p4d": _machine(8, "switch", "300 GB/s", "100 Gb/s", num_nics=4),
    "p5": _machine(8, "switch", "450 GB/s", "100 Gb/s", num_nics=32),
    "paper": _machine(4, "mesh", "120 GB/s", "400 Gb/s"),  # the cluster of the NIMBLE paper
    # The testbeds keep the NVLink-to-NIC ratio of "paper" (meshes) or "h100" (switches), at rates
    # so low that two CPU cores can saturate every link.
    "testbed": _testbed(4, "mesh", "24 MB/s", "9 MB/s"),
    "testbed-mesh8": _testbed(8, "mesh", "6 MB/s", "2.25 MB/s"),
    "testbed-switch": _testbed(8, "switch", "20.25 MB/s", "2.25 MB/s"),
    "testbed-switch4": _testbed(4, "switch", "81 MB/s", "9 MB/s"),
    "testbed-rail": _testbed(4, "mesh", "24 MB/s", "9 MB/s") | {"network": {"kind": "rail"}},
    "testbed-leaf-spine": _testbed(2, "mesh", "24 MB/s", "9 MB/s")
    | {"nodes": 4, "network": {"kind": "leaf_spine", "nodes_per_group": 2, "oversubscription": 4}},
    "testbed-dragonfly": _testbed(2, "mesh", "24 MB/s", "9 MB/s")
    | {"nodes": 4, "network": {"kind": "dragonfly", "nodes_per_group": 1, "bandwidth": "6 MB/s"}},
}
