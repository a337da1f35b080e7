"""`nimble-moe bench`: time nimble-moe against its baselines."""

import argparse
import os
from pathlib import Path

from nimble_moe.bench import headline
from nimble_moe.bench.case import Size
from nimble_moe.bench.cases import DEFAULT_CASES, NAMED_CASES, SIZES_IN_MB, make_cases
from nimble_moe.bench.formatting import new_console
from nimble_moe.cli.common import (
    add_size_options,
    add_testbed_options,
    check_writable,
    is_rank,
    is_unwritable,
    load_testbed_topology,
    positive,
    relaunch_as_ranks,
    size_from_options,
)
from nimble_moe.errors import NimbleError
from nimble_moe.workloads.models import MODELS

_DEFAULT_COSTS_FILE = Path("nimble-moe-bench.json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to its parser."""
    parser.epilog = (
        "Run by itself, it starts its own ranks on the testbed. Under torchrun it measures "
        "torchrun's ranks, and discovers their topology unless one is named. A model's name also "
        "measures the cluster's costs, for `nimble-moe simulate --costs`. In the tables, direct is "
        "the stock all-to-all, and the LP bound is the least time that the busiest link can need."
    )
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="CASE",
        help=f"a recording, a traffic file, or any of {', '.join(NAMED_CASES)} "
        f"(default: the first {len(DEFAULT_CASES)} of these)",
    )
    add_testbed_options(parser)
    add_size_options(parser, Size())
    parser.add_argument(
        "--steps", type=positive(int), help="timed steps of each case (default: 5, or 100 on GPUs)"
    )
    parser.add_argument(
        "--json",
        type=Path,
        metavar="FILE",
        help=f"also save the results in this file (default for a model: {_DEFAULT_COSTS_FILE})",
    )
    modes = parser.add_argument_group("other benchmarks")
    for flag, meaning in {
        "--planner": "time the planner beside an LP solver, and run no case",
        "--sweep": "run hotspots of many skews and sizes, and traffic that changes in every step",
        "--sizes": f"time each case against direct only, at {', '.join(map(str, SIZES_IN_MB))} MB",
        "--small": "time tiny calls, of 4 KB for each pair of ranks, on links that are not shaped",
        "--headline": "run the cases that have goals, and exit with 1 if a goal is missed",
    }.items():
        modes.add_argument(flag, action="store_true", help=meaning)


def main(options: argparse.Namespace) -> int:
    """Run the benchmark that the options ask for, and return the exit code."""
    if options.planner:
        from nimble_moe.bench.planner_time import benchmark_planner

        benchmark_planner(new_console())
        return 0
    if options.headline:
        return _run_headline(options)
    if options.sizes and (
        options.small or options.sweep or set(options.cases) - NAMED_CASES.keys()
    ):
        raise NimbleError("--sizes takes named cases only. Leave out files, --small and --sweep.")
    if _measures_costs(options):
        options.json = options.json or _DEFAULT_COSTS_FILE
    if is_rank():
        _run_as_rank(options)
        return 0
    topology = load_testbed_topology(options)
    # Bad options are refused once here, and not by every rank.
    make_cases(options.cases, topology, size_from_options(options))
    check_writable(options.json)
    return relaunch_as_ranks(topology, options, shaped=not options.small)


def _measures_costs(options: argparse.Namespace) -> bool:
    return bool(MODELS.keys() & options.cases) and not (options.sizes or options.small)


def _run_headline(options: argparse.Namespace) -> int:
    if is_rank() or options.cases:
        raise NimbleError(
            "--headline picks its own cases and starts its own ranks. Run it without a case, and "
            "not under torchrun."
        )
    check_writable(options.json)
    documents = headline.run_headline_cases(options.steps)
    headline.print_headline(new_console(), documents)
    if options.json:
        headline.save_headline(options.json, documents)
    return 0 if headline.meets_all_goals(documents) else 1


def _run_as_rank(options: argparse.Namespace) -> None:
    from nimble_moe.bench.job import join_job
    from nimble_moe.bench.suite import SuiteOptions, run_suite

    suite = SuiteOptions(
        case_names=options.cases,
        size=size_from_options(options),
        num_steps=options.steps,
        json_path=options.json,
        sweep=options.sweep,
        all_sizes=options.sizes,
        small_calls=options.small,
        measure_costs=_measures_costs(options),
    )
    # The testbed hands its ranks the topology that it built, already scaled.
    source = os.environ["NIMBLE_TOPOLOGY"] if "NIMBLE_TESTBED" in os.environ else options.topology
    with join_job(source) as job:
        if job.gather(is_unwritable(options.json))[0, 0]:  # only rank 0 writes, but all must raise
            raise NimbleError(f"Rank 0 cannot write {options.json}. Give --json another file.")
        run_suite(job, suite)
