"""Reads published.toml: measurements on GPUs that others have published.

The simulator's costs are fitted to its all-to-alls. Its results of other libraries are shown
beside a prediction where the hardware and the shapes match.
"""

import tomllib
from collections.abc import Iterator
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np

from nimble_moe.topology import Topology
from nimble_moe.workloads.routing import Routing

PUBLISHED = tomllib.loads((files(__package__) / "published.toml").read_text("utf-8"))
# The lowest reported rate of NCCL to one peer in another node, in bytes a second.
WORST_PEER_RATE = 1e9 * min(PUBLISHED["one_peer"].values())
_MAX_IMBALANCE = 1.1  # a routing counts as even up to this ratio of the busiest rank to the mean


class PublishedAllToAll(NamedTuple):
    """The measured time of one even all-to-all through NCCL."""

    source: str  # a key of the file's [sources]
    preset: str  # the topology preset that describes the hardware
    ranks: int
    bytes: int  # all that one rank sends, including its share for itself
    seconds: float
    use: str  # "fit" or "held out"


class PublishedResult(NamedTuple):
    """Another library's time for a dispatch and a combine, without permutation or host time."""

    name: str  # the library
    seconds: float
    source: str  # a citation


def all_to_alls() -> Iterator[PublishedAllToAll]:
    """Yield every published time of an all-to-all."""
    for table in PUBLISHED["all_to_all"]:
        for ranks, times, use in zip(
            table["ranks"], table["microseconds"], table["use"], strict=True
        ):
            for microseconds in times:
                yield PublishedAllToAll(
                    table["source"], table["preset"], ranks, table["bytes"], microseconds / 1e6, use
                )


def published_result_for(
    topology: Topology, routing: Routing, row_bytes: int
) -> PublishedResult | None:
    """Look up another library's published time for a dispatch and its combine.

    Args:
        topology: the machines and their links. The group spans all of them.
        routing: every rank's expert ids.
        row_bytes: the bytes of one token.

    Returns:
        The result with the same links, shapes and group size. It is None if there is no such
        result, or if the routing is uneven.
    """
    received = routing.copies().sum(axis=0)
    if received.max() > _MAX_IMBALANCE * received.mean():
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
    """Return the properties in which a cluster must equal a preset to count as that hardware."""
    domains = len({topology.domain_of(rank) for rank in range(topology.ranks)})
    network = topology.nics_per_node, topology.nic_rate, topology.network.oversubscription
    nvlink = topology.gpus_per_node, topology.nvlink_kind, topology.nvlink_rate, topology.taper
    return domains, nvlink, network if domains > 1 else None, topology.overrides, topology.odd_nodes
