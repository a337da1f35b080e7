"""Writes a node or a network as a section of a topology document. `document` reads them back."""

from typing import Any

from nimble_moe.topology.network import NETWORK_KEYS, Network
from nimble_moe.topology.node import Node
from nimble_moe.topology.rates import format_rate


def node_to_dict(node: Node) -> dict[str, Any]:
    """Return "gpus_per_node", and whichever of "nvlink", "pcie" and "nics" the node needs."""
    section: dict[str, Any] = {"gpus_per_node": node.gpus}
    if node.nvlink_rate:
        section["nvlink"] = {"kind": node.nvlink_kind, "bandwidth": format_rate(node.nvlink_rate)}
    elif node.nvlink_kind != "switch":  # a "switch" with no rate is a lone GPU, which needs no key
        section["nvlink"] = {"kind": node.nvlink_kind}
    if node.pairs:
        section["nvlink"]["pairs"] = {f"gpu{a}-gpu{b}": count for a, b, count in node.pairs}
    if node.pcie_rate:
        section["pcie"] = {"bandwidth": format_rate(node.pcie_rate)}
    if node.nic_rate:
        section["nics"] = {
            "per_node": node.nics,
            "bandwidth": format_rate(node.nic_rate, bits=True),
        }
    if node.nic_names:
        section["nics"]["names"] = list(node.nic_names)
    if node.nics_of_gpu:
        section["nics"]["of_gpu"] = [list(nics) for nics in node.nics_of_gpu]
    return section


def network_to_dict(network: Network) -> dict[str, Any]:
    """Return the "network" section, with only the keys that apply to the network's kind."""
    values = {
        "nodes_per_group": network.nodes_per_group,
        "oversubscription": network.oversubscription,
        "bandwidth": format_rate(network.rate) if network.rate else None,
    }
    applicable = {key: values[key] for key in NETWORK_KEYS[network.kind].allowed if values[key]}
    return {"kind": network.kind, **applicable, "pxn": network.pxn}
