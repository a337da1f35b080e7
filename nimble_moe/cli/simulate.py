"""`nimble-moe simulate`: predict the gain on any cluster, without GPUs."""

import argparse
import json
import os
from pathlib import Path

from nimble_moe.bench.case import Size
from nimble_moe.bench.cases import NAMED_CASES, make_cases
from nimble_moe.bench.costs_file import COSTS_FILE_REMEDY, CostsFile
from nimble_moe.bench.forecast import assumed_costs, forecast, print_forecast
from nimble_moe.bench.formatting import new_console
from nimble_moe.bench.results import make_document
from nimble_moe.cli.common import add_size_options, positive, read_json, size_from_options
from nimble_moe.errors import NimbleError
from nimble_moe.topology import Topology
from nimble_moe.workloads.recording import is_recording, read_recording

_DEFAULT_WORKLOAD = "hot-experts"
_DEFAULT_STEPS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to its parser."""
    parser.epilog = (
        "In the tables, direct is the stock all-to-all. The two rail baselines are fixed routing "
        "policies, like NCCL's and DeepEP's. The best static policy is the fastest of these three."
    )
    parser.add_argument(
        "workloads",
        nargs="*",
        metavar="WORKLOAD",
        help="a recording, a CSV or NumPy file with a matrix of bytes, or any of "
        f"{', '.join(NAMED_CASES)} (default: {_DEFAULT_WORKLOAD})",
    )
    parser.add_argument(
        "--topology",
        default="",
        help="a preset or a topology file; h100:4 means four nodes of the preset h100 (default: "
        "the recording's, then that of --costs, then NIMBLE_TOPOLOGY, or else h100)",
    )
    parser.add_argument(
        "--scale", type=positive(float), default=1, help="multiply all link rates by this factor"
    )
    add_size_options(parser, Size(megabytes=512, tokens=4096, hidden=7168))
    parser.add_argument(
        "--steps",
        type=positive(int),
        help=f"the steps to simulate (default: {_DEFAULT_STEPS}, or all steps of a file)",
    )
    parser.add_argument(
        "--costs",
        type=Path,
        metavar="FILE",
        help="use the costs that `nimble-moe bench MODEL` measured and saved in this file",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def main(options: argparse.Namespace) -> int:
    """Simulate each workload and print the predictions. Return the exit code."""
    path = options.costs
    saved = CostsFile.from_document(read_json(path, COSTS_FILE_REMEDY), str(path)) if path else None
    topology = _choose_topology(options, saved).scaled(options.scale)
    if saved and assumed_costs(saved.topology) is not assumed_costs(topology):
        raise NimbleError(
            f"{path} was measured on {saved.topology}. Costs of the testbed and of real links do "
            "not carry over to each other. Give --topology one of the same kind."
        )
    names = options.workloads or [_DEFAULT_WORKLOAD]
    results = []
    for name, case in make_cases(names, topology, size_from_options(options)).items():
        steps = options.steps or case.num_file_steps or _DEFAULT_STEPS
        results.append(forecast(name, case, topology, steps, saved.costs if saved else None))
    if options.json:
        print(json.dumps(make_document(topology, "simulated", results), indent=2))
        return 0
    console = new_console()
    console.print(str(topology), *topology.notes, "Times are simulated, not measured.", sep="\n")
    if saved:
        console.print(f"Costs are from {path}, whose times were {saved.times_are}.")
    for figures in results:
        print_forecast(console, figures)
    return 0


def _choose_topology(options: argparse.Namespace, saved: CostsFile | None) -> Topology:
    """Return the first topology that there is, in the order that --topology's help gives."""
    if options.topology:
        return Topology.load(options.topology)
    for name in options.workloads:
        if name not in NAMED_CASES and is_recording(Path(name)):
            return read_recording(Path(name)).measured_topology()
    if saved:
        return saved.topology
    return Topology.load(os.environ.get("NIMBLE_TOPOLOGY") or "h100")
