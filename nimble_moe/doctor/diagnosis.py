"""Runs all of the doctor's checks on a job, and gives the findings as text or as JSON."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from rich.console import Console

from nimble_moe.bench.formatting import new_table
from nimble_moe.bench.job import Job, join_job
from nimble_moe.bench.peer_rates import PeerRates, measure_peer_rates
from nimble_moe.config import Config
from nimble_moe.doctor import cluster, local
from nimble_moe.doctor.findings import NOTE, OK, PROBLEM, Finding
from nimble_moe.doctor.rates import judge_rates
from nimble_moe.errors import NimbleError, format_ranks
from nimble_moe.group.registry import context_for
from nimble_moe.group.reports import gather_reports
from nimble_moe.health.status import SlowLink
from nimble_moe.topology import Topology, discovery
from nimble_moe.topology.rates import format_bytes

_STYLES = {OK: "green", NOTE: "yellow", PROBLEM: "bold red"}


@dataclass
class Diagnosis:
    """All that the doctor found.

    Attributes:
        findings: The results of the checks, in the order in which they are printed.
        links: Every cable that was probed, healthy or not, with the slowest first.
        rates: The bandwidth to one peer and to all peers, under "network" and "nvlink".
    """

    findings: list[Finding]
    links: list[SlowLink] = field(default_factory=list)
    rates: dict[str, PeerRates] = field(default_factory=dict)

    @property
    def has_problem(self) -> bool:
        """Whether any finding is a problem."""
        return any(finding.level == PROBLEM for finding in self.findings)

    def to_dict(self) -> dict[str, object]:
        """Return what `doctor --json` prints."""
        return {
            "version": 1,
            "findings": [finding._asdict() for finding in self.findings],
            "links": [link._asdict() for link in self.links],
            "rates": {
                kind: {peers: rate._asdict() for peers, rate in rates._asdict().items()}
                for kind, rates in self.rates.items()
            },
        }

    def print_to(self, console: Console, max_links: int | None) -> None:
        """Print a table of the `max_links` slowest cables (None for all), and then the findings."""
        if self.links:
            table = new_table("link, slowest first", "expected", "measured", "")
            for link in self.links[:max_links]:
                rates = (f"{format_bytes(rate)}/s" for rate in (link.expected, link.measured))
                table.add_row(link.name, *rates, f"{link.share:.0%}")
            console.print(table, "")
        for finding in self.findings:
            console.print(f"{finding.level:8}", style=_STYLES[finding.level], end="")
            console.print(f"{finding.subject}: {finding.text}", soft_wrap=True)
            if finding.remedy:
                console.print(f"{'':8}{finding.remedy}", soft_wrap=True)


@contextmanager
def diagnose(topology_source: str) -> Iterator[Diagnosis | None]:
    """Start the default process group, and run all checks. This call is collective.

    The group is destroyed only after the block, so that a hang there cannot hide the findings.

    Args:
        topology_source: A preset or a file, or "" to discover the topology. A process that runs
            alone only reports on it, so it may then describe any number of GPUs.

    Yields:
        The diagnosis on rank 0, and None on the other ranks.

    Raises:
        NimbleError: The topology cannot be loaded, or does not fit the job.
    """
    is_alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
    with join_job("" if is_alone else topology_source, needs_links=False) as job:
        context = context_for(job.transport, Config(topology=job.source))
        if is_alone:
            topology, origin = _find_topology_alone(topology_source)
        elif context.knows_links:
            topology, origin = job.topology, context.topology_origin
        else:
            topology, origin = None, "it could not be discovered"
        findings = _merge_across_ranks(job, _check_this_process(job, topology or job.topology))
        findings += cluster.check_topology(topology, origin)
        findings += cluster.check_results(job)
        if context.steering and (controller := context.steering.controller):
            links, link_findings = cluster.check_links(job, controller)
            rates = measure_peer_rates(job, controller.fabric, cluster.probe_seconds(controller))
            diagnosis = Diagnosis([*findings, *link_findings, *judge_rates(rates)], links, rates)
        else:
            remedy = (
                "To measure them, run the doctor under torchrun on all nodes, with a known "
                "topology and with monitoring on."
            )
            diagnosis = Diagnosis([*findings, Finding(NOTE, "links", "not measured", remedy)])
        yield diagnosis if job.rank == 0 else None


def _find_topology_alone(source: str) -> tuple[Topology | None, str]:
    """Return the named topology or this machine's, with its origin, or None with the reason."""
    if source:
        return Topology.load(source), "named"
    try:
        return discovery.this_machine(), "this machine"
    except NimbleError as error:
        return None, f"it could not be discovered: {error}"


def _check_this_process(job: Job, topology: Topology) -> list[Finding]:
    return [
        *local.check_versions(job.device),
        *local.check_device(job.device),
        *local.check_hook(),
        *local.check_counters(topology, job.rank, job.transport.own_gpu_uuid()),
        *local.check_nccl_settings(),
    ]


def _merge_across_ranks(job: Job, local_findings: list[Finding]) -> list[Finding]:
    """Gather all ranks' findings, and list each once. Name its ranks unless it holds on all."""
    report = {"host": socket.gethostname(), "own": local_findings}
    reports = gather_reports(job.transport, report, job.device)
    ranks_by_finding: dict[Finding, list[int]] = {}
    for rank, gathered in enumerate(reports):
        for fields in gathered.get("own", []):
            ranks_by_finding.setdefault(Finding(*fields), []).append(rank)
    findings = []
    for finding, ranks in ranks_by_finding.items():
        if len(ranks) < len(reports):
            text = f"on {format_ranks(ranks)} ({reports[ranks[0]]['host']}): {finding.text}"
            finding = finding._replace(text=text)
            if finding.subject == "versions":
                remedy = "Install the same versions on every node."
                finding = finding._replace(level=PROBLEM, remedy=remedy)
        findings.append(finding)
    return findings
