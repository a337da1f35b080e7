"""`nimble-moe testbed`: run any command as ranks, on virtual links of limited rates."""

import argparse

from nimble_moe.bench import testbed
from nimble_moe.cli.common import add_testbed_options, load_testbed_topology


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to its parser."""
    parser.epilog = (
        "For example: nimble-moe testbed --scale 0.5 -- python train.py. It needs Linux with "
        "unprivileged user namespaces, but no root and no GPU."
    )
    add_testbed_options(parser)
    parser.add_argument(
        "--fault",
        type=_parse_fault,
        action="append",
        default=[],
        metavar="LINK,NAME=NUMBER,...",
        help="degrade a link. With node0.nic1,rate=0.25,at=30, that NIC has a quarter of its rate "
        "from 30 s after the start. background=0.5 gives half of the link to another job, and "
        "loss=0.1 drops a tenth of its packets. With none of these three, the link is repaired. "
        "The option may be repeated",
    )
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        help="the program to run once for each GPU of the topology, with torchrun's variables and "
        "NIMBLE_TOPOLOGY set",
    )


def main(options: argparse.Namespace) -> int:
    """Run the ranks, and return the exit code of the first that failed, or 0."""
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    return testbed.run(load_testbed_topology(options), command, options.fault)


def _parse_fault(text: str) -> tuple[float, testbed.Fault]:
    """Parse a value of --fault into its time, in seconds after the start, and the fault."""
    link, *settings = text.split(",")
    try:
        numbers = {name: float(value) for name, value in (pair.split("=") for pair in settings)}
        seconds = numbers.pop("at", 0.0)
        return seconds, testbed.Fault(link, **numbers)
    except (TypeError, ValueError):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a valid fault. After the link, set any of rate, background, loss "
            "and at, as in node0.nic1,rate=0.25,at=30."
        ) from None
