"""What takes all ranks: the topology, results against the stock path, and each link's rate."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from nimble_moe.bench.cases import DIRECT, NIMBLE, Case
from nimble_moe.bench.demo import layers
from nimble_moe.bench.job import Job
from nimble_moe.bench.race import difference
from nimble_moe.config import Config
from nimble_moe.doctor import NOTE, OK, PROBLEM, Finding
from nimble_moe.group.steering import run_probes
from nimble_moe.health.controller import LinkHealthController
from nimble_moe.health.estimator import RateEstimator
from nimble_moe.health.probes import Prober
from nimble_moe.health.status import SlowLink
from nimble_moe.topology import Topology
from nimble_moe.topology.rates import format_bytes
from nimble_moe.workloads.routing import skewed, zipf

PROBE_ROUNDS, _PROBE_BYTES = 50, 256 << 20  # longer than a running job can afford
_FOLLOW_UPS = 6


def topology(found: Topology | None, origin: str) -> Iterator[Finding]:
    if found is None:
        remedy = "Name a preset or a file in NIMBLE_TOPOLOGY. Until then, nothing is spread."
        yield Finding(PROBLEM if torch.cuda.is_available() else NOTE, "topology", origin, remedy)
        return
    yield Finding(OK, "topology", f"{found} ({origin})")
    for note in found.notes:
        yield Finding(NOTE, "topology", note, "If that is wrong, name a file in NIMBLE_TOPOLOGY.")
    for name, rate in found.overrides[:8]:
        text = f"{name} has {format_bytes(rate)}/s, unlike others"
        yield Finding(NOTE, "topology", text, "Routes allow for it. If it is a fault, mend it.")


def results(job: Job) -> Iterator[Finding]:
    """A layer, forward and backward, on ragged and skewed routing, through relays."""
    ranks = job.transport.size
    tokens = [256 >> 2 * (rank % 3) for rank in range(ranks)]
    routing = skewed(0, tokens, zipf(0, 4 * ranks), 4)
    for mode, allowed in (("exact", 0), ("dedup", 1e-4)):
        config = Config(mode, job.source, rounds=4, min_bytes=0, fp8=False, monitor=False)
        entrants = {DIRECT: None, NIMBLE: replace(config, observe=False, record="")}
        prepare = layers(job, Case("", 0, lambda step: routing), entrants)
        want, got = (prepare(name, routing)() for name in entrants)
        # A GPU's stock path adds with atomics, and so in no fixed order.
        if (error := difference(job, got, want)) > max(allowed, 1e-5 * (job.device.type == "cuda")):
            text = f"{mode} mode differs from the stock path by {error:.1e}"
            yield Finding(PROBLEM, "results", text, "Do not train with it. Report this as a bug.")
        else:
            verdict = f"to {error:.0e}" if error else "bit for bit"
            yield Finding(OK, "results", f"{mode} mode equals the stock path, {verdict}")


def measure_links(
    job: Job, controller: LinkHealthController
) -> tuple[list[SlowLink], list[Finding]]:
    """The most that each cable was seen to deliver, and what is to be said of that."""
    prober = Prober(controller.fabric, PROBE_ROUNDS * controller.costs.round_seconds, _PROBE_BYTES)
    estimator, best = RateEstimator(prober), dict[int, float]()
    run_probes(job.transport, prober.survey, job.device)  # opens connections, and TCP's windows
    for turn in range(1 + _FOLLOW_UPS):
        if not (probes := estimator.follow_up() if turn else prober.survey):
            continue
        spans = run_probes(job.transport, probes, job.device)
        job.gather(0)  # a sync
        seconds = job.gather(*(ended.since(began) for began, ended in spans)).clip(1e-6)
        estimator.learn(probes, seconds, 0, (), ())
        for each in (
            t for i, probe in enumerate(probes) for t in prober.read(probe, seconds[:, i])
        ):
            best |= {cable: max(share, best.get(cable, 0)) for cable, share in each.shares.items()}

    links = {cable: controller.describe(cable, share) for cable, share in sorted(best.items())}
    remedy = "Check its cable, its port's rate and errors, and who else uses it."
    findings = [Finding(PROBLEM, "links", str(links[c]), remedy) for c in sorted(estimator.shares)]
    if len(best) < len(prober.cables):
        text = f"{len(prober.cables) - len(best)} links were not probed"
        findings.append(Finding(NOTE, "links", text, "Run this on fewer nodes at a time."))
    if not any(finding.level == PROBLEM for finding in findings):
        findings.append(Finding(OK, "links", f"none of {len(best)} is slower than its like"))
    order = np.argsort([-(cable in estimator.shares) + link.share for cable, link in links.items()])
    return [[*links.values()][i] for i in order], findings
