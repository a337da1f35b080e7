"""The link loads of one exchange, on the stock path and with nimble-moe.

A snapshot gives the metrics on bytes and on the busiest link, and the data of the heat maps that
dashboards and reports draw. Jobs, benchmarks and the simulator all use it, so their figures agree.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.planner import Plan

_MAX_CELLS = 128  # along each side of a heat map, so that it stays small for any number of ranks
_NEARLY_AS_BUSY = 0.9  # of the busiest link's time


@dataclass(frozen=True, eq=False)
class TrafficSnapshot:
    """One exchange, as two plans.

    Attributes:
        stock: The plan of the stock path, which sends every copy of a token directly.
        nimble: The plan of nimble-moe.
    """

    stock: Plan
    nimble: Plan

    @cached_property
    def figures(self) -> dict[str, float]:
        """The bytes that were moved and saved, and the busiest link's time, by metric key."""
        stock_network, stock_nvlink = _network_and_nvlink_bytes(self.stock)
        network, nvlink = _network_and_nvlink_bytes(self.nimble)
        return {
            "bytes/network": network,
            "bytes/nvlink": nvlink,
            "bytes/saved_on_network": stock_network - network,
            "bytes/saved_on_nvlink": stock_nvlink - nvlink,
            "busiest_link/direct_ms": 1e3 * self.stock.seconds,
            "busiest_link/planned_ms": 1e3 * self.nimble.seconds,
        }

    def pictures(self) -> dict[str, Any]:
        """Return the data of the heat maps. Large ones are downsampled.

        Returns:
            A dict that JSON can encode. "ranks" and "nodes" are counts. "traffic" is the stock
            path's bytes, [senders, receivers]. "before" (stock) and "after" (nimble-moe) are
            [nodes, columns], and hold the seconds for which each cell's busiest link is busy.
            "columns" names the columns: one for each rail, and one for all links inside the node.
        """
        return {
            "ranks": self.stock.fabric.size,
            "nodes": int(self.stock.fabric.host_of.max()) + 1,
            "traffic": downsample(self.stock.demand, np.add).tolist(),
            "columns": _heat_map_cells(self.nimble.fabric).column_names,
            "before": downsample(_busy_seconds(self.stock), np.maximum).tolist(),
            "after": downsample(_busy_seconds(self.nimble), np.maximum).tolist(),
        }

    def describe_busiest_link(self) -> dict[str, Any] | None:
        """Describe the busiest link of nimble-moe's plan.

        Returns:
            None if no link has traffic. Otherwise a dict with the name of the cable ("link"), its
            "host" if that is known, the "seconds" for which it is busy, the number of other cables
            that are nearly as busy ("equals"), and whether the topology gives it a lower rate than
            other links of its kind ("slow").
        """
        plan = self.nimble
        busiest = plan.busiest_link
        if busiest is None:
            return None
        links, topology = plan.fabric.links, plan.fabric.topology
        is_busy = plan.loads / plan.rates > _NEARLY_AS_BUSY * plan.seconds
        busy_cables = {links[i].cable for i in np.flatnonzero(is_busy)}
        best_rate = max(link.rate for link in links if link.network == busiest.network)
        hosts = {f"node{i}": host for i, host in enumerate(topology.hosts)}
        return {
            "link": busiest.cable,
            "host": hosts.get(_owner_of(busiest.cable), ""),
            "seconds": plan.seconds,
            "equals": len(busy_cables) - 1,
            "slow": busiest.cable in dict(topology.overrides) and busiest.rate < best_rate,
        }


def downsample(array: np.ndarray, merge: np.ufunc, max_length: int = _MAX_CELLS) -> np.ndarray:
    """Merge neighbouring cells, as by `np.add`, until no axis is longer than `max_length`."""
    for axis, length in enumerate(array.shape):
        step = -(-length // max_length)
        array = merge.reduceat(array, np.arange(0, length, step), axis)
    return array


def _owner_of(cable: str) -> str:
    """Return the node or switch in a cable's name, such as "node1" for "node1.nic2"."""
    return cable.partition(".")[0]


def _network_and_nvlink_bytes(plan: Plan) -> list[float]:
    """Return the bytes that enter the network, and the bytes that enter an NVLink."""
    return (_outgoing_link_masks(plan.fabric) @ plan.loads).tolist()


@lru_cache(maxsize=4)
def _outgoing_link_masks(fabric: Fabric) -> np.ndarray:
    """Return [2, links] floats: a mask of the links that leave a NIC, and one for GPUs."""
    masks = [
        [device in link.name and not link.name.endswith(" in") for link in fabric.links]
        for device in (".nic", ".gpu")
    ]
    return np.array(masks, float)


class _HeatMapCells(NamedTuple):
    """Where each link of a fabric is drawn in the heat map of links."""

    column_names: list[str]
    row_of: np.ndarray  # [links]: the link's host, or -1 for a link between switches
    column_of: np.ndarray  # [links]: a NIC's rail, or else the last column


@lru_cache(maxsize=4)
def _heat_map_cells(fabric: Fabric) -> _HeatMapCells:
    topology = fabric.topology
    has_network = any(link.network for link in fabric.links)
    rails = np.unique(fabric.rail_of).tolist() if has_network else []
    row_of_node, column_of_nic = {}, {}
    for rank, host, rail in zip(fabric.ranks, fabric.host_of, fabric.rail_of, strict=True):
        row_of_node[f"node{topology.node_of(rank)}"] = host
        if rails:
            column_of_nic[topology.nic(rank, "out").cable] = rails.index(rail)
    cables = [link.cable for link in fabric.links]
    return _HeatMapCells(
        column_names=[*(f"rail {rail}" for rail in rails), "inside"],
        row_of=np.array([row_of_node.get(_owner_of(cable), -1) for cable in cables], int),
        column_of=np.array([column_of_nic.get(cable, len(rails)) for cable in cables], int),
    )


def _busy_seconds(plan: Plan) -> np.ndarray:
    """Return [hosts, columns]: the seconds for which the busiest link of each cell is busy."""
    cells = _heat_map_cells(plan.fabric)
    seconds = np.zeros((plan.fabric.host_of.max() + 1, len(cells.column_names)))
    shown = cells.row_of >= 0
    link_seconds = plan.loads / plan.rates
    np.maximum.at(seconds, (cells.row_of[shown], cells.column_of[shown]), link_seconds[shown])
    return seconds
