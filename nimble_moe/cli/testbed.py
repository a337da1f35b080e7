"""nimble-moe testbed"""

import argparse

from nimble_moe.bench import testbed
from nimble_moe.cli.common import add_topology_options, testbed_topology


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_topology_options(parser)
    parser.add_argument(
        "--fault",
        type=_fault,
        action="append",
        default=[],
        metavar="LINK,NAME=NUMBER,...",
        help="such as node0.nic1,rate=0.25,at=30: from 30 s on, that NIC has a quarter of its "
        "rate. Other shares are background and loss; with none, the link heals",
    )
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        help="runs once for each GPU, with torchrun's variables and NIMBLE_TOPOLOGY set",
    )


def _fault(text: str) -> tuple[float, testbed.Fault]:
    link, *settings = text.split(",")
    try:
        shares = {name: float(value) for name, value in (each.split("=") for each in settings)}
        return shares.pop("at", 0.0), testbed.Fault(link, **shares)
    except (TypeError, ValueError):
        raise argparse.ArgumentTypeError(
            f"{text!r} is no fault. After the link, set any of rate, background, loss and at."
        ) from None


def main(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    return testbed.run(testbed_topology(options), command, options.fault)
