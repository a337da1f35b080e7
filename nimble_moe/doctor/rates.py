"""Judges the bandwidth that NCCL gives one peer and all peers, on the network and on NVLink.

NCCL gives each peer only a few channels. So a low rate for one peer, or for NVLink in a group that
spans nodes, is a matter of NCCL's settings. Only a network that is slow either way is a problem.
"""

from collections.abc import Iterator

from nimble_moe.bench.peer_rates import PeerRates
from nimble_moe.doctor.findings import NOTE, OK, PROBLEM, Finding

_MIN_SHARE = 0.5  # of the topology's rate
_MIN_ONE_PEER_FRACTION = 0.7  # of the share that all peers together reach
_MORE_CHANNELS = "Try NCCL_NCHANNELS_PER_NET_PEER=4 or 8, and run the doctor again."


def judge_rates(rates: dict[str, PeerRates]) -> Iterator[Finding]:
    """Yield a finding for each kind of link that `measure_peer_rates` measured."""
    if "network" in rates:
        yield _judge_network(rates["network"])
    if "nvlink" in rates:
        yield _judge_nvlink(rates["nvlink"], spans_nodes="network" in rates)


def _judge_network(rates: PeerRates) -> Finding:
    one_peer, all_peers = rates
    text = f"one peer gets {one_peer}, and all peers together {all_peers}"
    if max(one_peer.share, all_peers.share) < _MIN_SHARE:
        remedy = "Check the rates in the topology, and that NCCL uses GPUDirect RDMA."
        return Finding(PROBLEM, "network", text, remedy)
    if one_peer.share < _MIN_ONE_PEER_FRACTION * min(all_peers.share, 1):
        remedy = f"The NICs are healthy, but one flow cannot fill a NIC. {_MORE_CHANNELS}"
        return Finding(NOTE, "network", text, remedy)
    return Finding(OK, "network", text)


def _judge_nvlink(rates: PeerRates, spans_nodes: bool) -> Finding:
    text = f"one GPU of the same node gets {rates.one_peer}, and all together {rates.all_peers}"
    if rates.all_peers.share >= _MIN_SHARE:
        return Finding(OK, "NVLink", text)
    if spans_nodes:
        cause = "In a group that spans nodes, NCCL gives NVLink as few channels as the network."
        return Finding(NOTE, "NVLink", text, f"{cause} {_MORE_CHANNELS}")
    remedy = "Check that NCCL_P2P_DISABLE is unset, and try NCCL_MIN_P2P_NCHANNELS=32."
    return Finding(NOTE, "NVLink", text, remedy)
