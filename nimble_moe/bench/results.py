"""The JSON document that `bench`, `simulate` and `demo` produce, and that `report` reads."""

from enum import Enum
from typing import Any

import numpy as np

from nimble_moe import __version__
from nimble_moe.bench.case import Case
from nimble_moe.bench.entrants import DIRECT, NIMBLE
from nimble_moe.bench.formatting import format_ratio, format_seconds
from nimble_moe.planning.planner import Planner
from nimble_moe.telemetry.group_stats import relative_loads
from nimble_moe.telemetry.snapshot import TrafficSnapshot
from nimble_moe.topology import Topology
from nimble_moe.topology.rates import format_bytes
from nimble_moe.workloads.routing import Routing

FORMAT_VERSION = 1

Figures = dict[str, Any]  # results as plain JSON, most often those of one case


class Links(Enum):
    """What a job's traffic crosses. Each value completes the sentence "Times are ..."."""

    GPU = "measured on GPUs, over NCCL"
    TESTBED = "measured on the shaped testbed (CPU, gloo)"
    CPU = "measured on CPUs, over gloo, on links that were not shaped"
    SIMULATED = "simulated by the cost model; results were checked over loopback"


def make_document(topology: Topology, times_are: str, cases: list[Figures]) -> dict[str, Any]:
    """Build the document that `--json` writes.

    Args:
        topology: The cluster that the times are for.
        times_are: How the times were obtained: a value of Links, or "simulated".
        cases: Each case's figures. The document holds this list itself, and not a copy.

    Returns:
        Plain JSON, with the versions of the format and of nimble-moe.
    """
    return {
        "version": FORMAT_VERSION,
        "nimble_moe": __version__,
        "times_are": times_are,
        "topology": topology.to_dict(),
        "cases": cases,
    }


def measured_snapshot(topology: Topology, sent: dict[str, np.ndarray]) -> TrafficSnapshot:
    """Put the bytes [senders, receivers] that each entrant sent onto the topology's links."""
    plans = (Planner(topology).direct(sent[name].astype(np.int64)) for name in (DIRECT, NIMBLE))
    return TrafficSnapshot(*plans)


def snapshot_figures(
    snapshot: TrafficSnapshot, case: Case, num_steps: int, num_passes: int = 1
) -> Figures:
    """Return nimble-moe's busiest link, and the numbers behind a report's pictures.

    Args:
        snapshot: The traffic of one typical step.
        case: The case that the step belongs to.
        num_steps: How many of the case's steps count towards the experts' loads.
        num_passes: How often a step sends the snapshot's traffic. It multiplies the link's time.
    """
    if busiest := snapshot.describe_busiest_link():
        busiest["seconds"] *= num_passes
    experts = relative_loads(_tokens_per_expert(case, num_steps))
    return {"busiest": busiest, "pictures": snapshot.pictures() | {"experts": experts}}


def _tokens_per_expert(case: Case, num_steps: int) -> dict[str, np.ndarray]:
    """Sum each expert's tokens over the steps of each layer."""
    loads: dict[str, np.ndarray] = {}
    for step in range(num_steps):
        routing = case.workload(step)
        if not isinstance(routing, Routing):
            continue
        layer = case.layer_name(step)
        if layer in loads and len(loads[layer]) != routing.num_experts:
            layer += f", {routing.num_experts} experts"  # two layers share one name
        loads[layer] = loads.get(layer, 0) + routing.rows_per_expert()
    return loads


def describe_case(figures: Figures) -> str:
    """Return the heading above a case's table."""
    return f"{figures['title']}, {format_bytes(figures['busiest_rank_bytes'])} on the busiest rank"


def describe_totals(figures: Figures) -> str:
    """Sum up a replayed file, whose calls may differ so much that their median says little.

    Args:
        figures: One case of a document.

    Returns:
        A sentence, or "" for a generated case or a file of a single call.
    """
    num_replayed, num_in_file = figures.get("calls_of_file") or (1, 1)
    if num_replayed == num_in_file == 1:
        return ""
    direct, nimble = (figures["entrants"][name]["total_seconds"] for name in (DIRECT, NIMBLE))
    return (
        f"{num_replayed} replayed calls, from a file of {num_in_file}, take "
        f"{format_seconds(direct)} direct and {format_seconds(nimble)} through nimble-moe in all: "
        f"{format_ratio(direct / nimble)}."
    )
