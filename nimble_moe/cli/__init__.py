"""The `nimble-moe` command. Each subcommand is a module with `add_arguments` and `main`."""

import argparse
import signal
import sys
from importlib import import_module

from nimble_moe import __version__
from nimble_moe.errors import NimbleError

_COMMANDS = {
    "demo": "watch a real model's token traffic go faster, with the same results",
    "bench": "race nimble-moe against its baselines",
    "trial": "slow, load or damage a link under a running job, on the testbed",
    "topo": "show a machine's links, and save them as a topology file",
    "simulate": "predict the gain on any cluster, without GPUs",
    "doctor": "check the installation, the results and every link",
    "report": "one HTML page from a recording or a benchmark",
    "dashboard": "create a W&B workspace for nimble-moe's metrics",
    "testbed": "run any command as ranks on shaped links",
    "run": "run a Megatron script with --moe-dispatcher nimble among its flags",
}


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "nimble-moe", description="Mixture-of-Experts token dispatch over every NVLink and NIC."
    )
    parser.add_argument("--version", action="version", version=f"nimble-moe {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if arguments[:1] == [name]:  # the others' imports are not worth waiting for
            module = import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(main=module.main, arguments=arguments)
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> int:
    options = parse(sys.argv[1:] if arguments is None else arguments)
    try:
        return options.main(options)
    except NimbleError as error:
        print(f"nimble-moe: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
