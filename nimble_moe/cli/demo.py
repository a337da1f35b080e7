"""nimble-moe demo"""

import argparse
import os
from pathlib import Path

from nimble_moe.cli.common import is_rank, positive, relaunch
from nimble_moe.topology import Topology


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tokens", type=positive(int), default=512, help="on each rank (default: %(default)s)"
    )
    parser.add_argument(
        "--report", type=Path, default="nimble-moe-demo.html", help="(default: %(default)s)"
    )


def main(options: argparse.Namespace) -> int:
    if not is_rank():
        return relaunch(Topology.load("testbed"), options)
    from nimble_moe.bench.demo import run_demo
    from nimble_moe.bench.job import join

    with join(os.environ.get("NIMBLE_TOPOLOGY", "")) as job:
        document = run_demo(job, options.tokens)
    if job.rank == 0:
        from nimble_moe.report.page import page

        try:
            options.report.write_text(page(document, "the demo"), "utf-8")
            print(f"\nThe same in pictures: {options.report}")
        except OSError as error:
            print(f"\nNo report was written ({error}). Name another file with --report.")
    return 0
