"""Other people's measurements on GPUs, from published.toml."""

import tomllib
from collections.abc import Iterator
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np

from nimble_moe.topology import Topology
from nimble_moe.workloads.routing import Routing

PUBLISHED = tomllib.loads((files(__package__) / "published.toml").read_text("utf-8"))
WORST_PEER_RATE = 1e9 * min(PUBLISHED["one_peer"].values())
_EVEN = 1.1  # the busiest rank's rows over the mean


class AllToAll(NamedTuple):
    """One even all-to-all through NCCL."""

    source: str
    preset: str
    ranks: int
    bytes: int  # that each rank sends, its own share included
    seconds: float
    use: str  # "fit" or "held out"


class PublishedResult(NamedTuple):
    """Another library's dispatch plus combine, without permutation or host time."""

    name: str
    seconds: float
    source: str


def all_to_alls() -> Iterator[AllToAll]:
    for table in PUBLISHED["all_to_all"]:
        for ranks, times, use in zip(
            table["ranks"], table["microseconds"], table["use"], strict=True
        ):
            for each in times:
                yield AllToAll(
                    table["source"], table["preset"], ranks, table["bytes"], each / 1e6, use
                )


def published_result_for(
    topology: Topology, routing: Routing, row_bytes: int
) -> PublishedResult | None:
    """The published time for such links, shapes and group size, if the routing is even."""
    received = routing.copies().sum(axis=0)
    if received.max() > _EVEN * received.mean():
        return None
    for table in PUBLISHED["rival"]:
        size, experts, top_k = table["shape"]
        if (
            topology.ranks in table["ranks"]
            and (row_bytes, routing.num_experts) == (size, experts)
            and {ids.shape for ids in routing.expert_ids} == {(table["tokens"], top_k)}
            and _hardware(topology) == _hardware(Topology.load(table["preset"], topology.ranks))
        ):
            microseconds = table["microseconds"][table["ranks"].index(topology.ranks)]
            source = PUBLISHED["sources"][table["source"]]
            return PublishedResult(table["name"], float(np.sum(microseconds)) / 1e6, source)
    return None


def _hardware(topology: Topology) -> tuple[Any, ...]:
    """What a discovered cluster must share with a preset, to be taken for it."""
    domains = len({topology.domain_of(rank) for rank in range(topology.ranks)})
    network = topology.nics_per_node, topology.nic_rate, topology.network.oversubscription
    nvlink = topology.gpus_per_node, topology.nvlink_kind, topology.nvlink_rate, topology.taper
    return domains, nvlink, network if domains > 1 else None, topology.overrides, topology.odd_nodes
