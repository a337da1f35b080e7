"""The `nimble-moe` command line.

Each command is a module of the same name, with `add_arguments(parser)` and `main(options)`. It
parses options and calls the folder that does the work. Only the module of the chosen command is
imported, and most modules import torch only once they need it, so that --help and errors are quick.

    common                              options, files and the start of ranks, for all commands
    topo, simulate, report, dashboard   run in one process, and start no ranks
    demo, bench, trial                  start themselves again as ranks, unless they are ranks
    doctor                              runs alone or under torchrun
    testbed, run                        run the user's own program
"""

import argparse
import errno
import io
import os
import select
import signal
import sys
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from nimble_moe import __version__
from nimble_moe.config import expand_path
from nimble_moe.errors import NimbleError, quoted, shorten_message

_COMMANDS = {
    "demo": "time a real expert layer with and without nimble-moe, on any Linux machine",
    "bench": "time nimble-moe against the stock all-to-all and other baselines",
    "trial": "show how a running job reacts to a slow, busy or lossy link, on the testbed",
    "topo": "show a machine's links, and save them as a topology file",
    "simulate": "predict the gain on any cluster, without GPUs",
    "doctor": "check the installation, the results and every link",
    "report": "make an HTML page from a recording or a benchmark",
    "dashboard": "create a W&B workspace for nimble-moe's metrics",
    "testbed": "run any command as ranks on one machine, on virtual links of limited rates",
    "run": "run an unedited Megatron script, with --moe-dispatcher nimble among its flags",
}
# Options that hold either a path or the name of a preset or a case, and so are not of type Path.
_PATH_OR_NAME_OPTIONS = ("topology", "source", "workloads", "cases")
_STDOUT = 1  # the file descriptor


class _Parser(argparse.ArgumentParser):
    """A parser whose errors shorten the overlong arguments that they quote."""

    def error(self, message: str) -> NoReturn:
        super().error(shorten_message(message))


def parse(arguments: list[str]) -> argparse.Namespace:
    """Parse a command line.

    Args:
        arguments: The words after the program's name.

    Returns:
        The command's options. They also hold its function as `main`, and the words as `arguments`.

    Raises:
        SystemExit: The arguments are invalid, or ask for --help or --version.
    """
    parser = _Parser(
        "nimble-moe",
        description="Mixture-of-Experts token dispatch over every NVLink and NIC.",
        epilog="`nimble-moe COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"nimble-moe {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=description)
        if arguments[:1] == [name]:
            module = import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(main=module.main, arguments=arguments)
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> int:
    """Run a command. An error that the user can fix is printed without a traceback.

    Args:
        arguments: The words after the program's name, or None to take them from `sys.argv`.

    Returns:
        The exit code: the command's own, 2 for bad input, 130 after Ctrl-C, or 141 if the program
        that read the output has ended, as `head` does.
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        try:
            return _run_command(parse(arguments))
        finally:
            if sys.stdout and not sys.stdout.closed:
                sys.stdout.flush()  # at Python's exit, an error could no longer be caught
    except BrokenPipeError:
        if not _stdout_has_no_reader():  # it was another pipe or a socket
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), _STDOUT)  # Python flushes once more as it exits
        return 128 + signal.SIGPIPE


def _stdout_has_no_reader() -> bool:
    poll = select.poll()
    poll.register(_STDOUT, select.POLLERR)
    return bool(poll.poll(0))


def _run_command(options: argparse.Namespace) -> int:
    # The user's own script keeps its standard output as it is, and its tracebacks.
    runs_users_script = options.arguments[0] == "run"
    if isinstance(sys.stdout, io.TextIOWrapper) and not runs_users_script:
        sys.stdout.reconfigure(errors="replace")  # an ASCII locale has no "×"
    try:
        _expand_paths(options)
        return options.main(options)
    except NimbleError as error:
        problem = str(error)
    except MemoryError:
        if runs_users_script:
            raise
        problem = "This machine ran out of memory. Use fewer tokens, steps or ranks."
    except OSError as error:
        if runs_users_script or error.errno != errno.ENAMETOOLONG:
            raise
        problem = f"The name {quoted(error.filename)} is too long for a file. Check the path."
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    print(f"nimble-moe: {problem}", file=sys.stderr)
    return 2


def _expand_paths(options: argparse.Namespace) -> None:
    """Expand ~ in all paths, since a shell leaves it alone in quotes and in --json=~/file."""
    for name, value in vars(options).items():
        if isinstance(value, Path):
            setattr(options, name, Path(expand_path("A path", str(value))))
        elif name in _PATH_OR_NAME_OPTIONS and isinstance(value, list):
            setattr(options, name, [expand_path("A path", item) for item in value])
        elif name in _PATH_OR_NAME_OPTIONS and value:
            setattr(options, name, expand_path("A path", value))
