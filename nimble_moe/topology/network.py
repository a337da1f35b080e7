"""The switches between nodes, as far as they limit traffic."""

from dataclasses import dataclass
from typing import NamedTuple


class NetworkKeys(NamedTuple):
    """The keys of a topology file's "network" section, besides "kind" and "pxn"."""

    allowed: tuple[str, ...] = ()
    required: tuple[str, ...] = ()


NETWORK_KEYS = {  # by Network.kind
    "flat": NetworkKeys(),
    "rail": NetworkKeys(),
    "rail_spine": NetworkKeys(allowed=("nodes_per_group", "oversubscription")),
    "leaf_spine": NetworkKeys(
        allowed=("nodes_per_group", "oversubscription"), required=("nodes_per_group",)
    ),
    "dragonfly": NetworkKeys(
        allowed=("nodes_per_group", "bandwidth"), required=("nodes_per_group", "bandwidth")
    ),
}


@dataclass(frozen=True)
class Network:
    """The network that connects the nodes' NICs.

    Attributes:
        kind: One of the following.
            "flat": any NIC reaches any other, and only the NICs limit the rate.
            "rail": a NIC reaches only the NICs of the same rail.
            "rail_spine": each rail of a group of nodes has a leaf switch, and a spine joins them.
            "leaf_spine": each group of nodes has one leaf switch, and a spine joins them.
            "dragonfly": each pair of groups has one global link.
        nodes_per_group: The number of consecutive nodes in a group. With 0, all are one group.
        oversubscription: The total rate of a leaf's NICs, divided by the rate of its uplink.
        rate: The bytes a second of a dragonfly's global link.
        pxn: Whether NCCL's PXN is on. A send to another rail then first crosses NVLink, to the
            local peer that is on the receiver's rail.
    """

    kind: str = "flat"
    nodes_per_group: int = 0
    oversubscription: float = 1.0
    rate: float = 0.0
    pxn: bool = False

    def group_of(self, node: int) -> int:
        """Return the index of the group that a node belongs to."""
        return node // self.nodes_per_group if self.nodes_per_group else 0

    def leaf_of(self, node: int, rail: int) -> str:
        """Name the leaf switch or dragonfly group of a node's rail, or return "" if it has none.

        A send between two NICs with the same leaf crosses no link between switches.
        """
        group = self.group_of(node)
        names = {
            "rail_spine": f"leaf{group}.rail{rail}",
            "leaf_spine": f"leaf{group}",
            "dragonfly": f"group{group}",
        }
        return names.get(self.kind, "")
