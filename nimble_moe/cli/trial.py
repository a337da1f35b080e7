"""nimble-moe trial"""

import argparse
import json
import os
from pathlib import Path

from nimble_moe.bench.cases import Size
from nimble_moe.bench.results import Links
from nimble_moe.bench.trials import TRIALS
from nimble_moe.cli.common import check_writable, is_rank, positive, relaunch
from nimble_moe.errors import NimbleError
from nimble_moe.topology import Topology


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trial", choices=TRIALS, help="each is a job of its own")
    parser.add_argument(
        "--megabytes", type=positive(float), default=8, help="on the busiest rank (default: 8)"
    )
    parser.add_argument("--steps", type=positive(int), help="timed steps (default: the trial's)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")


def main(options: argparse.Namespace) -> int:
    check_writable(options.json)
    if not is_rank():
        return relaunch(Topology.load("testbed"), options)
    from nimble_moe.bench.job import join

    with join(os.environ.get("NIMBLE_TOPOLOGY", "")) as job:
        if job.links is not Links.TESTBED:
            raise NimbleError("Trials change links, so they need the testbed. Run this alone.")
        trial = TRIALS[options.trial]
        figures = trial.run(job, Size(options.megabytes), options.steps)
    if job.rank == 0:
        print(f"{options.trial}, {job.links.value}:\n {trial.tell(figures)}")
        if options.json:
            document = {"times_are": job.links.value, "trial": options.trial} | figures
            options.json.write_text(json.dumps(document, indent=2) + "\n")
    return 0
