"""Checks a topology document, the parsed JSON of a topology file. docs/topology.md lists its keys.

`parse` returns plain keyword arguments and not a Topology, so that this module does not depend on
the model, which calls it.
"""

import re
import reprlib
from dataclasses import replace
from typing import Any

from nimble_moe.errors import NimbleError
from nimble_moe.topology.document_values import (
    check_object,
    normalize_number,
    parse_int,
    parse_kind,
    parse_ratio,
    parse_strings,
)
from nimble_moe.topology.limits import (
    MAX_DEVICES_PER_NODE,
    MAX_GPUS_WITH_ODD_NODES,
    MAX_NODES,
    check_override_count,
)
from nimble_moe.topology.link_names import canonical_link_name
from nimble_moe.topology.network import NETWORK_KEYS, Network
from nimble_moe.topology.node import NVLINK_KINDS, Node, distribute_nics
from nimble_moe.topology.rates import parse_rate

FORMAT_VERSION = 2  # version 2 only adds to version 1, so one parser reads both
_NODE_KEYS = ("nvlink", "pcie", "nics")
_CLUSTER_KEYS = ("network", "nvlink_domains", "odd_nodes", "ranks", "hosts", "notes")


def parse(document: Any) -> dict[str, Any]:
    """Check a topology document.

    Args:
        document: The parsed JSON of a topology file.

    Returns:
        The keyword arguments for `Topology`.

    Raises:
        NimbleError: If the document is invalid, or its format is newer than this release.
    """
    _check_version(document)
    check_object(
        document,
        "the topology",
        required=["nodes", "gpus_per_node"],
        optional=["version", "links", *_NODE_KEYS, *_CLUSTER_KEYS],
    )
    num_nodes = parse_int(document["nodes"], "nodes", 1, MAX_NODES)
    domains, taper = _parse_domains(document.get("nvlink_domains"), num_nodes)
    num_domains = len(set(domains)) if domains else num_nodes
    needs_nics = num_domains > 1

    usual = _parse_node(document, needs_nics)
    odd_nodes = _parse_odd_nodes(document.get("odd_nodes", {}), num_nodes, needs_nics)
    nodes = [odd_nodes.get(index, usual) for index in range(num_nodes)]
    if odd_nodes and sum(node.gpus for node in nodes) > MAX_GPUS_WITH_ODD_NODES:
        raise NimbleError(
            f'A topology with "odd_nodes" may have at most {MAX_GPUS_WITH_ODD_NODES} GPUs. '
            "Describe fewer nodes."
        )
    if domains and any(node.nvlink_kind != "switch" or not node.nvlink_rate for node in nodes):
        raise NimbleError(
            '"nvlink_domains" is given, but NVLink spans nodes only through switches. Give every '
            'node an "nvlink" of the kind "switch", or remove "nvlink_domains".'
        )
    network = _parse_network(document.get("network", {}))
    overrides = _parse_links(document.get("links", {}), nodes, network, taper)

    return {
        "nodes": num_nodes,
        "gpus_per_node": usual.gpus,
        "nvlink_kind": usual.nvlink_kind,
        "nvlink_rate": usual.nvlink_rate,
        "nics_per_node": usual.nics,
        "nic_rate": usual.nic_rate,
        "details": usual.details if any(usual.details) else (),
        "overrides": tuple(sorted(overrides.items())),
        "network": network,
        "domains": domains,
        "taper": taper,
        "odd_nodes": tuple(sorted(odd_nodes.items())),
        "placement": _parse_placement(document.get("ranks", []), nodes),
        "hosts": parse_strings(document.get("hosts", []), "hosts", num_nodes),
        "notes": parse_strings(document.get("notes", []), "notes"),
    }


def _check_version(document: Any) -> None:
    """Check the version before the keys, since a newer format may have keys unknown here."""
    version = normalize_number(document.get("version", 1)) if isinstance(document, dict) else 1
    if version not in range(1, FORMAT_VERSION + 1):
        raise NimbleError(
            f"The topology's format version is {reprlib.repr(version)}, and this release reads "
            f"versions 1 to {FORMAT_VERSION}. Upgrade nimble-moe."
        )


def _parse_domains(section: Any, num_nodes: int) -> tuple[tuple[int, ...], float]:
    """Return the NVLink domain of each node (empty if NVLink spans no nodes), and the taper."""
    if section is None:
        return (), 1.0
    check_object(section, '"nvlink_domains"', optional=["nodes_per_domain", "of_node", "taper"])
    if ("of_node" in section) == ("nodes_per_domain" in section):
        raise NimbleError('"nvlink_domains" needs exactly one of "nodes_per_domain" and "of_node".')
    if "nodes_per_domain" in section:
        size = parse_int(section["nodes_per_domain"], "nodes_per_domain", 1, MAX_NODES)
        domains = [node // size for node in range(num_nodes)]
    else:
        listed = section["of_node"]
        if not isinstance(listed, list) or len(listed) != num_nodes:
            raise NimbleError(
                "nvlink_domains.of_node must be a list with one domain number for each of the "
                f"{num_nodes} nodes."
            )
        where = "A domain in nvlink_domains.of_node"
        domains = [parse_int(domain, where, 0, MAX_NODES) for domain in listed]
    return tuple(domains), parse_ratio(section, "taper")


def _parse_odd_nodes(section: Any, num_nodes: int, needs_nics: bool) -> dict[int, Node]:
    """Return the nodes that differ from the usual node, by their index."""
    odd_nodes = {}
    for key, node_section in check_object(section, '"odd_nodes"').items():
        index = parse_int(key, 'An odd node\'s number (a key in "odd_nodes")', 0, num_nodes - 1)
        if index in odd_nodes:
            raise NimbleError(f'Node {index} is given twice in "odd_nodes". Keep one.')
        check_object(node_section, f'node {index} in "odd_nodes"', ["gpus_per_node"], _NODE_KEYS)
        odd_nodes[index] = _parse_node(node_section, needs_nics)
    return odd_nodes


def _parse_node(section: dict[str, Any], needs_nics: bool) -> Node:
    """Read a node. "nvlink", "pcie" and "nics" are each required only if a send would use them."""
    num_gpus = parse_int(section["gpus_per_node"], "gpus_per_node", 1, MAX_DEVICES_PER_NODE)
    node = Node(num_gpus, "switch", nvlink_rate=0.0, nics=0, nic_rate=0.0)
    if num_gpus > 1 or "nvlink" in section:
        node = _with_nvlink(node, section.get("nvlink", {}))
    if "pcie" in section or node.nvlink_kind not in ("mesh", "switch"):
        pcie = check_object(section.get("pcie", {}), '"pcie"', required=["bandwidth"], optional=[])
        node = replace(node, pcie_rate=parse_rate(pcie["bandwidth"], "pcie.bandwidth"))
    if needs_nics or "nics" in section:
        node = _with_nics(node, section.get("nics", {}), min_nics=1 if needs_nics else 0)
    return node


def _with_nvlink(node: Node, section: Any) -> Node:
    """Return the node with its "nvlink" section filled in."""
    kind = parse_kind(section, "nvlink", "mesh", NVLINK_KINDS)
    if kind in ("none", "unknown"):
        check_object(section, '"nvlink"', required=["kind"], optional=[])
        return replace(node, nvlink_kind=kind)
    required = ["kind", "bandwidth", "pairs"] if kind == "partial" else ["kind", "bandwidth"]
    check_object(section, '"nvlink"', required, optional=[])
    pairs = _parse_pairs(section.get("pairs", {}), node.gpus)
    rate = parse_rate(section["bandwidth"], "nvlink.bandwidth")
    return replace(node, nvlink_kind=kind, nvlink_rate=rate, pairs=pairs)


def _parse_pairs(section: Any, num_gpus: int) -> tuple[tuple[int, int, int], ...]:
    """Turn "nvlink.pairs" into `Node.pairs`."""
    num_links: dict[tuple[int, int], int] = {}
    for name, count in check_object(section, "nvlink.pairs").items():
        match = re.fullmatch(r"gpu(\d{1,9})-gpu(\d{1,9})", name)
        a, b = sorted(map(int, match.groups())) if match else (0, 0)  # (0, 0) is refused next
        if not a < b < num_gpus or (a, b) in num_links:
            raise NimbleError(
                f"The key {reprlib.repr(name)} in nvlink.pairs is repeated or is not a pair of the "
                f"node's GPUs. Name each pair once, like gpu0-gpu{num_gpus - 1}."
            )
        num_links[a, b] = parse_int(count, f"nvlink.pairs.gpu{a}-gpu{b}", 1, MAX_DEVICES_PER_NODE)
    return tuple((a, b, count) for (a, b), count in sorted(num_links.items()))


def _with_nics(node: Node, section: Any, min_nics: int) -> Node:
    """Return the node with its "nics" section filled in."""
    check_object(section, '"nics"', ["per_node", "bandwidth"], optional=["names", "of_gpu"])
    num_nics = parse_int(section["per_node"], "nics.per_node", min_nics, MAX_DEVICES_PER_NODE)
    return replace(
        node,
        nics=num_nics,
        nics_of_gpu=_parse_nics_of_gpu(section.get("of_gpu"), node.gpus, num_nics),
        nic_rate=parse_rate(section["bandwidth"], "nics.bandwidth"),
        nic_names=parse_strings(section.get("names", []), "nics.names", num_nics),
    )


def _parse_nics_of_gpu(value: Any, num_gpus: int, num_nics: int) -> tuple[tuple[int, ...], ...]:
    """Read "nics.of_gpu". The default assignment gives (), so that equal nodes compare equal."""
    if value is None:
        return ()
    is_lists = isinstance(value, list) and all(isinstance(nics, list) and nics for nics in value)
    if not is_lists or len(value) != num_gpus:
        raise NimbleError(
            f"nics.of_gpu must have one non-empty list of NIC numbers for each of the {num_gpus} "
            "GPUs, like [[0], [1, 2]] for two GPUs."
        )
    nics_of_gpu = tuple(
        tuple(sorted({parse_int(nic, "A NIC in nics.of_gpu", 0, num_nics - 1) for nic in nics}))
        for nics in value
    )
    rails = set(nics_of_gpu)
    if sum(map(len, rails)) != len(set().union(*rails)):
        raise NimbleError("In nics.of_gpu, GPUs that share a NIC must list the same NICs.")
    return () if nics_of_gpu == distribute_nics(num_gpus, list(range(num_nics))) else nics_of_gpu


def _parse_network(section: Any) -> Network:
    kind = parse_kind(section, "network", "flat", NETWORK_KEYS)
    keys = NETWORK_KEYS[kind]
    check_object(section, f'a {kind} "network"', keys.required, ["kind", "pxn", *keys.allowed])
    pxn = section.get("pxn", kind == "rail")
    if not isinstance(pxn, bool):
        raise NimbleError(f"network.pxn is {reprlib.repr(pxn)}. Set it to true or false.")
    if kind == "rail" and not pxn:
        raise NimbleError(
            'network.pxn is false and network.kind is "rail", but without PXN, NCCL cannot send '
            'across pure rails. Remove "pxn".'
        )
    network = Network(kind, pxn=pxn, oversubscription=parse_ratio(section, "oversubscription"))
    if "nodes_per_group" in section:
        size = parse_int(section["nodes_per_group"], "network.nodes_per_group", 1, MAX_NODES)
        network = replace(network, nodes_per_group=size)
    if "bandwidth" in section:
        network = replace(network, rate=parse_rate(section["bandwidth"], "network.bandwidth"))
    return network


def _parse_links(
    section: Any, nodes: list[Node], network: Network, taper: float
) -> dict[str, float]:
    """Return the rates in "links", by each link's canonical name."""
    links = check_object(section, '"links"')
    check_override_count(len(links))
    overrides = {}
    for given_name, rate in links.items():
        name = canonical_link_name(given_name, nodes, network, taper)
        if name in overrides:
            raise NimbleError(f'The link {name} is given twice in "links". Keep one.')
        overrides[name] = parse_rate(rate, f"links.{name}")
    return overrides


def _parse_placement(names: Any, nodes: list[Node]) -> tuple[tuple[int, int], ...]:
    """Turn "ranks" into the (node, GPU) of each rank."""
    placement: dict[tuple[int, int], None] = {}  # used as an ordered set
    for name in parse_strings(names, "ranks"):
        match = re.fullmatch(r"node(\d{1,9})\.gpu(\d{1,9})", name)
        node, gpu = map(int, match.groups()) if match else (len(nodes), 0)  # refused next
        if node >= len(nodes) or gpu >= nodes[node].gpus or (node, gpu) in placement:
            raise NimbleError(
                f'{reprlib.repr(name)} in "ranks" is repeated or is not a GPU of this topology. '
                "Give each rank its own GPU, like node0.gpu0."
            )
        placement[node, gpu] = None
    return tuple(placement)
