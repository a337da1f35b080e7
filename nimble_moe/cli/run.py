"""`nimble-moe run`: run an unedited Megatron script, with nimble-moe's flags in its parser."""

import argparse
import os
import runpy
import sys
from pathlib import Path

import nimble_moe.megatron
from nimble_moe.errors import NimbleError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to its parser."""
    parser.epilog = (
        "For example: torchrun ... -m nimble_moe run pretrain_gpt.py ... --moe-dispatcher nimble"
    )
    parser.add_argument("script", type=Path, help="a script such as Megatron's pretrain_gpt.py")
    parser.add_argument(
        "flags",
        nargs=argparse.REMAINDER,
        help="the script's flags, with --moe-dispatcher nimble and any --nimble-* settings",
    )


def main(options: argparse.Namespace) -> int:
    """Run the script in this process, as `python script` would. Return the exit code."""
    if not options.script.is_file():
        raise NimbleError(f"There is no script {options.script}. Give the path of a Python file.")
    # The script's folder comes first, so that the megatron of its own checkout is imported.
    sys.path[0] = str(options.script.resolve().parent)
    sys.argv = [str(options.script), *options.flags]
    _extend_megatrons_parser()
    has_flag = any(flag.partition("=")[0] == "--moe-dispatcher" for flag in options.flags)
    if not has_flag and os.environ.get("RANK", "0") == "0":
        print("nimble-moe: off. Add --moe-dispatcher nimble to switch it on.", flush=True)
    runpy.run_path(sys.argv[0], run_name="__main__")
    return 0


def _extend_megatrons_parser() -> None:
    """Make Megatron add nimble-moe's flags whenever it adds its own to a parser."""
    try:
        from megatron.training import arguments

        add_stock_arguments = arguments.add_megatron_arguments
    except (ImportError, AttributeError) as error:
        raise NimbleError(
            f"Megatron's argument parser cannot be loaded ({error}). Run a script in a Megatron-LM "
            "checkout, or call nimble_moe.megatron.enable() in your own script."
        ) from error
    arguments.add_megatron_arguments = lambda parser: nimble_moe.megatron.add_arguments(
        add_stock_arguments(parser)
    )
