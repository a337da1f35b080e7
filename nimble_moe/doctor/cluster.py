"""Checks of the whole job: its topology, its results against the stock path, and each cable."""

from collections.abc import Iterator

import numpy as np
import torch

from nimble_moe.bench.case import Case
from nimble_moe.bench.entrants import DIRECT, NIMBLE, Entrants
from nimble_moe.bench.expert_layer import expert_layer_steps
from nimble_moe.bench.job import Job
from nimble_moe.bench.steps import max_relative_error
from nimble_moe.config import Config
from nimble_moe.doctor.findings import NOTE, OK, PROBLEM, Finding
from nimble_moe.group.probes import run_probes
from nimble_moe.health.controller import LinkHealthController
from nimble_moe.health.estimator import RateEstimator
from nimble_moe.health.probes import Prober
from nimble_moe.health.status import SlowLink
from nimble_moe.topology import Topology
from nimble_moe.topology.rates import format_bytes
from nimble_moe.workloads.routing import skewed, zipf

# The doctor's probes are longer than a running job could afford.
_PROBE_LENGTH = 50  # in latencies of one round
_MAX_PROBE_BYTES = 256 << 20
_NUM_FOLLOW_UPS = 6  # chances to probe again the cables that seemed slow in the survey
_MAX_LISTED_OVERRIDES = 8
_TOLERANCES = {"exact": 0.0, "dedup": 1e-4}  # of the relative error, by mode
_GPU_TOLERANCE = 1e-5  # on a GPU, the stock path adds with atomics, and so in no fixed order


def check_topology(topology: Topology | None, origin: str) -> Iterator[Finding]:
    """Report the topology, with its assumptions and its unusual links.

    Args:
        topology: The topology, or None if it is not known.
        origin: Where it came from, or else why it is not known.
    """
    if topology is None:
        remedy = (
            "Name a preset or a file in NIMBLE_TOPOLOGY. Until then, no traffic is spread over "
            "other links."
        )
        yield Finding(PROBLEM if torch.cuda.is_available() else NOTE, "topology", origin, remedy)
        return
    yield Finding(OK, "topology", f"{topology} ({origin})")
    for note in topology.notes:
        yield Finding(NOTE, "topology", note, "If that is wrong, name a file in NIMBLE_TOPOLOGY.")
    for name, rate in topology.overrides[:_MAX_LISTED_OVERRIDES]:
        text = f"{name} has {format_bytes(rate)}/s, unlike other links of its kind"
        remedy = "Routes allow for that rate. If it comes from a fault, repair the link."
        yield Finding(NOTE, "topology", text, remedy)


def check_results(job: Job) -> Iterator[Finding]:
    """Compare a layer's outputs and gradients with the stock path's. This call is collective.

    The routing is ragged and skewed, so that rows pass through relays.
    """
    num_ranks = job.transport.size
    tokens = [(256, 64, 16)[rank % 3] for rank in range(num_ranks)]
    routing = skewed(0, tokens, zipf(0, 4 * num_ranks), 4)
    for mode, tolerance in _TOLERANCES.items():
        config = Config(
            mode,
            job.source,
            rounds=4,
            min_bytes=0,
            fp8=False,
            spare_experts=0,
            monitor=False,
            observe=False,
            measure=False,
            record="",
        )
        entrants: Entrants = {DIRECT: None, NIMBLE: config}
        make_step = expert_layer_steps(job, Case("", 0, lambda step: routing), entrants)
        expected = make_step(DIRECT, routing)()
        error = max_relative_error(job, make_step(NIMBLE, routing)(), expected)
        if error > max(tolerance, _GPU_TOLERANCE if job.device.type == "cuda" else 0):
            text = f"{mode} mode differs from the stock path by {error:.1e}"
            remedy = "Do not train in this mode. Report the difference as a bug."
            yield Finding(PROBLEM, "results", text, remedy)
        else:
            verdict = f"to {error:.0e}" if error else "bit for bit"
            yield Finding(OK, "results", f"{mode} mode equals the stock path, {verdict}")


def probe_seconds(controller: LinkHealthController) -> float:
    """Return how long each of the doctor's timed exchanges should last on healthy links."""
    return _PROBE_LENGTH * controller.costs.round_seconds


def check_links(job: Job, controller: LinkHealthController) -> tuple[list[SlowLink], list[Finding]]:
    """Probe every cable, and report those that are slow. This call is collective.

    Returns:
        The best rate that each cable was seen to deliver, slowest first, and the findings.
    """
    prober = Prober(controller.fabric, probe_seconds(controller), _MAX_PROBE_BYTES)
    estimator = RateEstimator(prober)
    best_shares = _probe_cables(job, prober, estimator)
    slow_cables = estimator.shares
    links = {cable: controller.describe(cable, best_shares[cable]) for cable in sorted(best_shares)}

    remedy = "Check its cable, its port's rate and error counters, and who else uses it."
    findings = [
        Finding(PROBLEM, "links", str(links[cable]), remedy) for cable in sorted(slow_cables)
    ]
    if num_missed := len(prober.cables) - len(links):
        text = f"{num_missed} links were not probed"
        findings.append(Finding(NOTE, "links", text, "Run the doctor on fewer nodes at a time."))
    if not slow_cables:
        text = f"none of the {len(links)} links is slower than comparable links"
        findings.append(Finding(OK, "links", text))

    # Cables that were judged slow come first, whatever their share of the expected rate.
    keys = [link.share - (1 if cable in slow_cables else 0) for cable, link in links.items()]
    unsorted = list(links.values())
    return [unsorted[i] for i in np.argsort(keys)], findings


def _probe_cables(job: Job, prober: Prober, estimator: RateEstimator) -> dict[int, float]:
    """Run a survey and the estimator's follow-ups. Return each cable's best share of its rate."""
    run_probes(job.transport, prober.full_scan, job.device)  # opens connections, and TCP's windows
    best_shares: dict[int, float] = {}
    for turn in range(1 + _NUM_FOLLOW_UPS):
        probes = estimator.follow_up_probes() if turn else prober.full_scan
        if not probes:
            continue
        spans = run_probes(job.transport, probes, job.device)
        job.barrier()  # the timestamps can be read only once the device has passed them
        seconds = job.gather(*(end.seconds_since(start) for start, end in spans)).clip(1e-6)
        estimator.record_probes(probes, seconds, 0, (), ())
        for i, probe in enumerate(probes):
            for pair in prober.evaluate(probe, seconds[:, i]):
                for cable, share in pair.shares.items():
                    best_shares[cable] = max(share, best_shares.get(cable, 0))
    return best_shares
