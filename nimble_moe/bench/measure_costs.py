"""Measures the simulator's costs on a real job: latencies, bandwidths and the host's speed."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nimble_moe.bench.case import Case
from nimble_moe.bench.costs_file import MeasuredCosts
from nimble_moe.bench.entrants import DIRECT, NIMBLE, Entrants, fixed_route
from nimble_moe.bench.forecast import assumed_costs
from nimble_moe.bench.job import Job
from nimble_moe.bench.peer_rates import measure_peer_rates
from nimble_moe.bench.steps import dispatch_steps
from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.simulator import Simulator
from nimble_moe.workloads.routing import balanced

_CALLS_PER_RUN = 10  # in a row, so that the barrier at the start counts for little
_NUM_RUNS = 3
_COPY_BYTES = {"cuda": 256 << 20, "cpu": 16 << 20}  # more than the caches hold
_EXCHANGE_SECONDS = 0.2  # of each exchange that measures a bandwidth
# From this fraction of the sum of their per-peer caps, peers count as limited by those caps.
_CAPPED_FRACTION = 0.9
_HOST_FACTORS = np.geomspace(0.1, 1000, 33)  # that are simulated, to interpolate between


def measure_costs(job: Job) -> MeasuredCosts:
    """Measure all costs that this job can show. It is collective, and all ranks get the same."""
    transport = job.transport
    ones = [1] * transport.size
    small = torch.zeros(2, transport.size, device=job.device)
    large = torch.zeros(2, _COPY_BYTES[job.device.type], dtype=torch.uint8, device=job.device)
    latency = _seconds_per_call(job, lambda: transport.exchange(small[0], small[1], ones, ones))
    costs = MeasuredCosts(
        gather_seconds=_seconds_per_call(job, lambda: transport.gather(small[0]).cpu()),
        copy_rate=large.shape[1] / _seconds_per_call(job, lambda: large[0].copy_(large[1])),
        **_link_costs(job, latency),
    )
    return replace(costs, **_fit_host_factors(job, costs))


def _seconds_per_call(job: Job, call: Callable[[], object]) -> float:
    def run() -> list[Tensor]:
        for _ in range(_CALLS_PER_RUN):
            call()
        return []

    return float(np.median([job.time(run)[0].seconds for _ in range(_NUM_RUNS)])) / _CALLS_PER_RUN


def _link_costs(job: Job, latency: float) -> dict[str, float]:
    """Measure the costs of a group inside one NVLink domain, or else of one that spans a network.

    NCCL treats the two kinds of group differently, so one job cannot show the costs of both.
    """
    fabric = Fabric(job.topology)
    rates = measure_peer_rates(job, fabric, _EXCHANGE_SECONDS)
    if len({job.topology.domain_of(rank) for rank in fabric.ranks}) == 1:
        costs = {"nvlink_round_seconds": latency}
        if "nvlink" in rates:
            costs["nvlink_share"] = rates["nvlink"].all_peers.share
        return costs

    costs = {"round_seconds": latency}
    if "nvlink" in rates:
        costs["intra_node_rate"] = rates["nvlink"].all_peers.bytes_per_second
    if "network" in rates:
        one_peer, all_peers = rates["network"]
        num_other_nodes = len(fabric.members) - 1
        peer_rate = max(one_peer.bytes_per_second, all_peers.bytes_per_second / num_other_nodes)
        # If the traffic to every node reaches its cap, the NIC may be faster than it was seen to
        # be. The built-in share then stands, unless the measured one is higher.
        is_capped = all_peers.bytes_per_second > _CAPPED_FRACTION * num_other_nodes * peer_rate
        min_share = assumed_costs(job.topology).nic_share if is_capped else 0.0
        costs["peer_rate"] = peer_rate
        costs["nic_share"] = max(all_peers.share, min_share)
    return costs


def _fit_host_factors(job: Job, costs: MeasuredCosts) -> dict[str, float]:
    """Find the factors on the host's times with which the simulator matches a tiny dispatch."""
    num_ranks = job.topology.ranks
    built_in = assumed_costs(job.topology)
    routing = balanced(0, [8] * num_ranks, 2 * num_ranks, 2, (1, 1))  # 8 tokens a rank, top-2
    case = Case("", row_bytes=64, workload=lambda step: routing)
    entrants: Entrants = {DIRECT: None, NIMBLE: fixed_route(job.source, "one_hop", rounds=1)}
    make_step = dispatch_steps(job, case, entrants)
    scaled_costs = [
        replace(costs, host_factor=factor, stock_host_factor=factor).apply_to(built_in)
        for factor in _HOST_FACTORS
    ]
    factors = {}
    for key, entrant in (("stock_host_factor", DIRECT), ("host_factor", NIMBLE)):
        simulator = Simulator(job.topology, built_in, entrants[entrant])
        estimates = simulator.estimates(*case.call(0), scaled_costs)
        predicted = [estimate.breakdown.total for estimate in estimates]
        measured = _seconds_per_call(job, make_step(entrant, routing))
        factors[key] = float(np.interp(measured, predicted, _HOST_FACTORS))
    return factors
