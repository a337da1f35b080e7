"""What several commands share: options, checks of files, and starting themselves again as ranks."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from nimble_moe.bench.case import Size
from nimble_moe.config import parse_setting
from nimble_moe.errors import NimbleError, shorten
from nimble_moe.topology import Topology
from nimble_moe.workloads.limits import read_at_most

_MAX_INT = 1 << 20  # tokens on a rank, values in a token, or steps
_MAX_FLOAT = 10**7  # megabytes, or a scale
_MAX_JSON_BYTES = 64 << 20


def positive(kind: type, maximum: float | None = None) -> Callable[[str], float]:
    """Return an argparse type for an int or a float that is above 0, and not absurdly large."""
    upper_limit = maximum or (_MAX_INT if kind is int else _MAX_FLOAT)

    def number(text: str) -> float:
        try:
            value = parse_setting("the value", text, kind)
        except NimbleError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        if not 0 < value <= upper_limit:
            raise argparse.ArgumentTypeError(
                f"{shorten(text)} is out of range. It must be above 0 and at most {upper_limit:,}."
            )
        return value

    return number


def add_testbed_options(parser: argparse.ArgumentParser) -> None:
    """Add --topology and --scale, which `load_testbed_topology` reads."""
    parser.add_argument(
        "--topology",
        default=os.environ.get("NIMBLE_TOPOLOGY", ""),
        help="a preset or a topology file; `nimble-moe topo --help` lists the presets "
        "(default: NIMBLE_TOPOLOGY, or else the preset testbed)",
    )
    parser.add_argument(
        "--scale",
        type=positive(float),
        default=1,
        help="multiply the rates of the testbed's links by this factor",
    )


def load_testbed_topology(options: argparse.Namespace) -> Topology:
    """Return the topology that the testbed should build."""
    return Topology.load(options.topology or "testbed").scaled(options.scale)


def add_size_options(parser: argparse.ArgumentParser, defaults: Size) -> None:
    """Add a flag for each field of Size, which `size_from_options` reads."""
    for name, kind, meaning in (
        ("megabytes", positive(float), "what the busiest rank of an all-to-all sends or receives"),
        ("hot_share", positive(float, 1), "the fraction of each rank's data that a hotspot gets"),
        ("tokens", positive(int), "the tokens on the average rank of a dispatch"),
        ("hidden", positive(int), "the hidden size of the bf16 tokens"),
    ):
        own = "" if name == "hot_share" else ", unless the workload has its own"
        default = getattr(defaults, name)
        parser.add_argument(flag_of(name), type=kind, help=f"{meaning} (default: {default}{own})")


def size_from_options(options: argparse.Namespace, defaults: Size) -> Size:
    """Return the size that the flags of `add_size_options` ask for."""
    return defaults._replace(**given_options(options, *Size._fields))


def given_options(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return those of the named options that the user gave. None of them may have a default."""
    return {name: value for name in names if (value := getattr(options, name))}


def flag_of(name: str) -> str:
    """Return the flag that sets an option: "--top-k" for "top_k"."""
    return f"--{name.replace('_', '-')}"


def warn(message: str) -> None:
    """Print a warning on the standard error, which keeps it out of a command's JSON."""
    print(f"nimble-moe: warning: {message}", file=sys.stderr)


def warn_of_unused_options(names: Iterable[str], target: str) -> None:
    """Warn that options have no effect on `target`, if there are any."""
    if flags := sorted(map(flag_of, names)):
        warn(f"{', '.join(flags)} {'has' if len(flags) == 1 else 'have'} no effect on {target}.")


def is_unwritable(path: Path | None) -> bool:
    """Return whether an output file was named, and can be neither created nor replaced."""
    if path is None:
        return False
    return path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)


def check_writable(path: Path | None) -> None:
    """Raise a NimbleError now, and not after a long run, if an output file cannot be written."""
    if is_unwritable(path):
        raise NimbleError(
            f"{path} cannot be written. Name a file in a folder that exists and is writable."
        )


def read_json(path: Path, remedy: str) -> Any:
    """Read what an earlier command wrote. If it is not JSON, the NimbleError ends with `remedy`."""
    try:
        return json.loads(read_at_most(path, _MAX_JSON_BYTES, remedy))
    except NimbleError as error:
        raise NimbleError(f"{path}: {error}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise NimbleError(f"{path} cannot be read ({error}). {remedy}") from None


def is_rank() -> bool:
    """Return whether torchrun or the testbed started this process."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def relaunch_as_ranks(topology: Topology, options: argparse.Namespace, shaped: bool = True) -> int:
    """Run this same command once for each GPU of the topology, and return the job's exit code.

    The ranks run on the testbed. If `shaped` is false, or this machine does not allow the testbed,
    they run over loopback.
    """
    from nimble_kernels.warmup import warm_host_kernels
    from nimble_moe.bench import testbed
    from nimble_moe.dispatch.warmup import warm_up

    print("Compiling the planner and the kernels (the first time only)...", file=sys.stderr)
    warm_up()  # once and here, so that all ranks find them in numba's cache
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
