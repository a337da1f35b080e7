"""nimble-moe doctor"""

import argparse
import json
import os
import socket

import torch
from rich.console import Console

from nimble_moe.bench.job import Job, join
from nimble_moe.bench.results import new_console, new_table
from nimble_moe.config import Config
from nimble_moe.doctor import NOTE, OK, PROBLEM, Finding, cluster, local, rates
from nimble_moe.errors import NimbleError, name_ranks
from nimble_moe.group.context import context_for
from nimble_moe.group.metadata_exchange import gather_reports
from nimble_moe.health.status import SlowLink
from nimble_moe.health.symptoms import nic_sources, nvlink_sources
from nimble_moe.topology import Topology, discovery
from nimble_moe.topology.rates import format_bytes

_STYLES = {OK: "green", NOTE: "yellow", PROBLEM: "bold red"}
_MOST_LINKS = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Under torchrun it measures every link too. It exits with 1 if it finds a problem."
    )
    parser.add_argument(
        "--topology",
        default=os.environ.get("NIMBLE_TOPOLOGY", ""),
        help="a preset or a file (default: NIMBLE_TOPOLOGY, or else what is discovered)",
    )
    parser.add_argument("--all-links", action="store_true", help=f"list over {_MOST_LINKS} links")
    parser.add_argument("--json", action="store_true", help="print JSON, with every link")


def main(options: argparse.Namespace) -> int:
    console, alone = new_console(), int(os.environ.get("WORLD_SIZE", 1)) == 1
    with join("" if alone else options.topology, needs_links=False) as job:
        context = context_for(job.transport, Config(topology=job.source))
        found, origin = _alone(options.topology) if alone else (job.topology, context.origin)
        if not alone and not context.knows_links:
            found, origin = None, "it was not discovered"
        findings = _from_all_ranks(job, _local(job, found)) + list(cluster.topology(found, origin))
        findings += cluster.results(job)
        links: list[SlowLink] = []
        measured: dict[str, rates.Rates] = {}
        if context.steering and (controller := context.steering.controller):
            links, more = cluster.measure_links(job, controller)
            seconds = cluster.PROBE_ROUNDS * controller.costs.round_seconds
            measured = rates.measure_rates(job, controller.fabric, seconds)
            findings += [*more, *rates.judge(measured)]
        else:
            remedy = "Run this under torchrun on all nodes, with a topology and monitoring on."
            findings.append(Finding(NOTE, "links", "not measured", remedy))
        if job.rank == 0 and options.json:
            print(json.dumps(_document(findings, links, measured), indent=2))
        elif job.rank == 0:
            _show(console, findings, links[: None if options.all_links else _MOST_LINKS])
    return int(job.rank == 0 and any(finding.level == PROBLEM for finding in findings))


def _alone(source: str) -> tuple[Topology | None, str]:
    if source:
        return Topology.load(source), "named"
    try:
        return discovery.this_machine(), "this machine"
    except NimbleError as error:
        return None, f"it was not discovered: {error}"


def _local(job: Job, topology: Topology | None) -> list[Finding]:
    uuid, known = job.transport.own_gpu(), topology or job.topology
    devices = {"NIC": nic_sources(known, job.rank, uuid)}
    devices |= {"NVLink": nvlink_sources(uuid)} if torch.cuda.is_available() else {}
    return [
        *local.versions(job.device),
        *local.hook(),
        *local.counters(devices),
        *local.nccl_settings(),
    ]


def _from_all_ranks(job: Job, own: list[Finding]) -> list[Finding]:
    """Each finding once, with its ranks unless it holds for all."""
    reports = gather_reports(job.transport, {"host": socket.gethostname(), "own": own}, job.device)
    holders: dict[Finding, list[int]] = {}
    for rank, report in enumerate(reports):
        for finding in report.get("own", []):
            holders.setdefault(Finding(*finding), []).append(rank)
    findings = []
    for finding, ranks in holders.items():
        if len(ranks) < len(reports):
            text = f"on {name_ranks(ranks)} ({reports[ranks[0]]['host']}): {finding.text}"
            finding = finding._replace(text=text)
            if finding.subject == "versions":
                finding = finding._replace(level=PROBLEM, remedy="Install the same on every node.")
        findings.append(finding)
    return findings


def _document(
    findings: list[Finding], links: list[SlowLink], measured: dict[str, rates.Rates]
) -> dict[str, object]:
    return {
        "version": 1,
        "findings": [finding._asdict() for finding in findings],
        "links": [link._asdict() for link in links],
        "rates": {
            name: {peers: rate._asdict() for peers, rate in both._asdict().items()}
            for name, both in measured.items()
        },
    }


def _show(console: Console, findings: list[Finding], links: list[SlowLink]) -> None:
    if links:
        table = new_table("link, slowest first", "expected", "measured", "")
        for link in links:
            rates = (f"{format_bytes(rate)}/s" for rate in (link.expected, link.measured))
            table.add_row(link.name, *rates, f"{link.share:.0%}")
        console.print(table, "")
    for level, subject, text, remedy in findings:
        console.print(f"{level:8}", style=_STYLES[level], end="")
        console.print(f"{subject}: {text}" + f"\n{'':8}{remedy}" * bool(remedy), soft_wrap=True)
