"""nimble-moe bench"""

import argparse
import json
import os
import sys
from pathlib import Path

from nimble_moe.bench import headline
from nimble_moe.bench.cases import NAMED, USUAL, Size, make_cases, sweep
from nimble_moe.bench.results import FORMAT_VERSION, Links, document_of, new_console, show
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Alone, it starts ranks on the testbed. Under torchrun, it uses torchrun's."
    cases = f"any of {', '.join(NAMED)} (default: the first {len(USUAL)}), or a file"
    parser.add_argument("cases", nargs="*", metavar="CASE", help=cases)
    add_topology_options(parser)
    add_size_options(parser, Size())
    parser.add_argument("--steps", type=positive(int), help="timed steps (default: 5; on GPUs 100)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")
    parser.add_argument(
        "--planner", action="store_true", help="time the planner beside an LP solver instead"
    )
    parser.add_argument(
        "--sweep", action="store_true", help="race many skews, sizes and changing patterns too"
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
        from nimble_moe.bench.planner import report

        report(new_console())
        return 0
    size = size_of(options)
    if options.headline:
        return _headline(options)
    if is_rank():
        return _race(options, size)
    topology = testbed_topology(options)
    make_cases(options.cases, topology, size)  # to refuse once, and not on every rank
    check_writable(options.json)
    return relaunch(topology, options, shaped=not options.small)


def _headline(options: argparse.Namespace) -> int:
    if is_rank() or options.cases:
        raise NimbleError("--headline picks its own cases and starts its own ranks. Run it alone.")
    check_writable(options.json)
    documents = headline.run_heats(options.steps)
    headline.show(new_console(), documents)
    if options.json:
        options.json.write_text(json.dumps({"version": FORMAT_VERSION, "heats": documents}) + "\n")
    return 0 if headline.all_are_met(documents) else 1


def _race(options: argparse.Namespace, size: Size) -> int:
    from nimble_moe.bench.job import join
    from nimble_moe.bench.race import run_race
    from nimble_moe.bench.small import race_small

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
        console.print(f"{job.topology}\nTimes are {job.links.value}, over {steps} steps.")
        console.print("The two rail baselines are routing policies on nimble-moe's own executor.")

        def progress(text: str) -> None:
            if job.rank == 0 and sys.stderr.isatty():
                print(f"\033[K{text}\r", end="", file=sys.stderr, flush=True)

        figures: list[dict] = []
        document = document_of(job.topology, job.links.value, figures)

        def keep(case: dict) -> None:
            figures.append(case)
            if options.json and job.rank == 0:  # so that an interrupted run keeps its figures
                options.json.write_text(json.dumps(document, indent=2) + "\n")

        if options.small:
            keep(small := race_small(job, steps))
            console.print(f"\n{small['title']}: {small['over_direct']:.2f}x over the stock call")
        for name, case in {}.items() if options.small else cases.items():
            race = run_race(job, name, case, steps, progress)
            progress("")
            if job.rank == 0:
                keep(race.to_dict())
                show(console, figures[-1])
    return 0
