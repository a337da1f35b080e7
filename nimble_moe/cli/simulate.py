"""nimble-moe simulate"""

import argparse
import json
import os

from nimble_moe.bench.cases import CASES, Size, make_cases
from nimble_moe.bench.forecast import forecast, show
from nimble_moe.bench.results import FORMAT_VERSION, new_console
from nimble_moe.cli.common import add_size_options, positive, size_of
from nimble_moe.topology import Topology


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "workloads",
        nargs="*",
        metavar="WORKLOAD",
        help="a recording, a matrix of bytes in CSV or NumPy form, or any of "
        f"{', '.join(CASES)} (default: hot-experts)",
    )
    parser.add_argument(
        "--topology",
        default=os.environ.get("NIMBLE_TOPOLOGY") or "h100",
        help="a preset or a file; h100:4 is four nodes (default: NIMBLE_TOPOLOGY, or else h100)",
    )
    parser.add_argument("--scale", type=positive(float), default=1, help="multiply all link rates")
    add_size_options(parser, Size(megabytes=512, tokens=4096, hidden=7168))
    parser.add_argument("--steps", type=positive(int), help="(default: 3, or all of a file)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def main(options: argparse.Namespace) -> int:
    topology = Topology.load(options.topology).scaled(options.scale)
    cases = make_cases(options.workloads or ["hot-experts"], topology, size_of(options))
    figures = [
        forecast(name, case, topology, options.steps or case.steps or 3)
        for name, case in cases.items()
    ]
    if options.json:
        document = {"version": FORMAT_VERSION, "times_are": "simulated", "cases": figures}
        print(json.dumps(document | {"topology": topology.to_dict()}, indent=2))
        return 0
    console = new_console()
    console.print(str(topology), *topology.notes, "Times are simulated, not measured.", sep="\n")
    for each in figures:
        show(console, each)
    return 0
