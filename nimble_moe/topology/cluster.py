"""From the surveys of hosts to the topology document of their cluster."""

from collections import Counter
from typing import Any

from nimble_moe.errors import NimbleError
from nimble_moe.topology.document import FORMAT_VERSION, check_link_count, write_node
from nimble_moe.topology.rates import write_rate
from nimble_moe.topology.survey import Survey, SurveyedNode

_NETWORK_NOTE = "The switches between nodes cannot be seen, and are assumed not to block."


def describe_cluster(surveys: list[Survey], nodes: int | None = None) -> dict[str, Any]:
    """A topology document with a node for each survey.

    Args:
        surveys: one for each host, in order.
        nodes: another number of nodes to have, which needs hosts that are all alike.
    """
    count = nodes or len(surveys)
    found = [survey.node(needs_nics=count > 1) for survey in surveys]
    names = [survey.host or f"node{i}" for i, survey in enumerate(surveys)]
    notes = _notes(names, found)
    usual = Counter(each.node for each in found).most_common(1)[0][0]
    odd_nodes = {
        str(i): write_node(each.node) for i, each in enumerate(found) if each.node != usual
    }
    fabrics: list[object] = [survey.domain or i for i, survey in enumerate(surveys)]
    if count != len(surveys):
        if any(each[:3] != found[0][:3] for each in found):
            raise NimbleError(
                f"It describes {len(surveys)} hosts that differ, so it cannot stand for {count} "
                "nodes. Give a file with all of the job's hosts, or with only one."
            )
        size = fabrics.count(fabrics[0])
        found, fabrics = found[:1] * count, [node // size for node in range(count)]
        if 1 < size < count:
            notes.append(f"Each NVLink domain is assumed to have {size} nodes, as in the file.")

    check_link_count(sum(len(each.links) for each in found))
    document = {
        "version": FORMAT_VERSION,
        "nodes": count,
        **write_node(usual),
        "odd_nodes": odd_nodes,
        "links": {
            f"node{i}.{name}": write_rate(rate)
            for i, each in enumerate(found)
            for name, rate in each.links.items()
        },
        "network": {"pxn": all(each.pxn for each in found)},
        "hosts": names if count == len(surveys) and all(each.host for each in surveys) else [],
        "notes": notes + [_NETWORK_NOTE] * (len(set(fabrics)) > 1),
    }
    if len(set(fabrics)) < count and all(each.node.nvlink_kind == "switch" for each in found):
        first = {fabric: node for node, fabric in reversed(list(enumerate(fabrics)))}
        document["nvlink_domains"] = {"of_node": [first[fabric] for fabric in fabrics]}
    return document


def _notes(hosts: list[str], found: list[SurveyedNode]) -> list[str]:
    """Each note once, with its host unless it holds for all."""
    holders: dict[str, list[str]] = {}
    for host, each in zip(hosts, found, strict=True):
        for note in each.notes:
            holders.setdefault(note, []).append(host)
    return [
        note if len(on) == len(hosts) else f"On {on[0]}{' and others' * (len(on) > 1)}: {note}"
        for note, on in holders.items()
    ]
