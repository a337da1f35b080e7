"""The `nimble-moe` command. Each subcommand is a module with `add_arguments` and `main`."""

import argparse
import errno
import io
import signal
import sys
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from nimble_moe import __version__
from nimble_moe.config import expand_path
from nimble_moe.errors import NimbleError, quoted, readable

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
_MAY_BE_PATHS = ("topology", "source", "workloads", "cases")  # or presets' and cases' names


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(readable(message))


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = _Parser(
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


def _expand_paths(options: argparse.Namespace) -> None:
    """A shell leaves ~ alone in quotes, and in --json=~/file."""
    for name, value in vars(options).items():
        if isinstance(value, Path):
            setattr(options, name, Path(expand_path("A path", str(value))))
        elif name in _MAY_BE_PATHS and isinstance(value, list):
            setattr(options, name, [expand_path("A path", each) for each in value])
        elif name in _MAY_BE_PATHS and value:
            setattr(options, name, expand_path("A path", value))


def main(arguments: list[str] | None = None) -> int:
    options = parse(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper) and options.arguments[0] != "run":
        sys.stdout.reconfigure(errors="replace")  # an ASCII locale has no "×"
    try:
        _expand_paths(options)
        return options.main(options)
    except NimbleError as error:
        problem = str(error)
    except MemoryError:
        if options.arguments[0] == "run":  # the user's own script, whose traceback they need
            raise
        problem = "This machine ran out of memory. Use fewer tokens, steps or ranks."
    except OSError as error:
        if options.arguments[0] == "run" or error.errno != errno.ENAMETOOLONG:
            raise
        problem = f"The name {quoted(error.filename)} is too long for a file. Check the path."
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    print(f"nimble-moe: {problem}", file=sys.stderr)
    return 2
