"""What is raced: plain transfers with the paper's patterns, and dispatch plus combine."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nimble_moe.errors import NimbleError, unknown
from nimble_moe.planning.simulator import Workload, rows_of
from nimble_moe.topology import Topology
from nimble_moe.workloads import routing, traffic

_ROW_BYTES = 512


class Size(NamedTuple):
    megabytes: float = 48  # of a transfer: what its busiest rank sends or receives
    hot_share: float = 0.9
    tokens: int = 1024  # on the average rank
    hidden: int = 1024  # of bf16 tokens


class Case(NamedTuple):
    title: str
    row_bytes: int
    workload: Callable[[int], Workload]  # for each step


def busiest_rank(workload: Workload) -> int:
    """The most rows that one rank sends or receives on the stock path."""
    rows = rows_of(workload)
    return int(max(rows.sum(0).max(), rows.sum(1).max()))


def _transfer(title: str, shape: np.ndarray, size: Size) -> Case:
    rows = np.ceil(shape / busiest_rank(shape) * size.megabytes * 1e6 / _ROW_BYTES).astype(np.int64)
    return Case(title, _ROW_BYTES, lambda step: rows)


def _need(condition: bool, what: str) -> None:
    if not condition:
        raise NimbleError(f"needs {what}")


def _pair_in_node(topology: Topology, size: Size) -> Case:
    _need(topology.gpus_per_node > 1, "two GPUs in a node")
    return _transfer("one pair inside a node", traffic.one_pair(topology.ranks, 0, 1, 1), size)


def _pair_across(topology: Topology, size: Size) -> Case:
    _need(topology.nodes > 1, "two nodes")
    pair = traffic.one_pair(topology.ranks, 0, topology.gpus_per_node, 1)
    return _transfer("one pair across nodes", pair, size)


def _hotspot(topology: Topology, size: Size) -> Case:
    shape = traffic.hotspot(topology.ranks, 10**9, size.hot_share)
    return _transfer(f"hotspot {size.hot_share:g}", shape, size)


def _uniform(topology: Topology, size: Size) -> Case:
    return _transfer("uniform", traffic.uniform(topology.ranks, 10**9), size)


def _granite(topology: Topology, size: Size) -> Case:
    _need(32 % topology.ranks == 0, "ranks that share 32 experts equally")
    tokens = [size.tokens] * topology.ranks
    return Case("Granite routing", 2 * size.hidden, lambda step: routing.granite(step, tokens))


def _ragged(topology: Topology, size: Size) -> Case:
    gpus, row_bytes = topology.gpus_per_node, _granite(topology, size).row_bytes
    _need(gpus > 1, "two GPUs in a node")
    shares = [0.9] + [0.1 / (gpus - 1)] * (gpus - 1)
    tokens = [round(share * gpus * size.tokens) for share in shares] * topology.nodes
    title = "Granite routing, 90% of each node's tokens on one rank"
    return Case(title, row_bytes, lambda step: routing.granite(step, tokens))


def _balanced(experts: int, groups: tuple[int, int]) -> Callable[[Topology, Size], Case]:
    def make(topology: Topology, size: Size) -> Case:
        _need(experts % topology.ranks == 0, f"ranks that share {experts} experts equally")
        limit = f" within {groups[0]} of {groups[1]} groups" if groups[1] > 1 else ""
        tokens = [size.tokens] * topology.ranks
        return Case(
            f"balanced routing, {experts} experts, top-8{limit}",
            2 * size.hidden,
            lambda step: routing.balanced(step, tokens, experts, 8, groups),
        )

    return make


CASES = {
    "pair-in-node": _pair_in_node,
    "pair-across": _pair_across,
    "hotspot": _hotspot,
    "uniform": _uniform,
    "granite": _granite,
    "granite-ragged": _ragged,
    "balanced-128": _balanced(128, (1, 1)),
    "balanced-256": _balanced(256, (4, 8)),
}
USUAL = ("pair-in-node", "pair-across", "hotspot", "uniform", "granite")


def make_cases(names: list[str], topology: Topology, size: Size) -> dict[str, Case]:
    """The named cases or, with no names, those of the usual ones that fit the topology."""
    if topology.ranks < 2:
        raise NimbleError("One rank has nobody to send to. Use a topology of two or more GPUs.")
    cases = {}
    for name in names or USUAL:
        if name not in CASES:
            raise unknown("case", name, CASES)
        try:
            cases[name] = CASES[name](topology, size)
        except NimbleError as error:
            if names:
                raise NimbleError(f"The case {name} {error}. The topology is {topology}.") from None
    return cases
