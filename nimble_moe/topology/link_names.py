"""Checks the keys of a document's "links" section, such as "node0.nic1" or "group0-group2".

A name is split into its numbers and its *form*, which has "#" for each number: "node#.nic#".
"""

import re
import reprlib

from nimble_moe.errors import NimbleError
from nimble_moe.topology.network import Network
from nimble_moe.topology.node import Node

_NUMBER = re.compile(r"\d{1,9}")


def canonical_link_name(name: str, nodes: list[Node], network: Network, taper: float) -> str:
    """Return a name as `Link.cable` spells it: no leading zeros, and the lower end first.

    Args:
        name: The name that the user wrote.
        nodes: All nodes of the topology.
        network: The network between the nodes.
        taper: The topology's `taper`.

    Raises:
        NimbleError: If the topology has no such link.
    """
    form = _NUMBER.sub("#", name)
    numbers = [int(digits) for digits in _NUMBER.findall(name)]
    last_node = len(nodes) - 1
    node = nodes[min(numbers[0], last_node) if numbers else last_node]
    bounds = _bounds_by_form(node, len(nodes), network, taper)

    exists = (
        "#" not in name
        and form in bounds
        and all(number < bound for number, bound in zip(numbers, bounds[form], strict=True))
    )
    if exists and "-" in form:  # the last two numbers are the ends of a cable
        a, b = sorted(numbers[-2:])
        numbers[-2:] = a, b
        exists = a != b and ("group" in form or node.nvlink_between(a, b) > 0)
    if exists:
        return form.replace("#", "{}").format(*numbers)
    raise NimbleError(
        f'"links" has a wrong name: there is no link {reprlib.repr(name)} among {len(nodes)} nodes '
        f"of {node.gpus} GPUs and {node.nics} NICs. Count from 0, and name links like "
        f"{' or '.join(map(_example, bounds))}."
    )


def _bounds_by_form(
    node: Node, num_nodes: int, network: Network, taper: float
) -> dict[str, list[int]]:
    """List the forms that exist, each with the exclusive upper bounds of its numbers."""
    bounds = {"node#.nic#": [num_nodes, node.nics]}
    if node.nvlink_kind == "switch":
        bounds["node#.gpu#"] = [num_nodes, node.gpus]
    elif node.nvlink_pairs:
        bounds["node#.gpu#-gpu#"] = [num_nodes, node.gpus, node.gpus]
    if node.pcie_rate:
        bounds["node#.pcie#"] = [num_nodes, node.gpus]
    if taper > 1:
        bounds["node#.trunk"] = [num_nodes]

    num_groups = network.group_of(num_nodes - 1) + 1
    if network.kind == "rail_spine":
        bounds["leaf#.rail#"] = [num_groups, len(node.rails)]
    elif network.kind == "leaf_spine":
        bounds["leaf#"] = [num_groups]
    elif network.kind == "dragonfly":
        bounds["group#-group#"] = [num_groups, num_groups]
    return bounds


def _example(form: str) -> str:
    return form.replace("-gpu#", "-gpu1").replace("-group#", "-group1").replace("#", "0")
