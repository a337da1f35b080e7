"""`nimble-moe trial`: show how a running job reacts to a slow, busy or lossy link."""

import argparse
import json
import os
from pathlib import Path

from nimble_moe.bench.case import Size
from nimble_moe.bench.job import join_job
from nimble_moe.bench.results import Links
from nimble_moe.bench.trials import TRIALS
from nimble_moe.cli.common import check_writable, is_rank, positive, relaunch_as_ranks
from nimble_moe.errors import NimbleError
from nimble_moe.topology import Topology


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to its parser."""
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    summaries = (f"  {name:14}{trial.summary}" for name, trial in TRIALS.items())
    parser.epilog = "\n".join(["trials:", *summaries])
    parser.add_argument("trial", choices=TRIALS, metavar="TRIAL", help="one of the trials below")
    parser.add_argument(
        "--megabytes",
        type=positive(float),
        default=8,
        help="what the busiest rank sends or receives in a step (default: %(default)s)",
    )
    parser.add_argument(
        "--steps", type=positive(int), help="timed steps (default: 20 to 500, by the trial)"
    )
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="also save the results in this file"
    )


def main(options: argparse.Namespace) -> int:
    """Start the ranks or, on a rank, run the trial. Return the exit code."""
    check_writable(options.json)
    trial = TRIALS[options.trial]
    if options.steps and options.steps < trial.min_steps:
        raise NimbleError(f"The trial {options.trial} needs --steps {trial.min_steps} or more.")
    if not is_rank():
        return relaunch_as_ranks(Topology.load("testbed"), options)
    with join_job(os.environ.get("NIMBLE_TOPOLOGY", "")) as job:
        if job.links is not Links.TESTBED:
            raise NimbleError(
                "Trials change links, so they need the shaped testbed. Run this command without "
                "torchrun, on a machine that allows the testbed."
            )
        figures = trial.run(job, Size(options.megabytes), options.steps)
    if job.rank == 0:
        print(f"{options.trial}, {job.links.value}:\n {trial.describe(figures)}")
        if options.json:
            document = {"times_are": job.links.value, "trial": options.trial} | figures
            options.json.write_text(json.dumps(document, indent=2) + "\n")
    return 0
