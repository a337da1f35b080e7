"""The switches between nodes."""

from dataclasses import dataclass

# What each kind's section in a topology file may hold, and of that, what it must.
NETWORK_KEYS = {
    "flat": ((), ()),
    "rail": ((), ()),
    "rail_spine": (("nodes_per_group", "oversubscription"), ()),
    "leaf_spine": (("nodes_per_group", "oversubscription"), ("nodes_per_group",)),
    "dragonfly": (("nodes_per_group", "bandwidth"), ("nodes_per_group", "bandwidth")),
}


@dataclass(frozen=True)
class Network:
    """
    flat        any NIC reaches any other, and only the NICs limit
    rail        a NIC reaches only those of its own rail
    rail_spine  each rail of a group of nodes has a leaf switch, and a spine joins the leaves
    leaf_spine  each group of nodes has one leaf switch, and a spine joins the leaves
    dragonfly   each pair of groups has one global link
    """

    kind: str = "flat"
    nodes_per_group: int = 0  # 0 for all
    oversubscription: float = 1.0  # a leaf's NICs against its link to the spine
    rate: float = 0.0  # of a global link
    # NCCL moves a send to another rail over NVLink first, to the GPU on the receiver's rail.
    pxn: bool = False

    def group_of(self, node: int) -> int:
        return node // self.nodes_per_group if self.nodes_per_group else 0

    def leaf_of(self, node: int, rail: int) -> str:
        """The first switch that a NIC meets. Sends that stay under one cross no further link."""
        group = self.group_of(node)
        names = {
            "rail_spine": f"leaf{group}.rail{rail}",
            "leaf_spine": f"leaf{group}",
            "dragonfly": f"group{group}",
        }
        return names.get(self.kind, "")
