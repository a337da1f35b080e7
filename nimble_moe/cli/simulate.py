"""`nimble-moe simulate`: predict the gain on any cluster, without GPUs."""

import argparse
import json
import math
import os
from pathlib import Path

from nimble_moe.bench.case import Case, Size
from nimble_moe.bench.cases import NAMED_CASES
from nimble_moe.bench.costs_file import COSTS_FILE_REMEDY, CostsFile
from nimble_moe.bench.forecast import assumed_costs, forecast, print_forecast
from nimble_moe.bench.formatting import new_console
from nimble_moe.bench.lending_forecast import forecast_lending, print_lending
from nimble_moe.bench.results import Figures, make_document
from nimble_moe.bench.sources import Given, Source, make_case, open_source
from nimble_moe.bench.verdict import make_verdict, print_verdict
from nimble_moe.cli.common import (
    add_size_options,
    given_options,
    positive,
    read_json,
    size_from_options,
    warn,
    warn_of_unused_options,
)
from nimble_moe.config import SETTINGS, Config
from nimble_moe.errors import NimbleError
from nimble_moe.topology import Topology
from nimble_moe.topology.presets import PRESETS
from nimble_moe.workloads.models import Model
from nimble_moe.workloads.recording import read_recording

_DEFAULT_WORKLOAD = "hot-experts"
_DEFAULT_STEPS = 3
_DEFAULT_SKEW = 2.0  # Granite's real routing has 1.5 to 2.8 on 8 to 32 GPUs
_DEFAULT_SIZE = Size(megabytes=512, tokens=4096, hidden=7168)
# The fields of Config that the simulator follows, besides the topology.
_DISPATCH_SETTINGS = ("mode", "fp8", "nvlink", "spare_experts", "matmul_tflops")
_ROUTE_SETTINGS = ("routes", "rounds", "min_bytes", "hysteresis", "relay_memory", "guard")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to its parser."""
    parser.epilog = (
        "For example: nimble-moe simulate config.json --topology h100:4. A model ends in a verdict "
        "on forward and backward. In the tables, direct is the stock all-to-all. The two rail "
        "baselines are fixed routing policies, like NCCL's and DeepEP's. The best static policy is "
        "the fastest of these three."
    )
    parser.add_argument(
        "workloads",
        nargs="*",
        metavar="WORKLOAD",
        help="a Hugging Face model's config.json or folder, a recording, a CSV or NumPy file with "
        f"a matrix of bytes, or any of {', '.join(NAMED_CASES)} (default: the model that --experts "
        f"and --top-k describe, or else {_DEFAULT_WORKLOAD})",
    )
    parser.add_argument(
        "--topology",
        default="",
        help="a preset or a topology file; h100:4 means four nodes of the preset h100 (default: "
        "the recording's, then that of --costs, then NIMBLE_TOPOLOGY, or else h100)",
    )
    parser.add_argument(
        "--ep",
        type=positive(int),
        help="the GPUs in one expert-parallel group, to which a recording is scaled (default: all "
        "GPUs, or for a model the most that divide both the GPUs and the experts)",
    )
    parser.add_argument(
        "--experts", type=positive(int), help="a model's routed experts, in place of its own number"
    )
    parser.add_argument(
        "--top-k", type=positive(int), help="the experts that each of a model's tokens chooses"
    )
    parser.add_argument(
        "--expert-width",
        type=positive(int),
        help="the inner size of a gated expert, by which lending is judged (default: the model's, "
        "or else half of the hidden size)",
    )
    parser.add_argument(
        "--skew",
        type=positive(float),
        help="the busiest GPU's rows over the mean, for a model's prediction of lending (default: "
        f"{_DEFAULT_SKEW:g})",
    )
    parser.add_argument(
        "--scale", type=positive(float), default=1, help="multiply all link rates by this factor"
    )
    add_size_options(parser, _DEFAULT_SIZE)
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
    if options.skew and options.skew < 1:
        raise NimbleError(
            f"--skew is {options.skew:g}, but no busiest GPU is under the mean. Give 1 or more."
        )
    path = options.costs
    saved = CostsFile.from_document(read_json(path, COSTS_FILE_REMEDY), str(path)) if path else None
    given = given_options(options, *Size._fields, "experts", "top_k")
    size = size_from_options(options, _DEFAULT_SIZE)
    sources = _open_sources(options.workloads, given, size)
    topology = _choose_topology(options, sources, saved).scaled(options.scale)
    if saved and assumed_costs(saved.topology) is not assumed_costs(topology):
        raise NimbleError(
            f"{path} was measured on {saved.topology}. Costs of the testbed and of real links do "
            "not carry over to each other. Give --topology one of the same kind."
        )
    groups = [_choose_group(source, topology, options.ep) for source in sources]
    cases = [
        make_case(source, group, size, given, regroup=bool(options.ep))
        for source, group in zip(sources, groups, strict=True)
    ]
    for source, (_, options_used) in zip(sources, cases, strict=True):
        warn_of_unused_options(given.keys() - options_used, source.name)

    results = []
    costs = saved.costs if saved else None
    for source, group, (case, _) in zip(sources, groups, cases, strict=True):
        steps = options.steps or case.num_file_steps or _DEFAULT_STEPS
        figures = forecast(source.name, case, group, steps, costs)
        figures["ranks"] = group.ranks
        if source.model:
            figures["verdict"] = make_verdict(source.model, case, group, steps, costs)
            case, steps = (
                _skewed_case(source.model, group, figures["verdict"]["tokens"], options),
                1,
            )
        width = options.expert_width or source.expert_width
        figures["lending"] = forecast_lending(case, group, steps, width, costs)
        unused = ["skew"] * (not source.model) + ["expert_width"] * (not figures["lending"])
        warn_of_unused_options(given_options(options, *unused).keys(), source.name)
        results.append(figures)
    settings = _settings_in_effect(has_dispatch=any(map(_has_dispatch, results)))

    if options.json:
        document = make_document(topology, "simulated", results) | {"settings": settings}
        print(json.dumps(document, indent=2))
        return 0
    console = new_console()
    console.print(str(topology), *topology.notes, "Times are simulated, not measured.", sep="\n")
    if saved:
        console.print(f"Costs are from {path}, whose times were {saved.times_are}.")
    for variable, value in settings.items():
        console.print(f"nimble-moe runs with {variable}={value}.")
    for figures in results:
        print_forecast(console, figures)
        if figures["ranks"] < topology.ranks:
            console.print(
                f" The group is the first {figures['ranks']} of the {topology.ranks} GPUs. --ep "
                "sets its size."
            )
        if figures["lending"]:
            print_lending(
                console,
                figures["lending"],
                "skewed routing" if "verdict" in figures else "this routing",
            )
        if "verdict" in figures:
            print_verdict(console, figures["verdict"])
    return 0


def _open_sources(names: list[str], given: Given, size: Size) -> list[Source]:
    """Read the workloads. With none, the options may describe a model."""
    if names or not given.keys() & {"experts", "top_k"}:
        return [open_source(name, given) for name in dict.fromkeys(names or [_DEFAULT_WORKLOAD])]
    if not given.keys() >= {"experts", "top_k"}:
        raise NimbleError(
            "A model needs both --experts and --top-k. Add the other, or give a config.json."
        )
    model = Model("Your model", size.hidden, int(given["experts"]), int(given["top_k"]))
    model.check()
    return [Source("model", model)]


def _skewed_case(model: Model, group: Topology, tokens: int, options: argparse.Namespace) -> Case:
    """A model's own case is balanced, and so would leave nothing to lend."""
    routing = model.skewed_routing(0, group.ranks, tokens, options.skew or _DEFAULT_SKEW)
    return Case(model.title, 2 * model.hidden, lambda step: routing)


def _choose_topology(
    options: argparse.Namespace, sources: list[Source], saved: CostsFile | None
) -> Topology:
    """Return the first topology that there is, in the order that --topology's help gives."""
    if not options.topology:
        for source in sources:
            if source.is_recording:
                return read_recording(Path(source.name)).measured_topology()
        if saved:
            return saved.topology
    name = options.topology or os.environ.get("NIMBLE_TOPOLOGY") or "h100"
    topology = Topology.load(name)
    if name in PRESETS and (options.ep or 0) > topology.ranks:  # it names no number of nodes
        return Topology.load(f"{name}:{math.ceil(options.ep / topology.gpus_per_node)}")
    return topology


def _choose_group(source: Source, topology: Topology, ep: int | None) -> Topology:
    """Return the GPUs that exchange a workload's traffic, which are the topology's first."""
    experts = source.model.experts if source.model else 0
    ranks = ep or math.gcd(experts, topology.ranks)
    if ranks > topology.ranks:
        raise NimbleError(
            f"--ep is {ranks}, but the topology has only {topology.ranks} GPUs. Give --topology a "
            f"larger one, such as h100:{math.ceil(ranks / 8)}."
        )
    if ep == 1:
        raise NimbleError("With --ep 1 no token leaves its GPU, so there is nothing to speed up.")
    if experts % ranks or ranks == 1 < topology.ranks:
        sizes = [str(size) for size in range(2, topology.ranks + 1) if experts % size == 0]
        remedy = f"Give --ep one of: {', '.join(sizes)}." if sizes else "Use a larger topology."
        raise NimbleError(
            f"{ep or topology.ranks} GPUs cannot share the {experts} experts of {source.name} "
            f"equally. {remedy}"
        )
    return topology.of_ranks(range(ranks))


def _has_dispatch(figures: Figures) -> bool:
    return bool(figures["pictures"]["experts"])


def _settings_in_effect(has_dispatch: bool) -> dict[str, object]:
    """Return the NIMBLE_* variables that shaped the predictions, and warn of the others."""
    config, in_effect = Config(), {}
    for name, setting in SETTINGS.items():
        value = getattr(config, name)
        if value == setting.default or name == "topology":
            continue
        if name in _ROUTE_SETTINGS or (name in _DISPATCH_SETTINGS and has_dispatch):
            in_effect[setting.variable] = value
        else:
            warn(f"{setting.variable} has no effect on this simulation.")
    return in_effect
