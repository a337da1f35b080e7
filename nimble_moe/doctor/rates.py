"""What NCCL gives one peer, and all peers together, over the network and inside a node.

NCCL gives each peer a few channels, so one flow may get a third of a healthy NIC, and NVLink hops
in a group that spans nodes far less than NVLink's rate. Both limit the routes that relay.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from nimble_moe.bench.job import Job
from nimble_moe.doctor import NOTE, OK, PROBLEM, Finding
from nimble_moe.planning.fabric import Fabric
from nimble_moe.topology.rates import format_bytes

_MOST_BYTES = 256 << 20  # that a rank sends in one exchange
_REPEATS = 3  # the first opens connections
_FULL, _HALF = 0.7, 0.5
_MORE_CHANNELS = "Try NCCL_NCHANNELS_PER_NET_PEER=4 or 8, and run this again."


class Rate(NamedTuple):
    bytes_per_second: float  # that a GPU sends, while it receives as much
    share: float  # of what the topology says that those links can carry

    def __str__(self) -> str:
        return f"{format_bytes(self.bytes_per_second)}/s ({self.share:.0%} of the links' rate)"


class Rates(NamedTuple):
    one_peer: Rate
    all_peers: Rate


def measure_rates(job: Job, fabric: Fabric, seconds: float) -> dict[str, Rates]:
    """Collective. The rates of "network" and "nvlink", where the group has such peers.

    Each exchange is sized to last about `seconds`. A slow link cannot lower the rate of one peer,
    which is the better of two pairs. It does lower that of all peers.
    """
    local_peers = fabric.node_of[:, None] == fabric.node_of
    found = {}
    for name, peers in (
        ("network", ~local_peers),
        ("nvlink", local_peers & ~np.eye(fabric.size, dtype=bool)),
    ):
        if len(pairs := np.argwhere(np.triu(peers))):
            lone = np.zeros((2, *peers.shape), bool)
            for each, (a, b) in zip(lone, (pairs[0], pairs[-1]), strict=True):
                each[[a, b], [b, a]] = True
            one_peer = max(_exchange(job, fabric, each, seconds) for each in lone)
            found[name] = Rates(one_peer, _exchange(job, fabric, peers, seconds))
    return found


def _exchange(job: Job, fabric: Fabric, peers: np.ndarray, seconds: float) -> Rate:
    """Time one round in which each pair of `peers` [ranks, ranks] exchanges the same bytes."""
    per_byte = float((fabric.loads(peers.astype(np.int64)) / fabric.rates).max())
    most_peers = int(peers.sum(axis=1).max())
    size = max(min(int(seconds / per_byte), _MOST_BYTES // most_peers), 1)
    splits = (peers[job.rank] * size).tolist()
    sent, received = torch.zeros(2, sum(splits), dtype=torch.uint8, device=job.device)

    def step() -> list[torch.Tensor]:
        job.transport.exchange(received, sent, splits, splits, sparse=True)
        return []

    best = min(job.time(step)[0].seconds for _ in range(_REPEATS))
    return Rate(size * most_peers / best, size * per_byte / best)


def judge(rates: dict[str, Rates]) -> Iterator[Finding]:
    if "network" in rates:
        one, together = rates["network"]
        text = f"one peer gets {one}, and all peers together {together}"
        if max(one.share, together.share) < _HALF:
            remedy = "Check the rates in the topology, and that NCCL uses GPUDirect RDMA."
            yield Finding(PROBLEM, "network", text, remedy)
        elif one.share < _FULL * min(together.share, 1):
            remedy = f"The NICs are healthy, but one flow cannot fill one. {_MORE_CHANNELS}"
            yield Finding(NOTE, "network", text, remedy)
        else:
            yield Finding(OK, "network", text)
    if "nvlink" in rates:
        one, together = rates["nvlink"]
        text = f"one GPU of the same node gets {one}, and all together {together}"
        if together.share >= _HALF:
            yield Finding(OK, "NVLink", text)
        elif "network" in rates:
            cause = "In a group that spans nodes, NCCL gives NVLink as few channels as the network."
            yield Finding(NOTE, "NVLink", text, f"{cause} {_MORE_CHANNELS}")
        else:
            remedy = "Check that NCCL_P2P_DISABLE is unset, and try NCCL_MIN_P2P_NCHANNELS=32."
            yield Finding(NOTE, "NVLink", text, remedy)
