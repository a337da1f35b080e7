"""Measures the bandwidth that NCCL gives one peer and all peers, on the network and on NVLink.

NCCL gives each peer only a few channels. So one flow may get a third of a healthy NIC, and NVLink
hops in a group that spans nodes may get far less than NVLink's rate. Both limit the routes that
relay. `measure_costs` hands these rates to the simulator, and the doctor judges them.
"""

from typing import NamedTuple

import numpy as np
import torch

from nimble_moe.bench.job import Job
from nimble_moe.planning.fabric import Fabric
from nimble_moe.topology.rates import format_bytes

_MAX_BYTES_PER_RANK = 256 << 20  # in one exchange
_REPEATS = 3  # the fastest counts, since the first also opens connections


class MeasuredRate(NamedTuple):
    """The bandwidth of one exchange.

    Attributes:
        bytes_per_second: What a GPU sends, while it receives as much.
        share: That rate as a fraction of what the topology says that the links can carry.
    """

    bytes_per_second: float
    share: float

    def __str__(self) -> str:
        return f"{format_bytes(self.bytes_per_second)}/s ({self.share:.0%} of the links' rate)"


class PeerRates(NamedTuple):
    """The bandwidth on one kind of link.

    Attributes:
        one_peer: When a single pair of GPUs exchanges data. It is the better of two pairs, so one
            slow link does not lower it.
        all_peers: When every GPU exchanges data with all of its peers. One slow link lowers it.
    """

    one_peer: MeasuredRate
    all_peers: MeasuredRate


def measure_peer_rates(job: Job, fabric: Fabric, seconds: float) -> dict[str, PeerRates]:
    """Time exchanges between nodes and inside nodes. This call is collective.

    Args:
        job: The ranks.
        fabric: The links between all ranks of the job.
        seconds: How long each exchange should last at the links' full rate.

    Returns:
        The rates under "network" and "nvlink", the same on every rank. A key is missing if the job
        has no two ranks that are so connected.
    """
    same_node = fabric.node_of[:, None] == fabric.node_of
    peers_by_kind = {"network": ~same_node, "nvlink": same_node & ~np.eye(fabric.size, dtype=bool)}
    rates = {}
    for kind, peers in peers_by_kind.items():
        pairs = np.argwhere(np.triu(peers))
        if len(pairs):
            one_peer = max(
                _time_exchange(job, fabric, _only_pair(fabric.size, a, b), seconds)
                for a, b in (pairs[0], pairs[-1])
            )
            rates[kind] = PeerRates(one_peer, _time_exchange(job, fabric, peers, seconds))
    return rates


def _only_pair(num_ranks: int, a: int, b: int) -> np.ndarray:
    peers = np.zeros((num_ranks, num_ranks), bool)
    peers[a, b] = peers[b, a] = True
    return peers


def _time_exchange(job: Job, fabric: Fabric, peers: np.ndarray, seconds: float) -> MeasuredRate:
    """Time a round in which all pairs in the mask `peers` [ranks, ranks] exchange equal bytes."""
    seconds_per_byte = float((fabric.loads(peers.astype(np.int64)) / fabric.rates).max())
    max_peers = int(peers.sum(axis=1).max())
    pair_bytes = max(min(int(seconds / seconds_per_byte), _MAX_BYTES_PER_RANK // max_peers), 1)
    splits = (peers[job.rank] * pair_bytes).tolist()
    sent, received = torch.zeros(2, sum(splits), dtype=torch.uint8, device=job.device)

    def step() -> list[torch.Tensor]:
        job.transport.exchange(received, sent, splits, splits, sparse=True)
        return []

    fastest = min(job.time(step)[0].seconds for _ in range(_REPEATS))
    return MeasuredRate(pair_bytes * max_peers / fastest, pair_bytes * seconds_per_byte / fastest)
