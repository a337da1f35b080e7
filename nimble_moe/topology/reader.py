"""Presets and JSON files, checked and turned into the fields of a Topology."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from nimble_moe.errors import NimbleError, unknown
from nimble_moe.topology.presets import PRESETS
from nimble_moe.topology.rates import parse_rate

FORMAT_VERSION = 1
_MAX_FILE_BYTES = 1 << 20
_MAX_NODES, _MAX_PER_NODE = 1 << 16, 256


def read(source: str, ranks: int | None) -> Any:
    """The document that `source` names. A preset without a node count grows to hold `ranks`."""
    name, colon, nodes = source.partition(":")
    if name in PRESETS:
        preset = PRESETS[name]
        if colon and not nodes.isdecimal():
            raise NimbleError(f"The node count {nodes!r} is not a number. Write it like {name}:4.")
        if colon:
            return preset | {"nodes": int(nodes)}
        if ranks is None:
            return preset
        return preset | {"nodes": -(-ranks // preset["gpus_per_node"])}
    try:
        with Path(source).expanduser().open("rb") as file:
            raw = file.read(_MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        raise NimbleError(f"There is no such file. {unknown('preset', name, PRESETS)}") from None
    except OSError as error:
        raise NimbleError(f"The file cannot be read: {error.strerror}.") from None
    if len(raw) > _MAX_FILE_BYTES:
        raise NimbleError("The file is over 1 MiB, too large to be a topology. Check the path.")
    try:
        return json.loads(raw, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise NimbleError(f"The file is not valid JSON: {error}.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for key, value in pairs:
        if key in document:
            raise NimbleError(f"The key {key!r} appears twice. Keep one.")
        document[key] = value
    return document


def parse(document: Any) -> dict[str, Any]:
    """Keyword arguments for Topology."""
    if isinstance(document, dict) and document.get("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise NimbleError(
            f"Its format version is {document['version']!r} and this release reads version "
            f"{FORMAT_VERSION}. Upgrade nimble-moe."
        )
    optional = ["version", "nvlink", "nics", "links"]
    _expect_keys(document, "the topology", ["nodes", "gpus_per_node"], optional)
    nodes = _count(document["nodes"], "nodes", 1, _MAX_NODES)
    gpus = _count(document["gpus_per_node"], "gpus_per_node", 1, _MAX_PER_NODE)

    kind, nvlink_rate = "switch", 0.0
    if gpus > 1 or "nvlink" in document:
        nvlink = _expect_keys(document.get("nvlink", {}), '"nvlink"', ["kind", "bandwidth"])
        kind, nvlink_rate = nvlink["kind"], parse_rate(nvlink["bandwidth"], "nvlink.bandwidth")
        if kind not in ("mesh", "switch"):
            raise unknown("nvlink.kind", kind, ["mesh", "switch"])

    nics, nic_rate = 0, 0.0
    if nodes > 1 or "nics" in document:
        section = _expect_keys(document.get("nics", {}), '"nics"', ["per_node", "bandwidth"])
        nics = _count(section["per_node"], "nics.per_node", int(nodes > 1), _MAX_PER_NODE)
        nic_rate = parse_rate(section["bandwidth"], "nics.bandwidth")

    links = document.get("links", {})
    if not isinstance(links, dict):
        raise NimbleError('"links" must be an object, like {"node0.nic1": "100 Gb/s"}.')
    overrides: dict[str, float] = {}
    for name, rate in links.items():
        link = _link_name(name, nodes, gpus, nics, kind)
        if link in overrides:
            raise NimbleError(f"The link {link} is given twice in links. Keep one.")
        overrides[link] = parse_rate(rate, f"links.{name}")
    return {
        "nodes": nodes,
        "gpus_per_node": gpus,
        "nvlink_kind": kind,
        "nvlink_rate": nvlink_rate,
        "nics_per_node": nics,
        "nic_rate": nic_rate,
        "overrides": tuple(sorted(overrides.items())),
    }


def _expect_keys(
    section: Any, where: str, required: Collection[str], optional: Collection[str] = ()
) -> dict[str, Any]:
    if not isinstance(section, dict):
        raise NimbleError(f"Expected an object with the keys {', '.join(required)} as {where}.")
    for key in section:
        if key not in required and key not in optional:
            raise unknown(f"key in {where}:", key, [*required, *optional])
    if missing := [f'"{key}"' for key in required if key not in section]:
        raise NimbleError(f"Add {' and '.join(missing)} to {where}.")
    return section


def _count(value: Any, where: str, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        raise NimbleError(f"{where} is {value!r}. Use a whole number from {least} to {most}.")
    return value


def _link_name(name: str, nodes: int, gpus: int, nics: int, kind: str) -> str:
    """The one spelling of a link's name, if the topology has that link."""
    nvlink = r"gpu(\d+)-gpu(\d+)" if kind == "mesh" else r"gpu(\d+)"
    if match := re.fullmatch(rf"node(\d+)\.(?:nic(\d+)|{nvlink})", name):
        node, nic, *ends = (-1 if group is None else int(group) for group in match.groups())
        if node < nodes and 0 <= nic < nics:
            return f"node{node}.nic{nic}"
        if node < nodes and nic < 0 and max(ends) < gpus and len(set(ends)) == len(ends):
            return f"node{node}." + "-".join(f"gpu{gpu}" for gpu in sorted(ends))
    example = "node0.gpu0-gpu1" if kind == "mesh" else "node0.gpu0"
    raise NimbleError(
        f"There is no link {name!r} among {nodes} nodes of {gpus} GPUs and {nics} NICs. "
        f"Count from 0, and name links like node0.nic0 or {example}."
    )
