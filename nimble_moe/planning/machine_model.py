"""The simulator's model of a machine: it turns operation counts into seconds.

The same formula times the stock path and nimble-moe's routes. It stands in for what a job would
measure, so it is more detailed than token_costs.py, which a running job evaluates: links deliver
only what NCCL gets from them, and the host can fall behind the GPU.
"""

from typing import NamedTuple

import numpy as np

from nimble_moe.planning.costs import Costs, HostCosts
from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.round_costs import round_durations, window_duration
from nimble_moe.planning.token_blocks import chunk_shares
from nimble_moe.planning.work import OperationCounts, RoundTrip
from nimble_moe.topology import Link


class TimeBreakdown(NamedTuple):
    """A step's seconds, by what the step waits for. Work that overlaps other work is left out.

    Attributes:
        links: the time in which the busiest links transfer rows.
        latency: the latency of the collectives, including the count gather, and of the fences.
        memory: the time of passes over the GPU's memory.
        host: the time in which the GPU waits for the host.
    """

    links: float
    latency: float
    memory: float = 0.0
    host: float = 0.0

    @property
    def total(self) -> float:
        """The seconds of the whole step."""
        return sum(self)


class MachineModel:
    """Times operations on one group's links and hosts, at the given costs.

    Attributes:
        latency: the seconds of latency of one collective in this group.
    """

    def __init__(self, fabric: Fabric, costs: Costs) -> None:
        self._fabric = fabric
        self.costs = costs
        domain_of = np.array([fabric.topology.domain_of(rank) for rank in fabric.ranks])
        self._spans_network = bool(np.ptp(domain_of))
        self.latency = costs.round_seconds
        if not self._spans_network and costs.nvlink_round_seconds is not None:
            self.latency = costs.nvlink_round_seconds
        self._rates = fabric.rates * [_delivered_share(link, costs) for link in fabric.links]
        # Both of these are [ranks, hosts].
        self._is_on_host = np.eye(fabric.host_of.max() + 1)[fabric.host_of]
        same_domain = domain_of[:, None] == domain_of[self._is_on_host.argmax(axis=0)]
        self._rate_caps = np.where(same_domain, costs.intra_node_rate, costs.peer_rate)

    def all_to_all(self, sent: np.ndarray) -> TimeBreakdown:
        """Time one collective of `sent[senders, receivers]` bytes."""
        return TimeBreakdown(float(self._link_seconds(sent).max(initial=0)), self.latency)

    def round_trip(self, trip: RoundTrip, host: HostCosts, planning: float = 0.0) -> TimeBreakdown:
        """Time a dispatch and its combine.

        The GPU idles until the first rows leave. After that, the host works in parallel with it.

        Args:
            trip: the operations.
            host: the host's costs in the dispatcher that is being timed.
            planning: the solver's seconds, on the planner's route.
        """
        setup = host.setup_seconds(self._fabric.size, trip.dispatch.chunks) + planning
        parts = [TimeBreakdown(links=0.0, latency=self.costs.gather_seconds, host=setup)]
        parts += [self._one_direction(work, host) for work in trip]
        return TimeBreakdown(*np.sum(parts, axis=0).tolist())

    def _link_seconds(self, sent: np.ndarray, windows: bool = False) -> np.ndarray:
        """Return the time of each link, and then of each rate cap, for `sent[senders, receivers]`.

        In a group that spans nodes, NCCL gives a rank the same few channels for all GPUs of one
        host. So what a rank sends to a host, or receives from one, has a cap. Rows that pass
        through `windows` are not subject to it.
        """
        seconds = [self._fabric.loads(sent) / self._rates]
        if self._spans_network:
            nccl_endpoint = self._fabric.node_of if windows else np.arange(len(sent))
            through_nccl = sent * (nccl_endpoint[:, None] != nccl_endpoint)
            for amounts in (through_nccl, through_nccl.T):
                seconds.append((amounts @ self._is_on_host / self._rate_caps).ravel())
        return np.concatenate(seconds)

    def _one_direction(self, work: OperationCounts, host: HostCosts) -> TimeBreakdown:
        windows, shares = work.fences > 0, chunk_shares(work.chunks)
        link_seconds = np.stack([self._link_seconds(hop, windows) for hop in work.sent])[None]
        durations = (window_duration if windows else round_durations)(link_seconds, shares)
        links = float(durations.sum()) * work.row_bytes
        round_latency = work.collectives * self.latency
        latency = round_latency + work.fences * self.costs.fence_seconds
        memory = self._memory_seconds(work, shares[0], in_flight=links + round_latency)
        issuing = host.issue_seconds(work.launches + work.fences, work.collectives, work.slices)
        return TimeBreakdown(links, latency, memory, max(issuing - links - latency - memory, 0.0))

    def _memory_seconds(self, work: OperationCounts, first_share: float, in_flight: float) -> float:
        """Return the kernels' time that the `in_flight` seconds of the rounds do not hide."""
        per_touch = work.row_bytes / self.costs.copy_rate / 2  # a copy is one read and one write
        packing = (work.touched - work.forwarded).max() * per_touch  # and delivering
        # The first chunk's packing and the last one's delivery overlap nothing, unless fused.
        exposed = first_share * (work.touched - work.forwarded - work.fused).max() * per_touch
        hidden = min(packing - exposed, in_flight)
        return packing - hidden + work.forwarded.max() * per_touch


def _delivered_share(link: Link, costs: Costs) -> float:
    """Return the fraction of a link's rate that NCCL delivers."""
    if link.network:
        return costs.nic_share
    if ".pcie" in link.name:
        return 1.0  # a topology's PCIe rates already allow for the protocol
    return costs.nvlink_share
