"""Combines the descriptions of several hosts into the topology document of their cluster."""

from collections import Counter
from typing import Any

from nimble_moe.errors import NimbleError
from nimble_moe.topology.document import FORMAT_VERSION
from nimble_moe.topology.document_writer import node_to_dict
from nimble_moe.topology.host import HostInfo
from nimble_moe.topology.inference import InferredNode, infer_node
from nimble_moe.topology.limits import check_override_count
from nimble_moe.topology.rates import format_rate

_NETWORK_NOTE = "The switches between nodes cannot be seen, and are assumed not to block."


def describe_cluster(hosts: list[HostInfo], num_nodes: int | None = None) -> dict[str, Any]:
    """Build a topology document with one node for each host.

    The most common kind of node becomes the document's usual node, and the rest its "odd_nodes".

    Args:
        hosts: The hosts, in the order of their nodes.
        num_nodes: A different number of nodes to describe, by repeating the first host.

    Returns:
        The document, for `Topology.from_dict`.

    Raises:
        NimbleError: If `num_nodes` is not the number of hosts and the hosts differ, or if too
            many links differ from their node's usual rate.
    """
    num_nodes = num_nodes or len(hosts)
    inferred = [infer_node(host, needs_nics=num_nodes > 1) for host in hosts]
    names = [host.name or f"node{i}" for i, host in enumerate(hosts)]
    notes = _merge_notes(names, inferred)
    usual = Counter(item.node for item in inferred).most_common(1)[0][0]
    odd_nodes = {
        str(i): node_to_dict(item.node) for i, item in enumerate(inferred) if item.node != usual
    }
    # One key for each node. Nodes with equal keys are in the same NVLink domain.
    domains: list[object] = [host.nvlink_domain or i for i, host in enumerate(hosts)]

    if num_nodes != len(hosts):
        _check_hosts_match(inferred, num_nodes)
        domain_size = domains.count(domains[0])
        inferred = [inferred[0]] * num_nodes
        domains = [node // domain_size for node in range(num_nodes)]
        if 1 < domain_size < num_nodes:
            notes.append(
                f"Each NVLink domain is assumed to have {domain_size} nodes, as in the file."
            )
    num_domains = len(set(domains))
    if num_domains > 1:
        notes.append(_NETWORK_NOTE)

    check_override_count(sum(len(item.overrides) for item in inferred))
    all_named = num_nodes == len(hosts) and all(host.name for host in hosts)
    document = {
        "version": FORMAT_VERSION,
        "nodes": num_nodes,
        **node_to_dict(usual),
        "odd_nodes": odd_nodes,
        "links": {
            f"node{i}.{name}": format_rate(rate)
            for i, item in enumerate(inferred)
            for name, rate in item.overrides.items()
        },
        "network": {"pxn": all(item.pxn for item in inferred)},
        "hosts": names if all_named else [],
        "notes": notes,
    }
    if num_domains < num_nodes and all(item.node.nvlink_kind == "switch" for item in inferred):
        first_node: dict[object, int] = {}  # a domain is numbered by its first node
        of_node = [first_node.setdefault(key, node) for node, key in enumerate(domains)]
        document["nvlink_domains"] = {"of_node": of_node}
    return document


def _check_hosts_match(inferred: list[InferredNode], num_nodes: int) -> None:
    """Raise NimbleError unless the first host can stand for all. Their notes may differ."""
    hardware = [(item.node, item.overrides, item.pxn) for item in inferred]
    if any(other != hardware[0] for other in hardware):
        raise NimbleError(
            f"The file describes {len(inferred)} hosts that differ, so it cannot be resized to "
            f"{num_nodes} nodes. Give a file with all of the job's hosts, or with only one."
        )


def _merge_notes(host_names: list[str], inferred: list[InferredNode]) -> list[str]:
    """List each note once. A note that applies to only some hosts names the first of them."""
    hosts_of_note: dict[str, list[str]] = {}
    for name, item in zip(host_names, inferred, strict=True):
        for note in item.notes:
            hosts_of_note.setdefault(note, []).append(name)
    merged = []
    for note, names in hosts_of_note.items():
        if len(names) == len(host_names):
            merged.append(note)
        else:
            others = " and others" if len(names) > 1 else ""
            merged.append(f"On {names[0]}{others}: {note}")
    return merged
