"""nimble-moe testbed"""

import argparse

from nimble_moe.bench import testbed
from nimble_moe.cli.common import add_topology_options, testbed_topology


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_topology_options(parser)
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        help="runs once for each GPU, with torchrun's variables and NIMBLE_TOPOLOGY set",
    )


def main(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    return testbed.run(testbed_topology(options), command)
