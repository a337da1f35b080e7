"""The JSON form of a topology: checked as it is read, written in the oldest version that fits."""

import re
import reprlib
import unicodedata
from collections.abc import Collection
from dataclasses import astuple, replace
from typing import TYPE_CHECKING, Any

from nimble_moe.errors import NimbleError, unknown
from nimble_moe.topology.network import NETWORK_KEYS, Network
from nimble_moe.topology.node import NVLINK_KINDS, Node, deal
from nimble_moe.topology.rates import parse_rate, write_rate

if TYPE_CHECKING:
    from nimble_moe.topology.model import Topology

FORMAT_VERSION = 2  # version 1 is a part of it
MOST_NODES, MOST_PER_NODE = 1 << 16, 256
MOST_LINKS = 1 << 16  # that have a rate of their own
MOST_GPUS = 1 << 20  # where nodes differ, since each GPU is then listed
_NODE_KEYS = ("nvlink", "pcie", "nics")
_NEW_KEYS = ("pcie", "network", "nvlink_domains", "odd_nodes", "ranks", "hosts", "notes")


def parse(document: Any) -> dict[str, Any]:
    """Keyword arguments for Topology."""
    version = _number(document.get("version", 1)) if isinstance(document, dict) else 1
    if version not in range(1, FORMAT_VERSION + 1):
        raise NimbleError(
            f"Its format version is {reprlib.repr(version)} and this release reads versions 1 to "
            f"{FORMAT_VERSION}. Upgrade nimble-moe."
        )
    optional = ["version", "links", *_NODE_KEYS, *_NEW_KEYS]
    _expect(document, "the topology", ["nodes", "gpus_per_node"], optional)
    count = _count(document["nodes"], "nodes", 1, MOST_NODES)
    domains, taper = _domains(document.get("nvlink_domains"), count)
    needs_nics = len(set(domains or range(count))) > 1
    usual, odd = _node(document, needs_nics), {}
    for index, section in _expect(document.get("odd_nodes", {}), '"odd_nodes"').items():
        number = _count(index, "An odd node", 0, count - 1)
        if number in odd:
            raise NimbleError(f"Node {number} is given twice in odd_nodes. Keep one.")
        _expect(section, f"odd node {number}", ["gpus_per_node"], _NODE_KEYS)
        odd[number] = _node(section, needs_nics)
    nodes = [odd.get(index, usual) for index in range(count)]
    if odd and sum(node.gpus for node in nodes) > MOST_GPUS:
        raise NimbleError(f"With odd_nodes, a topology may have at most {MOST_GPUS} GPUs.")
    if domains and any(node.nvlink_kind != "switch" or not node.nvlink_rate for node in nodes):
        raise NimbleError('NVLink spans nodes only through switches. Set its kind to "switch".')
    network = _network(document.get("network", {}))

    overrides: dict[str, float] = {}
    check_link_count(len(links := _expect(document.get("links", {}), '"links"')))
    for name, rate in links.items():
        link = _link_name(name, nodes, network, taper)
        if link in overrides:
            raise NimbleError(f"The link {link} is given twice in links. Keep one.")
        overrides[link] = parse_rate(rate, f"links.{link}")
    return {
        "nodes": count,
        "gpus_per_node": usual.gpus,
        "nvlink_kind": usual.nvlink_kind,
        "nvlink_rate": usual.nvlink_rate,
        "nics_per_node": usual.nics,
        "nic_rate": usual.nic_rate,
        "details": astuple(usual)[5:] if any(astuple(usual)[5:]) else (),
        "overrides": tuple(sorted(overrides.items())),
        "network": network,
        "domains": domains,
        "taper": taper,
        "odd_nodes": tuple(sorted(odd.items())),
        "placement": _placement(document.get("ranks", []), nodes),
        "hosts": _texts(document.get("hosts", []), "hosts", count),
        "notes": _texts(document.get("notes", []), "notes"),
    }


def check_link_count(links: int) -> None:
    if links > MOST_LINKS:
        raise NimbleError(
            f"{links} links have a rate of their own, and at most {MOST_LINKS} may. "
            "Describe fewer nodes, or give like links one rate."
        )


def write(topology: "Topology") -> dict[str, Any]:
    network, domains = topology.network, {"of_node": list(topology.domains)}
    switches = {
        "nodes_per_group": network.nodes_per_group,
        "oversubscription": network.oversubscription,
        "bandwidth": network.rate and write_rate(network.rate),
    }
    switches = {key: switches[key] for key in NETWORK_KEYS[network.kind][0] if switches[key]}
    sections = {
        "nvlink_domains": topology.domains and domains | {"taper": topology.taper},
        "network": network != Network() and {"kind": network.kind, **switches, "pxn": network.pxn},
        "odd_nodes": {str(index): write_node(node) for index, node in topology.odd_nodes},
        "ranks": [f"node{node}.gpu{gpu}" for node, gpu in topology.placement],
        "hosts": list(topology.hosts),
        "notes": list(topology.notes),
    }
    sections = {key: section for key, section in sections.items() if section}
    new = sections or topology.details or topology.nvlink_kind not in ("mesh", "switch")
    return {
        "version": 2 if new else 1,
        "nodes": topology.nodes,
        **write_node(topology.usual_node),
        "links": {name: write_rate(rate) for name, rate in topology.overrides},
        **sections,
    }


def write_node(node: Node) -> dict[str, Any]:
    document: dict[str, Any] = {"gpus_per_node": node.gpus}
    if node.nvlink_rate:
        document["nvlink"] = {"kind": node.nvlink_kind, "bandwidth": write_rate(node.nvlink_rate)}
    elif node.nvlink_kind != "switch":
        document["nvlink"] = {"kind": node.nvlink_kind}
    if node.pairs:
        document["nvlink"]["pairs"] = {f"gpu{a}-gpu{b}": links for a, b, links in node.pairs}
    if node.pcie_rate:
        document["pcie"] = {"bandwidth": write_rate(node.pcie_rate)}
    if node.nic_rate:
        document["nics"] = {"per_node": node.nics, "bandwidth": write_rate(node.nic_rate, True)}
    if node.nic_names:
        document["nics"]["names"] = list(node.nic_names)
    if node.nics_of_gpu:
        document["nics"]["of_gpu"] = list(map(list, node.nics_of_gpu))
    return document


def _node(document: dict[str, Any], needs_nics: bool) -> Node:
    gpus = _count(document["gpus_per_node"], "gpus_per_node", 1, MOST_PER_NODE)
    node = Node(gpus, "switch", 0.0, 0, 0.0)
    if gpus > 1 or "nvlink" in document:
        node = _with_nvlink(node, document.get("nvlink", {}))
    if "pcie" in document or node.nvlink_kind not in ("mesh", "switch"):
        pcie = _expect(document.get("pcie", {}), '"pcie"', ["bandwidth"], [])
        node = replace(node, pcie_rate=parse_rate(pcie["bandwidth"], "pcie.bandwidth"))
    if needs_nics or "nics" in document:
        node = _with_nics(node, document.get("nics", {}), int(needs_nics))
    return node


def _with_nvlink(node: Node, section: Any) -> Node:
    kind = _kind(section, "nvlink", "mesh", NVLINK_KINDS)
    if kind in ("none", "unknown"):
        _expect(section, '"nvlink"', ["kind"], [])
        return replace(node, nvlink_kind=kind)
    _expect(section, '"nvlink"', ["kind", "bandwidth", *["pairs"] * (kind == "partial")], [])
    pairs = {}
    for name, links in _expect(section.get("pairs", {}), "nvlink.pairs").items():
        match = re.fullmatch(r"gpu(\d{1,9})-gpu(\d{1,9})", name)
        a, b = sorted(map(int, match.groups())) if match else (0, 0)
        if not a < b < node.gpus or (a, b) in pairs:
            raise NimbleError(
                f"nvlink.pairs has {reprlib.repr(name)}. Name each pair once, "
                f"like gpu0-gpu{node.gpus - 1}."
            )
        pairs[a, b] = _count(links, f"nvlink.pairs.gpu{a}-gpu{b}", 1, MOST_PER_NODE)
    return replace(
        node,
        nvlink_kind=kind,
        nvlink_rate=parse_rate(section["bandwidth"], "nvlink.bandwidth"),
        pairs=tuple((*pair, links) for pair, links in sorted(pairs.items())),
    )


def _with_nics(node: Node, section: Any, least: int) -> Node:
    _expect(section, '"nics"', ["per_node", "bandwidth"], ["names", "of_gpu"])
    nics = _count(section["per_node"], "nics.per_node", least, MOST_PER_NODE)
    usual = of_gpu = deal(node.gpus, list(range(nics)))
    if (given := section.get("of_gpu")) is not None:
        lists = isinstance(given, list) and all(isinstance(own, list) and own for own in given)
        if not lists or len(given) != node.gpus:
            raise NimbleError(f"nics.of_gpu needs {node.gpus} lists of NICs, like [[0], [1, 2]].")
        of_gpu = tuple(
            tuple(sorted({_count(nic, "A NIC in nics.of_gpu", 0, nics - 1) for nic in own}))
            for own in given
        )
        if sum(map(len, set(of_gpu))) != len(set().union(*of_gpu)):
            raise NimbleError("In nics.of_gpu, GPUs that share a NIC must list the same NICs.")
    return replace(
        node,
        nics=nics,
        nic_rate=parse_rate(section["bandwidth"], "nics.bandwidth"),
        nics_of_gpu=() if of_gpu == usual else of_gpu,
        nic_names=_texts(section.get("names", []), "nics.names", nics),
    )


def _network(section: Any) -> Network:
    kind = _kind(section, "network", "flat", NETWORK_KEYS)
    allowed, required = NETWORK_KEYS[kind]
    _expect(section, f'a {kind} "network"', required, ["kind", "pxn", *allowed])
    pxn = section.get("pxn", kind == "rail")
    if not isinstance(pxn, bool):
        raise NimbleError(f"network.pxn is {reprlib.repr(pxn)}. Set it to true or false.")
    if kind == "rail" and not pxn:
        raise NimbleError("Without PXN, NCCL cannot send across pure rails. Leave pxn out.")
    network = Network(kind, pxn=pxn, oversubscription=_ratio(section, "oversubscription"))
    if "nodes_per_group" in section:
        nodes = _count(section["nodes_per_group"], "network.nodes_per_group", 1, MOST_NODES)
        network = replace(network, nodes_per_group=nodes)
    if "bandwidth" in section:
        network = replace(network, rate=parse_rate(section["bandwidth"], "network.bandwidth"))
    return network


def _domains(section: Any, nodes: int) -> tuple[tuple[int, ...], float]:
    if section is None:
        return (), 1.0
    _expect(section, '"nvlink_domains"', [], ["nodes_per_domain", "of_node", "taper"])
    if ("of_node" in section) == ("nodes_per_domain" in section):
        raise NimbleError('Give "nvlink_domains" either "nodes_per_domain" or "of_node".')
    if "nodes_per_domain" in section:
        size = _count(section["nodes_per_domain"], "nodes_per_domain", 1, MOST_NODES)
        return tuple(node // size for node in range(nodes)), _ratio(section, "taper")
    if not isinstance(listed := section["of_node"], list) or len(listed) != nodes:
        raise NimbleError(f"nvlink_domains.of_node needs a number for each of the {nodes} nodes.")
    domains = tuple(_count(domain, "A domain", 0, MOST_NODES) for domain in listed)
    return domains, _ratio(section, "taper")


def _placement(names: Any, nodes: list[Node]) -> tuple[tuple[int, int], ...]:
    places: dict[tuple[int, int], None] = {}
    for name in _texts(names, "ranks"):
        match = re.fullmatch(r"node(\d{1,9})\.gpu(\d{1,9})", name)
        node, gpu = map(int, match.groups()) if match else (len(nodes), 0)
        if node >= len(nodes) or gpu >= nodes[node].gpus or (node, gpu) in places:
            raise NimbleError(
                f"ranks has {reprlib.repr(name)}. Give each rank its own GPU, like node0.gpu0."
            )
        places[node, gpu] = None
    return tuple(places)


def _link_name(name: str, nodes: list[Node], network: Network, taper: float) -> str:
    """The one spelling of a link's name, if the topology has that link."""
    form, numbers = re.sub(r"\d{1,9}", "#", name), list(map(int, re.findall(r"\d{1,9}", name)))
    limits: dict[str, list[int]] = {}  # what each form's numbers must stay below
    count, groups = len(nodes), network.group_of(len(nodes) - 1) + 1
    node = nodes[min([*numbers[:1], count - 1])]
    limits["node#.nic#"] = [count, node.nics]
    if node.nvlink_kind == "switch":
        limits["node#.gpu#"] = [count, node.gpus]
    elif node.nvlink_pairs:
        limits["node#.gpu#-gpu#"] = [count, node.gpus, node.gpus]
    if node.pcie_rate:
        limits["node#.pcie#"] = [count, node.gpus]
    if taper > 1:
        limits["node#.trunk"] = [count]
    limits |= {
        "rail_spine": {"leaf#.rail#": [groups, len(node.rails)]},
        "leaf_spine": {"leaf#": [groups]},
        "dragonfly": {"group#-group#": [groups, groups]},
    }.get(network.kind, {})

    exists = "#" not in name and form in limits and all(map(int.__lt__, numbers, limits[form]))
    if exists and "-" in form:
        a, b = numbers[-2:] = sorted(numbers[-2:])
        exists = a != b and ("group" in form or node.nvlink_between(a, b) > 0)
    if exists:
        return form.replace("#", "{}").format(*numbers)
    examples = (each.replace("#-", "0-").replace("-gpu#", "-gpu1") for each in limits)
    examples = (each.replace("-group#", "-group1").replace("#", "0") for each in examples)
    raise NimbleError(
        f"There is no link {reprlib.repr(name)} among {count} nodes of {node.gpus} GPUs and "
        f"{node.nics} NICs. Count from 0, and name links like {' or '.join(examples)}."
    )


def _expect(
    section: Any,
    where: str,
    required: Collection[str] = (),
    optional: Collection[str] | None = None,
) -> dict[str, Any]:
    """An object with these keys. Without `optional`, it may have any."""
    if not isinstance(section, dict):
        keys = f" with the keys {', '.join(required)}" if required else ""
        raise NimbleError(f"Expected an object{keys} as {where}.")
    for key in section:
        if optional is not None and key not in required and key not in optional:
            raise unknown(f"key in {where}:", key, dict.fromkeys([*required, *optional]))
    if missing := [f'"{key}"' for key in required if key not in section]:
        raise NimbleError(f"Add {' and '.join(missing)} to {where}.")
    return section


def _kind(section: Any, where: str, default: str, kinds: Collection[str]) -> str:
    given = _expect(section, f'"{where}"').get("kind", default)
    kind = unicodedata.normalize("NFKC", given).strip().lower() if isinstance(given, str) else ""
    if kind not in kinds:
        raise unknown(f"{where}.kind", given, kinds)
    return kind


def _number(value: Any) -> Any:
    """16 for 16.0 and for "16", as other programs write it. What is no number stays as it is."""
    if isinstance(value, str) and re.fullmatch(r"\s*\d{1,15}(\.\d{1,2})?\s*", value):
        value = float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _count(value: Any, where: str, least: int, most: int) -> int:
    value = _number(value)
    if type(value) is not int or not least <= value <= most:
        raise NimbleError(
            f"{where} is {reprlib.repr(value)}. Use a whole number from {least} to {most}."
        )
    return value


def _ratio(section: dict[str, Any], key: str) -> float:
    value = _number(section.get(key, 1))
    if type(value) not in (int, float) or not 1 <= value <= 1000:
        raise NimbleError(
            f"{key} is {reprlib.repr(value)}. Use a number from 1 to 1000, such as 2 for 2:1."
        )
    return float(value)


def _texts(value: Any, where: str, count: int | None = None) -> tuple[str, ...]:
    texts = isinstance(value, list) and all(isinstance(each, str) for each in value)
    if not texts or (value and count not in (None, len(value))):
        raise NimbleError(f"{where} must be a list of {count or 'some'} strings.")
    return tuple(value)
