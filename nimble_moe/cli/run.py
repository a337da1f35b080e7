"""nimble-moe run"""

import argparse
import os
import runpy
import sys
from pathlib import Path

import nimble_moe.megatron
from nimble_moe.errors import NimbleError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", type=Path, help="such as Megatron's pretrain_gpt.py, unedited")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="the script's own, and ours")


def main(options: argparse.Namespace) -> int:
    if not options.script.is_file():
        raise NimbleError(f"There is no script {options.script}. Give the path of a Python file.")
    # As `python script` would have it, so that a checkout's own megatron is the one imported.
    sys.path[0], sys.argv = (
        str(options.script.resolve().parent),
        [str(options.script), *options.flags],
    )
    try:
        from megatron.training import arguments

        stock = arguments.add_megatron_arguments
    except (ImportError, AttributeError) as error:
        raise NimbleError(
            f"Megatron's argument parser cannot be loaded ({error}). Run a script in a Megatron-LM "
            "checkout, or call nimble_moe.megatron.enable() in your own."
        ) from error
    arguments.add_megatron_arguments = lambda parser: nimble_moe.megatron.add_arguments(
        stock(parser)
    )
    asked = any(flag.partition("=")[0] == "--moe-dispatcher" for flag in options.flags)
    if not asked and os.environ.get("RANK", "0") == "0":
        print("nimble-moe: off. Add --moe-dispatcher nimble to switch it on.", flush=True)
    runpy.run_path(sys.argv[0], run_name="__main__")
    return 0
