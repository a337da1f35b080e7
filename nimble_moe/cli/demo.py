"""nimble-moe demo"""

import argparse
import os

from nimble_moe.cli.common import is_rank, positive, relaunch
from nimble_moe.topology import Topology


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tokens", type=positive(int), default=512, help="on each rank (default: %(default)s)"
    )


def main(options: argparse.Namespace) -> int:
    if not is_rank():
        return relaunch(Topology.load("testbed"), options)
    from nimble_moe.bench.demo import run_demo
    from nimble_moe.bench.job import join

    with join(os.environ.get("NIMBLE_TOPOLOGY", "")) as job:
        run_demo(job, options.tokens)
    return 0
