"""`nimble-moe demo`: time a real expert layer with and without nimble-moe, and write a report."""

import argparse
import os
from pathlib import Path

from nimble_moe.cli.common import is_rank, positive, relaunch_as_ranks
from nimble_moe.topology import Topology


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to its parser."""
    parser.epilog = "It needs no GPU: it starts eight CPU ranks on the testbed's virtual links."
    parser.add_argument(
        "--tokens",
        type=positive(int),
        default=512,
        help="the tokens on each rank (default: %(default)s)",
    )
    parser.add_argument(
        "--report",
        type=Path,
        default="nimble-moe-demo.html",
        metavar="FILE",
        help="the HTML page to write (default: %(default)s)",
    )


def main(options: argparse.Namespace) -> int:
    """Start the ranks or, on a rank, run the demo. Return the exit code."""
    if not is_rank():
        return relaunch_as_ranks(Topology.load("testbed"), options)
    from nimble_moe.bench.demo import run_demo
    from nimble_moe.bench.job import join_job

    with join_job(os.environ.get("NIMBLE_TOPOLOGY", "")) as job:
        document = run_demo(job, options.tokens)
    if job.rank == 0:
        from nimble_moe.report.page import render_page

        try:
            options.report.write_text(render_page(document, "the demo"), "utf-8")
            print(f"\nThe same in pictures: {options.report}")
        except OSError as error:
            print(f"\nNo report was written ({error}). Name another file with --report.")
    return 0
