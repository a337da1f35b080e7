"""nimble-moe bench"""

import argparse
import json
import os
import sys
from pathlib import Path

from nimble_moe.bench import headline
from nimble_moe.bench.cases import (
    NAMED,
    SIZES,
    USUAL,
    Size,
    entrants_for,
    make_cases,
    other_routes,
    sweep,
)
from nimble_moe.bench.predicted import predictions, show_predictions
from nimble_moe.bench.results import FORMAT_VERSION, Links, Race, document_of, new_console, show
from nimble_moe.cli.common import (
    add_size_options,
    add_topology_options,
    check_writable,
    is_rank,
    positive,
    relaunch,
    size_of,
    testbed_topology,
    unwritable,
)
from nimble_moe.errors import NimbleError
from nimble_moe.workloads.models import MODELS

_COSTS_FILE = Path("nimble-moe-bench.json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Alone, it starts ranks on the testbed. Under torchrun, it uses torchrun's."
    cases = f"any of {', '.join(NAMED)} (default: the first {len(USUAL)}), or a file"
    parser.add_argument("cases", nargs="*", metavar="CASE", help=cases)
    add_topology_options(parser)
    add_size_options(parser, Size())
    parser.add_argument("--steps", type=positive(int), help="timed steps (default: 5; on GPUs 100)")
    parser.add_argument(
        "--json",
        type=Path,
        metavar="FILE",
        help=f"write the figures here too (default for a model: {_COSTS_FILE})",
    )
    parser.add_argument(
        "--planner", action="store_true", help="time the planner beside an LP solver instead"
    )
    parser.add_argument(
        "--sweep", action="store_true", help="race many skews, sizes and changing patterns too"
    )
    parser.add_argument(
        "--sizes",
        action="store_true",
        help=f"race each case against direct alone, at {', '.join(map(str, SIZES))} MB",
    )
    parser.add_argument(
        "--small",
        action="store_true",
        help="race 4 KB a pair instead, on links that are not shaped",
    )
    parser.add_argument(
        "--headline",
        action="store_true",
        help="race the headline cases instead, and exit with 1 if one misses its goal",
    )


def main(options: argparse.Namespace) -> int:
    if options.planner:
        from nimble_moe.bench.planner_time import report

        report(new_console())
        return 0
    size = size_of(options)
    if options.headline:
        return _headline(options)
    if options.sizes and (options.small or options.sweep or set(options.cases) - NAMED.keys()):
        raise NimbleError("--sizes takes named cases, and no file, --small or --sweep.")
    if _names_a_model(options):
        options.json = options.json or _COSTS_FILE
    if is_rank():
        return _race(options, size)
    topology = testbed_topology(options)
    make_cases(options.cases, topology, size)  # to refuse once, and not on every rank
    check_writable(options.json)
    return relaunch(topology, options, shaped=not options.small)


def _names_a_model(options: argparse.Namespace) -> bool:
    return bool(MODELS.keys() & options.cases) and not (options.sizes or options.small)


def _headline(options: argparse.Namespace) -> int:
    if is_rank() or options.cases:
        raise NimbleError("--headline picks its own cases and starts its own ranks. Run it alone.")
    check_writable(options.json)
    documents = headline.run_headline_cases(options.steps)
    headline.show(new_console(), documents)
    if options.json:
        options.json.write_text(json.dumps({"version": FORMAT_VERSION, "heats": documents}) + "\n")
    return 0 if headline.all_are_met(documents) else 1


def _race(options: argparse.Namespace, size: Size) -> int:
    from nimble_moe.bench.deepep import time_deepep
    from nimble_moe.bench.job import join
    from nimble_moe.bench.measure_costs import measure_costs
    from nimble_moe.bench.race import race_sizes, run_race
    from nimble_moe.bench.small_calls import race_small

    # The testbed hands its ranks the topology that it built, already scaled.
    source = os.environ["NIMBLE_TOPOLOGY"] if "NIMBLE_TESTBED" in os.environ else options.topology
    with join(source) as job:
        if job.gather(unwritable(options.json))[0, 0]:
            raise NimbleError(f"Rank 0 cannot write {options.json}. Give --json another file.")
        cases, console = make_cases(options.cases, job.topology, size), new_console()
        if options.sweep:
            cases = (cases if options.cases else {}) | sweep(job.topology, size)
        steps = options.steps or (100 if job.links is Links.GPU else 5)
        console.quiet = job.rank > 0
        counted = "" if options.sizes else f", over {steps} steps"
        console.print(f"{job.topology}\nTimes are {job.links.value}{counted}.")
        if not (options.sizes or options.small):
            console.print("The rail baselines are routing policies on nimble-moe's own executor.")

        def progress(text: str) -> None:
            if job.rank == 0 and sys.stderr.isatty():
                print(f"\033[K{text}\r", end="", file=sys.stderr, flush=True)

        figures: list[dict] = []
        document = document_of(job.topology, job.links.value, figures)

        def save() -> None:
            if options.json and job.rank == 0:  # so that an interrupted run keeps its figures
                options.json.write_text(json.dumps(document, indent=2) + "\n")

        def keep(race: Race) -> dict:
            progress("")
            figures.append(race.to_dict() if job.rank == 0 else {})
            save()
            if job.rank == 0:
                show(console, figures[-1])
            return figures[-1]

        if options.small:
            figures.append(small := race_small(job, steps))
            save()
            console.print(f"\n{small['title']}: {small['over_direct']:.2f}x over the stock call")
            return 0
        measured = None
        if _names_a_model(options) and job.links is not Links.SIMULATED:
            measured = measure_costs(job)
            document["costs"] = measured.to_dict()
        for name, case in cases.items():
            if options.sizes:
                for race in race_sizes(job, name, size, options.steps, progress):
                    keep(race)
            elif measured and name in MODELS:
                entrants = entrants_for(case, job.source) | other_routes(job.source)
                kept = keep(run_race(job, name, case, steps, progress, entrants))
                kept["deepep"] = time_deepep(job, case, steps)
                if job.rank == 0:
                    kept["predicted"] = predictions(job.topology, case, entrants, measured)
                    show_predictions(console, kept)
                save()
            else:
                keep(run_race(job, name, case, steps, progress))
        if measured:
            console.print(f"\nThis machine's costs are in {options.json}, for `simulate --costs`.")
    return 0
