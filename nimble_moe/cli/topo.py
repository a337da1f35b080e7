"""`nimble-moe topo`: show a machine's links, and save them as a topology file."""

import argparse
import json
import os
import re
from dataclasses import replace
from pathlib import Path

from rich import box
from rich.table import Table

from nimble_moe.bench.formatting import new_console
from nimble_moe.errors import NimbleError
from nimble_moe.topology import Topology, discovery
from nimble_moe.topology.presets import PRESETS
from nimble_moe.topology.rates import format_bytes, format_rate, parse_rate
from nimble_moe.topology.smi import GPU_MODELS

# Words of the notes that say that the NICs' rate was guessed. --nic-bandwidth makes them untrue.
_NIC_RATE_NOTES = ("NICs are assumed", "EFA reports")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to its parser."""
    parser.epilog = (
        f"Presets: {', '.join(PRESETS)}. A number after a colon sets the number of nodes, as in "
        "h100:4 or table.txt:4."
    )
    parser.add_argument(
        "source",
        nargs="?",
        help="a preset, a topology file, the saved output of `nvidia-smi topo -m`, or NCCL's XML; "
        "- reads the standard input (default: this machine)",
    )
    parser.add_argument(
        "--gpu",
        metavar="MODEL",
        help=f"the GPU model, which nvidia-smi's table does not name: {', '.join(GPU_MODELS)}",
    )
    parser.add_argument(
        "--nic-bandwidth", metavar="RATE", help='the rate of each NIC, such as "400 Gb/s"'
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument(
        "--save", type=Path, metavar="FILE", help="write a topology file, which you can then edit"
    )


def main(options: argparse.Namespace) -> int:
    """Read or discover a topology, print it, and perhaps save it. Return the exit code."""
    if options.gpu and not options.source:
        raise NimbleError(
            "--gpu names the GPU in a table from nvidia-smi. Give the table, or leave --gpu out."
        )
    topology = Topology.load(options.source, gpu=options.gpu) if options.source else _discover()
    if options.nic_bandwidth:
        topology = _with_nic_rate(topology, parse_rate(options.nic_bandwidth, "--nic-bandwidth"))
    if options.save:
        _save(topology, options.save, options.source or "")
    if options.json:
        node = topology.usual_node
        summary = {"gpus": node.gpus, "nvlink": node.nvlink_kind, "nvlink_pairs": node.nvlink_pairs}
        print(_format_json(summary | {"nics": node.nics, "topology": topology.to_dict()}))
    else:
        _print_first_node(topology)
    return 0


def _discover() -> Topology:
    try:
        return discovery.this_machine()
    except NimbleError as error:
        raise NimbleError(
            f"This machine's GPUs cannot be read: {error}. Name a preset or a file, as in "
            "`nimble-moe topo h100`."
        ) from None


def _with_nic_rate(topology: Topology, rate: float) -> Topology:
    """Set the rate of all NICs, except those that were given or found with a rate of their own."""
    notes = (note for note in topology.notes if not any(words in note for words in _NIC_RATE_NOTES))
    return replace(
        topology,
        nic_rate=rate,
        odd_nodes=tuple((i, replace(node, nic_rate=rate)) for i, node in topology.odd_nodes),
        notes=tuple(notes),
    )


def _save(topology: Topology, path: Path, source: str) -> None:
    """Write a topology file, but never over the file that the topology was read from."""
    try:
        sources = filter(os.path.exists, (source, source.rpartition(":")[0]))  # FILE or FILE:4
        if path.exists() and any(map(path.samefile, sources)):
            raise NimbleError(f"--save would overwrite the source, {path}. Give it another file.")
        path.write_text(_format_json(topology.to_dict()) + "\n")
    except OSError as error:
        raise NimbleError(f"{path} cannot be written: {error.strerror}.") from None


def _format_json(document: dict) -> str:
    """Indent the JSON, but keep each list of numbers on one line."""
    text = json.dumps(document, indent=2)
    return re.sub(r"\[\n[\d\s,\[\]]*\]", lambda match: json.dumps(json.loads(match[0])), text)


def _print_first_node(topology: Topology) -> None:
    """Print a table of node 0's GPUs, and the notes on what was assumed."""
    table = Table("GPU", "NVLink", "NICs", box=box.SIMPLE_HEAD)
    for rank in topology.ranks_on(0):
        gpu = str(topology.gpu_of(rank))
        table.add_row(gpu, _describe_nvlinks(topology, rank), _describe_nics(topology, rank))
    console = new_console()
    console.print(str(topology), style="bold")
    console.print(table, *topology.notes, sep="\n")


def _describe_nvlinks(topology: Topology, rank: int) -> str:
    """Write one line for each rate at which a GPU of node 0 reaches local peers."""
    kind = topology.node(0).nvlink_kind
    peers_by_rate: dict[float, list[str]] = {}
    for peer in topology.ranks_on(0):
        if peer != rank and topology.has_nvlink(rank, peer):
            rate = topology.inside(rank, peer)[0].rate
            peers_by_rate.setdefault(rate, []).append(str(topology.gpu_of(peer)))
    if not peers_by_rate:
        return "unknown" if kind == "unknown" else "none"
    return "\n".join(
        f"{format_bytes(rate)}/s to {'the switch' if kind == 'switch' else ', '.join(peers)}"
        for rate, peers in peers_by_rate.items()
    )


def _describe_nics(topology: Topology, rank: int) -> str:
    node = topology.node(0)
    names = ", ".join(map(node.nic_name, node.nics_of(topology.gpu_of(rank))))
    if not names:
        return "none"
    return f"{names} at {format_rate(topology.nic(rank, 'out').rate, bits=True)}"
