"""`nimble-moe bench`: time nimble-moe against its baselines."""

import argparse
import os
from contextlib import suppress
from pathlib import Path

from nimble_moe.bench import headline
from nimble_moe.bench.case import Size
from nimble_moe.bench.cases import (
    DEFAULT_CASES,
    NAMED_CASES,
    SIZES_IN_MB,
    check_topology,
    size_fields_of,
)
from nimble_moe.bench.formatting import new_console
from nimble_moe.bench.sources import make_case, open_source
from nimble_moe.cli.common import (
    add_size_options,
    add_testbed_options,
    check_writable,
    flag_of,
    given_options,
    is_rank,
    is_unwritable,
    load_testbed_topology,
    positive,
    relaunch_as_ranks,
    size_from_options,
    warn,
    warn_of_unused_options,
)
from nimble_moe.config import Config
from nimble_moe.errors import NimbleError
from nimble_moe.topology import Topology
from nimble_moe.workloads.models import MODELS

_DEFAULT_COSTS_FILE = Path("nimble-moe-bench.json")
# The benchmarks that choose their own traffic, and the only options that affect each.
_OPTIONS_OF_MODE = {
    "planner": (),
    "headline": ("steps", "json"),
    "small": ("topology", "steps", "json"),
}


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
        help="a model's config.json, a recording, a traffic file, or any of "
        f"{', '.join(NAMED_CASES)} (default: the first {len(DEFAULT_CASES)} of these)",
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

        _warn_of_options_unused_by("planner", options)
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
    _check_cases(options, topology)
    check_writable(options.json)
    return relaunch_as_ranks(topology, options, shaped=not options.small)


def _warn_of_options_unused_by(mode: str, options: argparse.Namespace) -> None:
    """Warn of the options that one of the benchmarks in _OPTIONS_OF_MODE does not take."""
    names = "steps", "json", *Size._fields, "sweep", "sizes", *_OPTIONS_OF_MODE
    given = {*given_options(options, *names)}
    if options.topology != os.environ.get("NIMBLE_TOPOLOGY", ""):
        given.add("topology")
    if options.scale != 1:
        given.add("scale")
    warn_of_unused_options(given - {mode, *_OPTIONS_OF_MODE[mode]}, flag_of(mode))
    if options.cases:
        warn(f"{flag_of(mode)} has its own traffic, so it does not run {', '.join(options.cases)}.")


def _check_cases(options: argparse.Namespace, topology: Topology) -> None:
    """Build each case that is named, and warn of the options and settings that it does not use."""
    check_topology(topology)
    size, given = size_from_options(options, Size()), given_options(options, *Size._fields)
    used_by = {
        name: make_case(open_source(name, given), topology, size, given).options_used
        for name in options.cases
    }
    if options.small:
        _warn_of_options_unused_by("small", options)
        return
    for name, used in used_by.items():
        if options.sizes:  # it builds the case again, with only the size changed
            used = size_fields_of(name) | {"megabytes", "tokens"}
        warn_of_unused_options(given.keys() - used, name)
    if options.sizes:
        warn_of_unused_options(given.keys() & {"megabytes", "tokens"}, "--sizes, which sets sizes")
    if Config().fp8:
        warn("NIMBLE_FP8 has no effect on a benchmark, whose rows must equal the stock path's.")


def _measures_costs(options: argparse.Namespace) -> bool:
    return bool(MODELS.keys() & options.cases) and not (options.sizes or options.small)


def _run_headline(options: argparse.Namespace) -> int:
    if is_rank() or options.cases:
        raise NimbleError(
            "--headline picks its own cases and starts its own ranks. Run it without a case, and "
            "not under torchrun."
        )
    _warn_of_options_unused_by("headline", options)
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
        size=size_from_options(options, Size()),
        given=given_options(options, *Size._fields),
        num_steps=options.steps,
        json_path=options.json,
        sweep=options.sweep,
        all_sizes=options.sizes,
        small_calls=options.small,
        measure_costs=_measures_costs(options),
    )
    # The testbed hands its ranks the topology that it built, already scaled.
    on_testbed = "NIMBLE_TESTBED" in os.environ
    source = os.environ["NIMBLE_TOPOLOGY"] if on_testbed else options.topology
    with join_job(source) as job:
        if job.gather(is_unwritable(options.json))[0, 0]:  # only rank 0 writes, but all must raise
            raise NimbleError(f"Rank 0 cannot write {options.json}. Give --json another file.")
        if job.rank == 0 and not on_testbed:  # there, the command that started the ranks did this
            if options.scale != 1:
                warn_of_unused_options(["scale"], "torchrun's ranks")
            with suppress(NimbleError):  # `run_suite` raises the same error, and on every rank
                _check_cases(options, job.topology)
        run_suite(job, suite)
