"""The time of a Work: the same formula for the stock path and for ours.

This stands in for what a job would measure, so it is finer than token_costs.py, which a running job
evaluates. Links deliver only what NCCL gets from them, and the host can fall behind the GPU.
"""

from typing import NamedTuple

import numpy as np

from nimble_moe.planning.costs import Costs, HostCosts
from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.token_costs import longest_rounds, window_links
from nimble_moe.planning.token_split import chunk_shares
from nimble_moe.planning.work import RoundTrip, Work


class Breakdown(NamedTuple):
    """The seconds of a step, by what it waits for. Work that is hidden counts nowhere."""

    links: float
    latency: float  # of the collectives, the count exchange among them, and of fences
    memory: float = 0.0
    host: float = 0.0

    @property
    def total(self) -> float:
        return sum(self)


class Pricing:
    """One group's links and hosts, at the given costs."""

    def __init__(self, fabric: Fabric, costs: Costs) -> None:
        self._fabric, self.costs = fabric, costs
        domain_of = np.array([fabric.topology.domain_of(rank) for rank in fabric.ranks])
        self.spans_network = bool(np.ptp(domain_of))
        self.latency = costs.round_seconds
        if not self.spans_network and costs.nvlink_round_seconds is not None:
            self.latency = costs.nvlink_round_seconds
        # A topology's PCIe rates already allow for the protocol.
        self._rates = fabric.rates * [
            costs.nic_share if link.network else 1 if ".pcie" in link.name else costs.nvlink_share
            for link in fabric.links
        ]
        self._on_host = np.eye(fabric.host_of.max() + 1)[fabric.host_of]  # [ranks, hosts]
        near = domain_of[:, None] == domain_of[self._on_host.argmax(axis=0)]
        self._channel_rates = np.where(near, costs.intra_node_rate, costs.peer_rate)

    def busy(self, sent: np.ndarray, windows: bool = False) -> np.ndarray:
        """[links and channels] seconds, for `sent[senders, receivers]` bytes.

        In a group that spans nodes, NCCL gives a rank the same few channels for all GPUs of one
        node. So what it sends to a node, or receives from one, has a cap of its own. Rows that
        pass through `windows` are free of it.
        """
        busy = [self._fabric.loads(sent) / self._rates]
        if self.spans_network:
            apart = self._fabric.node_of if windows else np.arange(len(sent))
            others = sent * (apart[:, None] != apart)
            busy += [
                (way @ self._on_host / self._channel_rates).ravel() for way in (others, others.T)
            ]
        return np.concatenate(busy)

    def all_to_all(self, sent: np.ndarray) -> Breakdown:
        """One collective of `sent[senders, receivers]` bytes."""
        return Breakdown(float(self.busy(sent).max(initial=0)), self.latency)

    def round_trip(self, trip: RoundTrip, host: HostCosts, planning: float = 0.0) -> Breakdown:
        """The GPU idles until the first rows leave. After that, the host works beside it.

        `planning` are the planner's seconds, on the route that needs it.
        """
        ahead = host.ahead(self._fabric.size, trip[0].chunks) + planning
        parts = [Breakdown(0.0, self.costs.gather_seconds, 0.0, ahead)]
        parts += [self._one_way(work, host) for work in trip]
        return Breakdown(*np.sum(parts, axis=0).tolist())

    def _one_way(self, work: Work, host: HostCosts) -> Breakdown:
        windows, shares = work.fences > 0, chunk_shares(work.chunks)
        busy = np.stack([self.busy(hop, windows) for hop in work.sent])[None]
        links = float((window_links if windows else longest_rounds)(busy, shares).sum())
        links *= work.row_bytes
        latency = work.collectives * self.latency + work.fences * self.costs.fence_seconds
        per_touch = work.row_bytes / self.costs.copy_rate / 2  # a copy reads and writes
        beside = (work.touched - work.forwarded).max() * per_touch
        # The first chunk's packing and the last one's delivery overlap nothing, unless it is fused.
        exposed = shares[0] * (work.touched - work.forwarded - work.fused).max() * per_touch
        hidden = min(beside - exposed, links + work.collectives * self.latency)
        memory = beside - hidden + work.forwarded.max() * per_touch
        issuing = host.issuing(work.launches + work.fences, work.collectives, work.slices)
        return Breakdown(links, latency, memory, max(issuing - links - latency - memory, 0.0))
