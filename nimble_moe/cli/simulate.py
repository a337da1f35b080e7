"""nimble-moe simulate"""

import argparse
import json
import os
from pathlib import Path

from nimble_moe.bench.cases import NAMED, Size, make_cases
from nimble_moe.bench.costs_file import REMEDY, CostsFile
from nimble_moe.bench.forecast import assumed_costs, forecast, show
from nimble_moe.bench.results import document_of, new_console
from nimble_moe.cli.common import add_size_options, positive, read_json, size_of
from nimble_moe.errors import NimbleError
from nimble_moe.topology import Topology
from nimble_moe.workloads.recording import is_recording, read_recording


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "workloads",
        nargs="*",
        metavar="WORKLOAD",
        help="a recording, a matrix of bytes in CSV or NumPy form, or any of "
        f"{', '.join(NAMED)} (default: hot-experts)",
    )
    parser.add_argument(
        "--topology",
        default="",
        help="a preset or a file; h100:4 is four nodes "
        "(default: that of a recording or of --costs, NIMBLE_TOPOLOGY, or else h100)",
    )
    parser.add_argument("--scale", type=positive(float), default=1, help="multiply all link rates")
    add_size_options(parser, Size(megabytes=512, tokens=4096, hidden=7168))
    parser.add_argument("--steps", type=positive(int), help="(default: 3, or all of a file)")
    parser.add_argument(
        "--costs", type=Path, metavar="FILE", help="take the costs that `bench MODEL` saved there"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def _topology(options: argparse.Namespace, file: CostsFile | None) -> Topology:
    paths = (Path(name) for name in options.workloads if name not in NAMED)
    if not options.topology and (recording := next(filter(is_recording, paths), None)):
        return read_recording(recording).as_found()
    if not options.topology and file:
        return file.topology
    return Topology.load(options.topology or os.environ.get("NIMBLE_TOPOLOGY") or "h100")


def main(options: argparse.Namespace) -> int:
    path = options.costs
    file = CostsFile.of(read_json(path, REMEDY), str(path)) if path else None
    topology = _topology(options, file).scaled(options.scale)
    measured = file.costs if file else None
    if file and assumed_costs(file.topology) is not assumed_costs(topology):
        raise NimbleError(
            f"{path} was measured on {file.topology}. Costs of the testbed and of real links do "
            "not carry over to each other. Give --topology one of the same kind."
        )
    cases = make_cases(options.workloads or ["hot-experts"], topology, size_of(options))
    figures = [
        forecast(name, case, topology, options.steps or case.steps or 3, measured)
        for name, case in cases.items()
    ]
    if options.json:
        print(json.dumps(document_of(topology, "simulated", figures), indent=2))
        return 0
    console = new_console()
    console.print(str(topology), *topology.notes, "Times are simulated, not measured.", sep="\n")
    if file:
        console.print(f"Costs are from {path}, whose times were {file.times_are}.")
    for each in figures:
        show(console, each)
    return 0
