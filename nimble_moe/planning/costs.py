"""What an exchange costs besides its time on the links: launches, copies and the host's work."""

import math
from dataclasses import dataclass
from typing import NamedTuple

# The host's own time, as benchmarks/host_cost.py finds it: for a round, and for each flow in it.
_ROUND_SECONDS = 60e-6
_CUT_SECONDS = 10e-9
LAUNCH_SECONDS = 10e-6  # of a kernel, on the host. Published figures for Triton are 5 to 11 µs.


class HostCosts(NamedTuple):
    """The host's seconds in a dispatch or a combine."""

    ahead_fixed: float
    ahead_per_rank: float
    ahead_per_rank_and_chunk: float  # for each chunk after the first
    per_collective: float
    per_slice: float

    def ahead(self, ranks: int, chunks: int) -> float:
        """Before a dispatch's first rows leave."""
        per_rank = self.ahead_per_rank + self.ahead_per_rank_and_chunk * (chunks - 1)
        return self.ahead_fixed + per_rank * ranks

    def issuing(self, launches: int, collectives: int, slices: int) -> float:
        """For the rest of a dispatch, or for a combine."""
        return (
            launches * LAUNCH_SECONDS + collectives * self.per_collective + slices * self.per_slice
        )


# benchmarks/calibrate.py fits these to CPU times of our dispatcher, and of Megatron's.
_OUR_HOST = HostCosts(390e-6, 1.6e-6, 0.17e-6, 30e-6, 0.31e-6)
_STOCK_HOST = HostCosts(160e-6, 0.63e-6, 0.0, 10e-6, 1.2e-6)


@dataclass(frozen=True)
class Costs:
    """What an exchange costs besides the time on its links at their full rate.

    A running job ranks its routes by the first three and the last, and then measures. The
    simulator uses all.
    """

    round_seconds: float  # one collective
    copy_rate: float  # bytes a second into or out of the round buffers
    gather_seconds: float  # the count gather and its host sync
    nvlink_round_seconds: float | None = None  # `round_seconds` inside one NVLink domain, if less
    nic_share: float = 1.0  # of a network link's rate, that NCCL delivers
    nvlink_share: float = 1.0
    # In a group that spans nodes, the most bytes a second between a GPU and:
    peer_rate: float = math.inf  # one peer in another node, or all of that node's GPUs together
    intra_node_rate: float = math.inf  # the other GPUs of its own node together
    host: HostCosts = _OUR_HOST
    stock_host: HostCosts = _STOCK_HOST
    fence_seconds: float = 10e-6  # between two steps of the window route. It is assumed.

    def plan_seconds(self, flows: int) -> float:
        """The host's time to plan so many flows."""
        return 200e-6 + 0.07e-6 * flows

    def added_by_a_round(self, flows: int) -> float:
        return self.round_seconds + _ROUND_SECONDS + _CUT_SECONDS * flows

    def split_seconds(self, ranks: int) -> float:
        """What a dispatch of tokens takes the host before its first round."""
        return 400e-6 + 0.5e-6 * ranks


# benchmarks/calibrate.py fits the rounds and the shares to published times. The gather is assumed,
# and so is a copy at 80% of an H100's memory bandwidth.
GPU_COSTS = Costs(
    round_seconds=64e-6,
    copy_rate=1.3e12,
    gather_seconds=100e-6,
    nvlink_round_seconds=19e-6,
    nic_share=0.9,
    nvlink_share=0.73,
)
SLOWEST_INTRA_NODE_RATE = 37e9  # that the published all-to-alls allow
# Eight gloo ranks that share two cores.
CPU_COSTS = Costs(round_seconds=2e-3, copy_rate=1e9, gather_seconds=2e-3, fence_seconds=1e-3)
