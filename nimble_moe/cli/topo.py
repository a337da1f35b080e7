"""nimble-moe topo"""

import argparse
import json
import os
import re
from dataclasses import replace
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from nimble_moe.errors import NimbleError
from nimble_moe.topology import Topology, discovery
from nimble_moe.topology.presets import PRESETS
from nimble_moe.topology.rates import format_bytes, parse_rate, write_rate
from nimble_moe.topology.smi import GPU_MODELS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"Presets: {', '.join(PRESETS)}. SOURCE:4 means four such nodes."
    parser.add_argument(
        "source",
        nargs="?",
        help="a preset, JSON, the output of nvidia-smi topo -m, or NCCL's XML; - reads the "
        "standard input (default: this machine)",
    )
    parser.add_argument(
        "--gpu", metavar="MODEL", help=f"the GPU in an nvidia-smi table: {', '.join(GPU_MODELS)}"
    )
    parser.add_argument("--nic-bandwidth", metavar="RATE", help='of each NIC, like "400 Gb/s"')
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write a topology file to edit")


def main(options: argparse.Namespace) -> int:
    if options.gpu and not options.source:
        raise NimbleError("--gpu names the GPU in a table. Give the table, or leave --gpu out.")
    topology = Topology.load(options.source, gpu=options.gpu) if options.source else _this_machine()
    if options.nic_bandwidth:
        rate = parse_rate(options.nic_bandwidth, "--nic-bandwidth")
        topology = _with_nic_rate(topology, rate)
    if options.save:
        _save(topology, options.save, options.source)
    if options.json:
        node = topology.usual_node
        summary = {"gpus": node.gpus, "nvlink": node.nvlink_kind, "nvlink_pairs": node.nvlink_pairs}
        print(_dump(summary | {"nics": node.nics, "topology": topology.to_dict()}))
    else:
        show(Console(markup=False, highlight=False, emoji=False), topology)
    return 0


def show(console: Console, topology: Topology) -> None:
    """The first node, and what was assumed."""
    table, node = Table("GPU", "NVLink", "NICs", box=box.SIMPLE_HEAD), topology.node(0)
    ranks = topology.ranks_on(0)
    for rank in ranks:
        peers: dict[float, list[str]] = {}
        for peer in ranks:
            if peer != rank and topology.has_nvlink(rank, peer):
                rate = topology.inside(rank, peer)[0].rate
                peers.setdefault(rate, []).append(str(topology.gpu_of(peer)))
        switched = node.nvlink_kind == "switch"
        nvlinks = [
            f"{format_bytes(rate)}/s to {'the switch' if switched else ', '.join(to)}"
            for rate, to in peers.items()
        ]
        nics = ", ".join(map(node.nic_name, node.nics_of(topology.gpu_of(rank))))
        if nics:
            nics += f" at {write_rate(topology.nic(rank, 'out').rate, bits=True)}"
        nowhere = "unknown" if node.nvlink_kind == "unknown" else "none"
        table.add_row(str(topology.gpu_of(rank)), "\n".join(nvlinks) or nowhere, nics or "none")
    console.print(str(topology), style="bold")
    console.print(table, *topology.notes, sep="\n")


def _with_nic_rate(topology: Topology, rate: float) -> Topology:
    """Links that were given or found with a rate of their own keep it."""
    guesses = ("NICs are assumed", "EFA reports")
    return replace(
        topology,
        nic_rate=rate,
        odd_nodes=tuple((i, replace(node, nic_rate=rate)) for i, node in topology.odd_nodes),
        notes=tuple(note for note in topology.notes if not any(each in note for each in guesses)),
    )


def _this_machine() -> Topology:
    try:
        return discovery.this_machine()
    except NimbleError as error:
        raise NimbleError(
            f"This machine's GPUs cannot be read: {error}. Name a preset or a file, as in "
            "nimble-moe topo h100."
        ) from None


def _save(topology: Topology, path: Path, source: str | None) -> None:
    path, source = Path(os.path.expanduser(path)), os.path.expanduser(source or "")
    try:
        sources = filter(os.path.exists, (source, source.rpartition(":")[0]))  # or FILE:4
        if path.exists() and any(map(path.samefile, sources)):
            raise NimbleError(f"--save would overwrite the source, {path}. Give it another file.")
        path.write_text(_dump(topology.to_dict()) + "\n")
    except OSError as error:
        raise NimbleError(f"{path} cannot be written: {error.strerror}.") from None


def _dump(document: dict) -> str:
    """With each list of numbers on one line."""
    text = json.dumps(document, indent=2)
    return re.sub(r"\[\n[\d\s,\[\]]*\]", lambda match: json.dumps(json.loads(match[0])), text)
