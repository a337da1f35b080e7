"""What the commands share: options for a topology, and starting themselves as ranks."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nimble_moe.bench.cases import Size
from nimble_moe.config import parse_setting
from nimble_moe.errors import NimbleError, shorten
from nimble_moe.topology import Topology
from nimble_moe.workloads.limits import read_at_most

MOST_COUNT = 1 << 20  # of tokens on a rank, of values in a token, or of steps
MOST_FACTOR = 10**7  # of megabytes, or of a scale
_MOST_JSON_BYTES = 64 << 20


def positive(kind: type, most: float | None = None) -> Callable[[str], float]:
    """An argparse type for an int or a float above 0."""
    limit = most or (MOST_COUNT if kind is int else MOST_FACTOR)

    def number(text: str) -> float:
        try:
            value = parse_setting("it", text, kind)
        except NimbleError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        if not 0 < value <= limit:
            raise argparse.ArgumentTypeError(
                f"{shorten(text)} is out of range. It must be above 0 and at most {limit:,}."
            )
        return value

    return number


def add_topology_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--topology",
        default=os.environ.get("NIMBLE_TOPOLOGY", ""),
        help="a preset or a JSON file (default: NIMBLE_TOPOLOGY, or else the preset testbed)",
    )
    parser.add_argument(
        "--scale", type=positive(float), default=1, help="multiply the testbed's link rates by this"
    )


def add_size_options(parser: argparse.ArgumentParser, defaults: Size) -> None:
    for name, kind, meaning in (
        ("megabytes", positive(float), "what a transfer's busiest rank sends or receives"),
        ("hot_share", positive(float, 1), "the share of each rank's data that goes to the hotspot"),
        ("tokens", positive(int), "tokens on the average rank"),
        ("hidden", positive(int), "the hidden size of those bf16 tokens"),
    ):
        default, flag = getattr(defaults, name), f"--{name.replace('_', '-')}"
        parser.add_argument(
            flag, type=kind, default=default, help=f"{meaning} (default: {default})"
        )


def size_of(options: argparse.Namespace) -> Size:
    return Size(*(getattr(options, name) for name in Size._fields))


def testbed_topology(options: argparse.Namespace) -> Topology:
    return Topology.load(options.topology or "testbed").scaled(options.scale)


def unwritable(path: Path | None) -> bool:
    if path is None:
        return False
    return path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)


def check_writable(path: Path | None) -> None:
    if unwritable(path):
        raise NimbleError(f"{path} cannot be written. Name a file in a folder that exists.")


def read_json(path: Path, remedy: str) -> Any:
    """What an earlier command wrote. An error ends with `remedy`."""
    try:
        return json.loads(read_at_most(path, _MOST_JSON_BYTES))
    except NimbleError as error:
        raise NimbleError(f"{path}: {error}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise NimbleError(f"{path} cannot be read ({error}). {remedy}") from None


def is_rank() -> bool:
    """Whether torchrun or the testbed started this process."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def relaunch(topology: Topology, options: argparse.Namespace, shaped: bool = True) -> int:
    """Run this same command as ranks: on the testbed if this machine allows it."""
    from nimble_kernels.warmup import warm_host_kernels
    from nimble_moe.bench import testbed
    from nimble_moe.dispatch.warmup import warm_up

    print("Compiling the planner and the kernels (the first time only)...", file=sys.stderr)
    warm_up()  # here, so that the ranks find them in the cache
    warm_host_kernels()
    print(f"Starting {topology.ranks} ranks...", file=sys.stderr)
    command = [sys.executable, "-m", "nimble_moe", *options.arguments]
    if not shaped:
        return testbed.run_on_loopback(topology, command, "unshaped")
    try:
        return testbed.run(topology, command)
    except testbed.TestbedUnavailable as error:
        print(f"{error}\nResults will be checked over loopback, and times simulated.", flush=True)
        return testbed.run_on_loopback(topology, command)
