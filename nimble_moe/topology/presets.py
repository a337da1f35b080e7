"""Named topologies, in the form of a topology file. Rates are per direction."""

from typing import Any


def _node(gpus: int, kind: str, nvlink: str, nic: str) -> dict[str, Any]:
    return {
        "nodes": 2,
        "gpus_per_node": gpus,
        "nvlink": {"kind": kind, "bandwidth": nvlink},
        "nics": {"per_node": gpus, "bandwidth": nic},
    }


PRESETS = {
    "a100": _node(8, "switch", "300 GB/s", "200 Gb/s"),
    "h100": _node(8, "switch", "450 GB/s", "400 Gb/s"),
    "paper": _node(4, "mesh", "120 GB/s", "400 Gb/s"),
    # The proportions of the two above, slow enough for two CPU cores to fill every link.
    "testbed": _node(4, "mesh", "24 MB/s", "9 MB/s"),
    "testbed-switch": _node(8, "switch", "20.25 MB/s", "2.25 MB/s"),
}
