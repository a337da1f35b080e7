"""What an exchange costs besides its time on the links: latencies, copies and the host's work.

docs/simulate.md says which of these numbers are fitted and which are assumed.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

# The host's time to schedule one round of plain bytes, as benchmarks/host_cost.py measures it.
_HOST_SECONDS_PER_ROUND = 60e-6
_HOST_SECONDS_PER_ROUND_AND_FLOW = 10e-9
# The host's time to launch a kernel. Published figures for Triton are 5 to 11 µs.
LAUNCH_SECONDS = 10e-6


class HostCosts(NamedTuple):
    """A linear model of the host's time in a dispatch or a combine. All fields are seconds.

    Attributes:
        setup_fixed: the constant part of the time before a dispatch's first rows leave.
        setup_per_rank: what each rank of the group adds to that time.
        setup_per_rank_and_chunk: what each rank adds for each chunk after the first.
        per_collective: the time to issue one collective.
        per_slice: the time to take one slice of a tensor.
    """

    setup_fixed: float
    setup_per_rank: float
    setup_per_rank_and_chunk: float
    per_collective: float
    per_slice: float

    def setup_seconds(self, ranks: int, chunks: int) -> float:
        """Return the host's time before a dispatch's first rows leave, while the GPU idles."""
        per_rank = self.setup_per_rank + self.setup_per_rank_and_chunk * (chunks - 1)
        return self.setup_fixed + per_rank * ranks

    def issue_seconds(self, launches: int, collectives: int, slices: int) -> float:
        """Return the host's time to issue the rest of a dispatch, or a whole combine."""
        return (
            launches * LAUNCH_SECONDS + collectives * self.per_collective + slices * self.per_slice
        )


# benchmarks/calibrate.py fits these to CPU times of nimble-moe's dispatcher and of Megatron's.
_NIMBLE_HOST = HostCosts(390e-6, 1.6e-6, 0.17e-6, 30e-6, 0.31e-6)
_STOCK_HOST = HostCosts(160e-6, 0.63e-6, 0.0, 10e-6, 1.2e-6)


@dataclass(frozen=True)
class Costs:
    """What an exchange costs on one kind of machine, besides its bytes over the links' rates.

    A running job ranks its routes by `round_seconds`, `copy_rate`, `gather_seconds` and
    `fence_seconds`, and then measures. It judges loans by the last three fields and
    `nvlink_share`. The simulator uses every field. Rates are bytes a second.

    Attributes:
        round_seconds: the latency of one collective.
        copy_rate: the rate of copies into or out of the arena.
        gather_seconds: the time of the count gather and its host sync.
        nvlink_round_seconds: the latency of a collective inside one NVLink domain, if it is lower.
        nic_share: the fraction of a network link's rate that NCCL delivers.
        nvlink_share: the fraction of NVLink's rate that NCCL delivers.
        peer_rate: a cap on the rate between one GPU and all GPUs of one other node together.
        intra_node_rate: a cap on the rate between one GPU and its local peers together. Both caps
            apply only in a group that spans nodes.
        host: the host's times in nimble-moe's dispatcher.
        stock_host: the host's times in the stock dispatcher.
        fence_seconds: the time of a fence on the window route. It is assumed, not measured.
        matmul_rate: the floating-point operations a second of the experts' matrix products.
        loan_seconds: the latencies and launches that lending adds to a layer, forward and backward.
        loan_copy_rate: the rate of the copies that lending adds around the experts.
    """

    round_seconds: float
    copy_rate: float
    gather_seconds: float
    nvlink_round_seconds: float | None = None
    nic_share: float = 1.0
    nvlink_share: float = 1.0
    peer_rate: float = math.inf
    intra_node_rate: float = math.inf
    host: HostCosts = _NIMBLE_HOST
    stock_host: HostCosts = _STOCK_HOST
    fence_seconds: float = 10e-6
    matmul_rate: float = 600e12
    loan_seconds: float = 700e-6
    loan_copy_rate: float = 1.3e12

    def plan_seconds(self, flows: int) -> float:
        """Return the host's time to run the planner on this number of flows."""
        return 200e-6 + 0.07e-6 * flows

    def round_overhead(self, flows: int) -> float:
        """Return the seconds that each round of plain bytes adds: its latency and scheduling."""
        return (
            self.round_seconds + _HOST_SECONDS_PER_ROUND + _HOST_SECONDS_PER_ROUND_AND_FLOW * flows
        )

    def split_seconds(self, ranks: int) -> float:
        """Return a running job's estimate of the host's time before a dispatch's first round."""
        return 400e-6 + 0.5e-6 * ranks


# benchmarks/calibrate.py fits the latencies and the shares to published times. The gather's time
# is assumed. So are a copy at 80% of an H100's memory bandwidth, matrix products at 60% of its peak
# in bf16. Of lending's time, 0.4 ms is the host's as benchmarks/host_cost.py measures it, and the
# rest is assumed for three batches of messages and a second call of the experts.
GPU_COSTS = Costs(
    round_seconds=64e-6,
    copy_rate=1.3e12,
    gather_seconds=100e-6,
    nvlink_round_seconds=19e-6,
    nic_share=0.9,
    nvlink_share=0.73,
)
# The lowest `intra_node_rate` that is consistent with the published all-to-alls.
SLOWEST_INTRA_NODE_RATE = 37e9
# The testbed: eight gloo ranks that share two cores. A loan is charged only its time on the links,
# so that the small models which run on CPUs can try lending.
CPU_COSTS = Costs(
    round_seconds=2e-3,
    copy_rate=1e9,
    gather_seconds=2e-3,
    fence_seconds=1e-3,
    matmul_rate=3e9,
    loan_seconds=0.0,
    loan_copy_rate=math.inf,
)
