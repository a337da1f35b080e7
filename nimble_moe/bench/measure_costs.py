"""Measures the simulator's costs on the ranks of a benchmark."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nimble_moe.bench.cases import DIRECT, NIMBLE, Case, Entrants, fixed_route
from nimble_moe.bench.costs_file import MeasuredCosts
from nimble_moe.bench.forecast import assumed_costs
from nimble_moe.bench.job import Job
from nimble_moe.bench.race import round_trips
from nimble_moe.doctor.rates import measure_rates
from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.simulator import Simulator
from nimble_moe.workloads.routing import balanced

_CALLS, _REPEATS = 10, 3  # calls in a row, so that the common start counts for little
_COPY_BYTES = {"cuda": 256 << 20, "cpu": 16 << 20}  # more than the caches hold
_RATE_SECONDS = 0.2
_CAPPED = 0.9  # of what the cap on each peer's node allows
_HOST_FACTORS = np.geomspace(0.1, 1000, 33)


def measure_costs(job: Job) -> MeasuredCosts:
    """Collective. Every rank returns the same."""
    transport, ones = job.transport, [1] * job.transport.size
    small = torch.zeros(2, transport.size, device=job.device)
    large = torch.zeros(2, _COPY_BYTES[job.device.type], dtype=torch.uint8, device=job.device)
    latency = _seconds(job, lambda: transport.exchange(small[0], small[1], ones, ones))
    costs = MeasuredCosts(
        gather_seconds=_seconds(job, lambda: transport.gather(small[0]).cpu()),
        copy_rate=large.shape[1] / _seconds(job, lambda: large[0].copy_(large[1])),
        **_link_costs(job, latency),
    )
    return replace(costs, **_host_factors(job, costs))


def _seconds(job: Job, call: Callable[[], object]) -> float:
    def step() -> list[Tensor]:
        for _ in range(_CALLS):
            call()
        return []

    return float(np.median([job.time(step)[0].seconds for _ in range(_REPEATS)])) / _CALLS


def _link_costs(job: Job, latency: float) -> dict[str, float]:
    """A group shows the costs of NVLink alone or those of a network, and never both."""
    fabric = Fabric(job.topology)
    rates, others = measure_rates(job, fabric, _RATE_SECONDS), len(fabric.members) - 1
    if len({job.topology.domain_of(rank) for rank in fabric.ranks}) == 1:
        share = {"nvlink_share": rates["nvlink"].all_peers.share} if "nvlink" in rates else {}
        return {"nvlink_round_seconds": latency} | share
    found = {"round_seconds": latency}
    if "nvlink" in rates:
        found["intra_node_rate"] = rates["nvlink"].all_peers.bytes_per_second
    if "network" in rates:
        one, together = rates["network"]
        found["peer_rate"] = max(one.bytes_per_second, together.bytes_per_second / others)
        # Peers that each reach their cap show only the least that a NIC can do.
        capped = together.bytes_per_second > _CAPPED * others * found["peer_rate"]
        least = assumed_costs(job.topology).nic_share if capped else 0.0
        found["nic_share"] = max(together.share, least)
    return found


def _host_factors(job: Job, costs: MeasuredCosts) -> dict[str, float]:
    """The factors with which the model gives the measured time of a dispatch of next to nothing."""
    ranks, assumed = job.topology.ranks, assumed_costs(job.topology)
    routing = balanced(0, [8] * ranks, 2 * ranks, 2, (1, 1))
    case = Case("", 64, lambda step: routing)
    entrants: Entrants = {
        DIRECT: None,
        NIMBLE: fixed_route(job.source, "one_hop", rounds=1),
    }
    prepare, found = round_trips(job, case, entrants), {}
    machines = [
        replace(costs, host_factor=each, stock_host_factor=each).over(assumed)
        for each in _HOST_FACTORS
    ]
    for key, name in ("stock_host_factor", DIRECT), ("host_factor", NIMBLE):
        estimates = Simulator(job.topology, assumed, entrants[name]).estimates(
            *case.call(0), machines
        )
        predicted = [each.breakdown.total for each in estimates]
        measured = _seconds(job, prepare(name, routing))
        found[key] = float(np.interp(measured, predicted, _HOST_FACTORS))
    return found
