"""Named topologies, in the form of a topology file. Rates are per direction."""

from typing import Any


def _shaped(gpus: int, kind: str, nvlink: str, nic: str, nics: int = 0) -> dict[str, Any]:
    return {
        "nodes": 2,
        "gpus_per_node": gpus,
        "nvlink": {"kind": kind, "bandwidth": nvlink},
        "nics": {"per_node": nics or gpus, "bandwidth": nic},
    }


def _real(*node: Any) -> dict[str, Any]:
    return _shaped(*node) | {"network": {"pxn": True}}


_CUBE_MESH = {"01": 1, "02": 1, "03": 2, "04": 2, "12": 2, "13": 1, "15": 2, "23": 2}
_CUBE_MESH |= {"26": 1, "37": 1, "45": 1, "46": 1, "47": 2, "56": 2, "57": 1, "67": 2}
_DGX1 = _real(8, "partial", "25 GB/s", "100 Gb/s", 4)
_DGX1["pcie"] = {"bandwidth": "12.8 GB/s"}
_DGX1["nvlink"]["pairs"] = {f"gpu{pair[0]}-gpu{pair[1]}": n for pair, n in _CUBE_MESH.items()}

PRESETS: dict[str, dict[str, Any]] = {
    "dgx1": _DGX1,
    "a100": _real(8, "switch", "300 GB/s", "200 Gb/s"),
    "h100": _real(8, "switch", "450 GB/s", "400 Gb/s"),
    "h800": _real(8, "switch", "200 GB/s", "400 Gb/s"),
    "b200": _real(8, "switch", "900 GB/s", "400 Gb/s"),
    "gb200": _real(4, "switch", "900 GB/s", "400 Gb/s")
    | {"nodes": 36, "nvlink_domains": {"nodes_per_domain": 18}},
    "h100-nvlink-256": _real(8, "switch", "450 GB/s", "400 Gb/s")
    | {"nodes": 32, "nvlink_domains": {"nodes_per_domain": 32, "taper": 2}},
    "p4d": _real(8, "switch", "300 GB/s", "100 Gb/s", 4),
    "p5": _real(8, "switch", "450 GB/s", "100 Gb/s", 32),
    "paper": _real(4, "mesh", "120 GB/s", "400 Gb/s"),
    # The proportions of paper and h100, slow enough for two CPU cores to fill every link.
    "testbed": _shaped(4, "mesh", "24 MB/s", "9 MB/s"),
    "testbed-mesh8": _shaped(8, "mesh", "6 MB/s", "2.25 MB/s"),
    "testbed-switch": _shaped(8, "switch", "20.25 MB/s", "2.25 MB/s"),
    "testbed-switch4": _shaped(4, "switch", "81 MB/s", "9 MB/s"),
    "testbed-rail": _shaped(4, "mesh", "24 MB/s", "9 MB/s") | {"network": {"kind": "rail"}},
    "testbed-leaf-spine": _shaped(2, "mesh", "24 MB/s", "9 MB/s")
    | {"nodes": 4, "network": {"kind": "leaf_spine", "nodes_per_group": 2, "oversubscription": 4}},
    "testbed-dragonfly": _shaped(2, "mesh", "24 MB/s", "9 MB/s")
    | {"nodes": 4, "network": {"kind": "dragonfly", "nodes_per_group": 1, "bandwidth": "6 MB/s"}},
}
