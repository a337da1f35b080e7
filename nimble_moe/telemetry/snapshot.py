"""One exchange on the stock path and on ours: its figures, and what its pictures show."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.planner import Plan

MOST_CELLS = 128  # along a picture's side, so that it stays small at any size


@dataclass(frozen=True, eq=False)
class TrafficSnapshot:
    stock: Plan  # every copy, sent direct
    ours: Plan

    @cached_property
    def figures(self) -> dict[str, float]:
        before, after = (_by_class(plan) for plan in (self.stock, self.ours))
        return {
            "bytes/network": after[0],
            "bytes/nvlink": after[1],
            "bytes/saved_on_network": before[0] - after[0],
            "bytes/saved_on_nvlink": before[1] - after[1],
            "busiest_link/direct_ms": 1e3 * self.stock.seconds,
            "busiest_link/planned_ms": 1e3 * self.ours.seconds,
        }

    def pictures(self) -> dict[str, Any]:
        """Plain JSON. A link's cell is the seconds that it is busy, in its busier direction."""
        columns = _places(self.ours.fabric)[0]
        before, after = (pooled(_busy(plan), np.maximum) for plan in (self.stock, self.ours))
        return {
            "ranks": self.stock.fabric.size,
            "nodes": int(self.stock.fabric.host_of.max()) + 1,
            "traffic": pooled(self.stock.demand, np.add).tolist(),
            "columns": columns,
            "before": before.tolist(),
            "after": after.tolist(),
        }

    def busiest(self) -> dict[str, Any] | None:
        """Our busiest link, and how many others are nearly as busy."""
        plan, topology = self.ours, self.ours.fabric.topology
        if (link := plan.busiest_link) is None:
            return None
        cables, owner = [each.cable for each in plan.fabric.links], link.cable.partition(".")[0]
        busy = {cables[i] for i in np.flatnonzero(plan.loads / plan.rates > 0.9 * plan.seconds)}
        like = [each.rate for each in plan.fabric.links if each.network == link.network]
        return {
            "link": link.cable,
            "host": {f"node{i}": host for i, host in enumerate(topology.hosts)}.get(owner, ""),
            "seconds": plan.seconds,
            "equals": len(busy) - 1,
            "slow": link.cable in dict(topology.overrides) and link.rate < max(like),
        }


def pooled(matrix: np.ndarray, how: np.ufunc, most: int = MOST_CELLS) -> np.ndarray:
    """Neighbours are merged until no side is longer than `most`."""
    for axis, length in enumerate(matrix.shape):
        matrix = how.reduceat(matrix, np.arange(0, length, -(-length // most)), axis)
    return matrix


def _by_class(plan: Plan) -> list[float]:
    """The bytes that enter the network, and those that enter an NVLink."""
    return (_classes(plan.fabric) @ plan.loads).tolist()


def _busy(plan: Plan) -> np.ndarray:
    columns, nodes, column = _places(plan.fabric)
    busy = np.zeros((plan.fabric.host_of.max() + 1, len(columns)))
    shown = nodes >= 0
    np.maximum.at(busy, (nodes[shown], column[shown]), (plan.loads / plan.rates)[shown])
    return busy


@lru_cache(maxsize=4)
def _classes(fabric: Fabric) -> np.ndarray:
    leaving = [link.name * (not link.name.endswith(" in")) for link in fabric.links]
    return np.array([[part in name for name in leaving] for part in (".nic", ".gpu")], float)


@lru_cache(maxsize=4)
def _places(fabric: Fabric) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The columns' names, and each link's row and column. Switches are on no node: -1."""
    topology, rails = fabric.topology, np.unique(fabric.rail_of).tolist()
    rails *= any(link.network for link in fabric.links)
    rows, columns = {}, {}
    for rank, host, rail in zip(fabric.ranks, fabric.host_of, fabric.rail_of, strict=True):
        rows[f"node{topology.node_of(rank)}"] = host
        if rails:
            columns[topology.nic(rank, "out").cable] = rails.index(rail)
    cables = [link.cable for link in fabric.links]
    return (
        [*(f"rail {rail}" for rail in rails), "inside"],
        np.array([rows.get(cable.partition(".")[0], -1) for cable in cables], int),
        np.array([columns.get(cable, len(rails)) for cable in cables], int),
    )
