"""A race as figures. The table is drawn from the JSON, so the two cannot differ."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Column, Table

from nimble_moe import __version__
from nimble_moe.bench.cases import (
    DIRECT,
    NIMBLE,
    Call,
    Case,
    busiest_rank,
    entrants_for,
    median_index,
)
from nimble_moe.config import Config
from nimble_moe.planning.costs import CPU_COSTS, GPU_COSTS
from nimble_moe.planning.planner import Planner
from nimble_moe.planning.simulator import (
    BEST_PEER,
    SCENARIOS,
    WORST_PEER,
    Simulator,
    bound,
    break_even,
    line_rate,
)
from nimble_moe.telemetry.group_stats import relative
from nimble_moe.telemetry.snapshot import TrafficSnapshot
from nimble_moe.topology import Topology
from nimble_moe.topology.rates import format_bytes
from nimble_moe.workloads.routing import Routing

FORMAT_VERSION = 1
_MOST_BOUNDS = 16  # steps of a generated case for which the LP is solved
_REAL_NIC = 50e9  # 400 Gb/s
_REAL_NVLINK = {"mesh": 120e9, "switch": 450e9}  # for topologies with no NIC


class Links(Enum):
    """How a figure was got."""

    GPU = "measured on GPUs, over NCCL"
    TESTBED = "measured on the shaped testbed (CPU, gloo)"
    CPU = "measured on CPUs, over gloo, on links that were not shaped"
    SIMULATED = "simulated by the cost model; results were checked over loopback"


@dataclass
class Race:
    name: str
    case: Case
    topology: Topology
    links: Links
    config: Config  # nimble-moe's
    seconds: dict[str, list[float]] = field(default_factory=dict)
    nic_bytes: dict[str, int] = field(default_factory=dict)
    sent: dict[str, np.ndarray] = field(default_factory=dict)  # [s, d] bytes of one step

    def record(self, entrant: str, seconds: float, nic_bytes: int) -> None:
        self.seconds[entrant].append(seconds)
        self.nic_bytes[entrant] = self.nic_bytes.get(entrant, 0) + nic_bytes

    def to_dict(self) -> dict[str, Any]:
        medians = {name: float(np.median(seconds)) for name, seconds in self.seconds.items()}
        steps = len(self.seconds[NIMBLE])
        steps = steps if self.case.steps else min(steps, _MOST_BOUNDS)
        calls = [self.case.call(step) for step in range(steps)]
        typical = calls[median_index([each.busiest_rank_bytes for each in calls])]
        on_testbed, on_gpus = self.links is Links.TESTBED, self.links is Links.GPU
        limit, direct_limit = (
            float(np.median([seconds(self.topology, *each) for each in calls]))
            for seconds in (bound, line_rate)
        )
        simulated = self._simulated(calls) if on_testbed else {}
        static = medians.keys() & entrants_for(self.case, "").keys() - {NIMBLE}
        best_static = min(static, key=medians.__getitem__)
        over_static = {
            "best_static": best_static,
            "over_best_static": medians[best_static] / medians[NIMBLE],
        }
        return {
            "name": self.name,
            "title": self.case.title,
            "busiest_rank_bytes": typical.busiest_rank_bytes,
            "lp_bound_seconds": limit,
            "direct_share_of_line_rate": direct_limit / medians[DIRECT],
            "over_direct": medians[DIRECT] / medians[NIMBLE],
            "calls_of_file": [len(calls), self.case.steps] if self.case.steps else None,
            **(over_static if len(static) > 1 else {}),
            "predicted_at_400_gbps": None if on_gpus else self._projection(typical),
            **self._snapshot(len(calls)),
            "entrants": {
                name: {
                    "median_seconds": medians[name],
                    "total_seconds": sum(seconds),
                    "simulated_seconds": simulated.get(name),
                    "p99_seconds": float(np.percentile(seconds, 99)),
                    "over_direct": medians[DIRECT] / medians[name],
                    "share_of_lp_bound": limit / medians[name],
                    "nic_bytes": self.nic_bytes[name] // len(seconds) if on_testbed else None,
                    "seconds": seconds,
                }
                for name, seconds in self.seconds.items()
            },
        }

    def _snapshot(self, steps: int) -> dict[str, Any]:
        return snapshot_of_bytes(self.topology, self.sent, self.case, steps) if self.sent else {}

    def _simulated(self, calls: list[Call]) -> dict[str, float]:
        """What `simulate` predicts for the same steps."""
        medians = {}
        for name, config in entrants_for(self.case, "").items():
            simulator = Simulator(self.topology, CPU_COSTS, config)
            runs = (simulator.step(*each) for each in calls)
            medians[name] = float(np.median([run.seconds for run in runs]))
        return medians

    def _projection(self, call: Call) -> dict[str, Any]:
        """One step on the same cluster with 400 Gb/s NICs, where launches count."""
        slow, (workload, row_bytes) = self.topology, call
        if slow.nic_rate:
            real = slow.scaled(_REAL_NIC / slow.nic_rate)
        else:
            real = slow.scaled(_REAL_NVLINK[slow.nvlink_kind] / slow.nvlink_rate)
        ends = SCENARIOS[BEST_PEER], SCENARIOS[WORST_PEER]
        stock, ours = (
            Simulator(real, GPU_COSTS, c).estimates(workload, row_bytes, ends)
            for c in (None, self.config)
        )
        gains = [a.breakdown.total / b.breakdown.total for a, b in zip(stock, ours, strict=True)]
        even = break_even(real, GPU_COSTS, self.config, workload)
        return {
            "over_direct": gains[0],
            "over_direct_range": sorted(gains),
            "break_even_bytes": even and even * busiest_rank(workload),
        }


def document_of(topology: Topology, times_are: str, cases: list[dict]) -> dict[str, Any]:
    """What --json writes, and `report` reads."""
    about = {"version": FORMAT_VERSION, "nimble_moe": __version__, "times_are": times_are}
    return about | {"topology": topology.to_dict(), "cases": cases}


def snapshot_of_bytes(
    topology: Topology, sent: dict[str, np.ndarray], case: Case, steps: int
) -> dict[str, Any]:
    """From the bytes that the entrants handed to the transport."""
    plans = (Planner(topology).direct(sent[name].astype(np.int64)) for name in (DIRECT, NIMBLE))
    return describe_snapshot(TrafficSnapshot(*plans), case, steps)


def describe_snapshot(
    snapshot: TrafficSnapshot, case: Case, steps: int, passes: int = 1
) -> dict[str, Any]:
    """A case's pictures, and its busiest link over so many passes."""
    loads: dict[str, np.ndarray] = {}
    for step in range(steps):
        if isinstance(routing := case.workload(step), Routing):
            ids, layer = np.concatenate(routing.expert_ids).ravel(), case.layer(step)
            if layer in loads and len(loads[layer]) != routing.num_experts:
                layer += f", {routing.num_experts} experts"
            loads[layer] = loads.get(layer, 0) + np.bincount(
                ids[ids >= 0], None, routing.num_experts
            )
    if busiest := snapshot.busiest():
        busiest["seconds"] *= passes
    return {"busiest": busiest, "pictures": snapshot.pictures() | {"experts": relative(loads)}}


def format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:#.3g}".rstrip(".") + " ms"


def format_ratio(ratio: float) -> str:
    return f"{ratio:.2f}x"


def format_range(ends: list[float], format_end: Callable[[float], str]) -> str:
    """As "1.20 to 3.40 ms", or one figure if the ends look alike."""
    low, high = map(format_end, ends)
    return high if low == high else f"{low.removesuffix(' ' + high.split()[-1])} to {high}"


def describe_totals(case: dict[str, Any]) -> str:
    """A file's calls may differ so much that their median says little, so they are summed too."""
    replayed, held = case.get("calls_of_file") or (1, 1)
    if replayed == held == 1:
        return ""
    stock, ours = (case["entrants"][name]["total_seconds"] for name in (DIRECT, NIMBLE))
    return (
        f"{replayed} replayed calls, from a file of {held}, take {format_seconds(stock)} direct "
        f"and {format_seconds(ours)} through nimble-moe in all: {stock / ours:.2f}x."
    )


def new_console() -> Console:
    """Paths and names that users give stay text."""
    return Console(markup=False, highlight=False, emoji=False)


def new_table(*headers: str) -> Table:
    figures = (Column(header, justify="right") for header in headers[1:])
    return Table(headers[0], *figures, box=box.SIMPLE_HEAD, show_edge=False)


def show(console: Console, race: dict[str, Any]) -> None:
    counted = bool(race["entrants"][DIRECT]["nic_bytes"])
    table = new_table("", "median", "p99", "ratio", "of bound", *["on NICs"] * counted)
    for name, entrant in race["entrants"].items():
        table.add_row(
            name,
            format_seconds(entrant["median_seconds"]),
            format_seconds(entrant["p99_seconds"]),
            f"{entrant['over_direct']:.2f}x",
            f"{entrant['share_of_lp_bound']:.0%}",
            *([format_bytes(entrant["nic_bytes"])] if counted else []),
            style="bold green" if name == NIMBLE else None,
        )
    if limit := race["lp_bound_seconds"]:
        ratio = race["entrants"][DIRECT]["median_seconds"] / limit
        table.add_row("optimum (LP bound)", format_seconds(limit), "", f"{ratio:.2f}x", style="dim")
    size = format_bytes(race["busiest_rank_bytes"])
    console.print(f"\n{race['title']}, {size} on the busiest rank", style="bold")
    console.print(table)
    share, static = race["direct_share_of_line_rate"], race.get("over_best_static")
    console.print(
        f" {race['over_direct']:.2f}x over direct (at {share:.0%} of line rate)"
        + (f", {static:.2f}x over the best static policy" if static else "")
    )
    if totals := describe_totals(race):
        console.print(f" {totals}")
    if predicted := race["predicted_at_400_gbps"]:
        even = predicted["break_even_bytes"]
        gain = f"breaks even at {format_bytes(even)}" if even else "no gain at any size"
        ratios = format_range(predicted["over_direct_range"], format_ratio)
        console.print(f" predicted at 400 Gb/s: {ratios}; {gain}")
