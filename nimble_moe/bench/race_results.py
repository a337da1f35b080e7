"""The times of one race, as JSON and as a table.

The table is drawn from the JSON, so the two cannot differ.
"""

from dataclasses import dataclass, field

import numpy as np
from rich.console import Console

from nimble_moe.bench.case import Call, Case, busiest_rank_rows, median_index
from nimble_moe.bench.entrants import DIRECT, NIMBLE, default_entrants, row_style
from nimble_moe.bench.formatting import format_range, format_ratio, format_seconds, new_table
from nimble_moe.bench.results import (
    Figures,
    Links,
    describe_case,
    describe_totals,
    measured_snapshot,
    snapshot_figures,
)
from nimble_moe.config import Config
from nimble_moe.planning.costs import CPU_COSTS, GPU_COSTS
from nimble_moe.planning.simulator import (
    BEST_PEER,
    SCENARIOS,
    WORST_PEER,
    Simulator,
    bound,
    break_even,
    line_rate,
)
from nimble_moe.topology import Topology
from nimble_moe.topology.rates import format_bytes

_MAX_LP_STEPS = 16  # the LP is solved for at most this many steps of a generated case
# The rates of real hardware, in bytes a second, to which a testbed's topology is scaled up.
_REAL_NIC_RATE = 50e9  # 400 Gb/s
_REAL_NVLINK_RATES = {"mesh": 120e9, "switch": 450e9}  # for a topology with no NIC


@dataclass
class RaceResults:
    """What was measured for one case.

    Attributes:
        name: The case's name on the command line.
        case: The case that was run.
        topology: The cluster that it ran on.
        links: How the times were obtained.
        config: nimble-moe's settings, for the prediction on real hardware.
        seconds: Each entrant's time in every step.
        nic_bytes: The bytes that each entrant put on the testbed's NICs, over all steps.
        sent: Each entrant's bytes [senders, receivers] in one typical step, for the pictures.
    """

    name: str
    case: Case
    topology: Topology
    links: Links
    config: Config
    seconds: dict[str, list[float]] = field(default_factory=dict)
    nic_bytes: dict[str, int] = field(default_factory=dict)
    sent: dict[str, np.ndarray] = field(default_factory=dict)

    def record(self, entrant: str, seconds: float, nic_bytes: int) -> None:
        """Add one step of an entrant."""
        self.seconds[entrant].append(seconds)
        self.nic_bytes[entrant] = self.nic_bytes.get(entrant, 0) + nic_bytes

    def to_dict(self) -> Figures:
        """Return the times as JSON, beside the LP's bound and the simulator's predictions."""
        case, topology = self.case, self.topology
        medians = {name: float(np.median(seconds)) for name, seconds in self.seconds.items()}
        num_steps = len(self.seconds[NIMBLE])
        if not case.num_file_steps:
            num_steps = min(num_steps, _MAX_LP_STEPS)
        calls = [case.call(step) for step in range(num_steps)]
        typical = calls[median_index([call.busiest_rank_bytes for call in calls])]
        lp_bound = float(np.median([bound(topology, *call) for call in calls]))
        at_line_rate = float(np.median([line_rate(topology, *call) for call in calls]))
        figures = {
            "name": self.name,
            "title": case.title,
            "busiest_rank_bytes": typical.busiest_rank_bytes,
            "lp_bound_seconds": lp_bound,
            "direct_share_of_line_rate": at_line_rate / medians[DIRECT],
            "over_direct": medians[DIRECT] / medians[NIMBLE],
            "calls_of_file": [num_steps, case.num_file_steps] if case.num_file_steps else None,
            **self._compare_with_best_static(medians),
            "predicted_at_400_gbps": (
                None if self.links is Links.GPU else self._predict_at_400_gbps(typical)
            ),
        }
        if self.sent:
            figures |= snapshot_figures(measured_snapshot(topology, self.sent), case, num_steps)
        figures["entrants"] = self._entrant_figures(medians, lp_bound, calls)
        return figures

    def _compare_with_best_static(self, medians: dict[str, float]) -> Figures:
        """Return the gain over the fastest baseline, or nothing if direct was the only one."""
        baselines = medians.keys() & (default_entrants(self.case).keys() - {NIMBLE})
        if len(baselines) < 2:
            return {}
        best = min(baselines, key=medians.__getitem__)
        return {"best_static": best, "over_best_static": medians[best] / medians[NIMBLE]}

    def _entrant_figures(
        self, medians: dict[str, float], lp_bound: float, calls: list[Call]
    ) -> dict[str, Figures]:
        on_testbed = self.links is Links.TESTBED
        simulated = self._simulate_medians(calls) if on_testbed else {}
        return {
            name: {
                "median_seconds": medians[name],
                "total_seconds": sum(seconds),
                "simulated_seconds": simulated.get(name),
                "p99_seconds": float(np.percentile(seconds, 99)),
                "over_direct": medians[DIRECT] / medians[name],
                "share_of_lp_bound": lp_bound / medians[name],
                "nic_bytes": self.nic_bytes[name] // len(seconds) if on_testbed else None,
                "seconds": seconds,
            }
            for name, seconds in self.seconds.items()
        }

    def _simulate_medians(self, calls: list[Call]) -> dict[str, float]:
        """Return the median time that `simulate` predicts for each entrant on the testbed."""
        medians = {}
        for name, config in default_entrants(self.case, fp8=False).items():
            simulator = Simulator(self.topology, CPU_COSTS, config)
            medians[name] = float(np.median([simulator.step(*call).seconds for call in calls]))
        return medians

    def _predict_at_400_gbps(self, call: Call) -> Figures:
        """Simulate a step at the link rates of real hardware, where launches and copies count."""
        if self.topology.nic_rate:
            factor = _REAL_NIC_RATE / self.topology.nic_rate
        else:
            factor = _REAL_NVLINK_RATES[self.topology.nvlink_kind] / self.topology.nvlink_rate
        real = self.topology.scaled(factor)
        scenarios = SCENARIOS[BEST_PEER], SCENARIOS[WORST_PEER]
        direct = Simulator(real, GPU_COSTS, None).estimates(*call, scenarios)
        nimble = Simulator(real, GPU_COSTS, self.config).estimates(*call, scenarios)
        gains = [a.breakdown.total / b.breakdown.total for a, b in zip(direct, nimble, strict=True)]
        min_row_bytes = break_even(real, GPU_COSTS, self.config, call.workload)
        return {
            "over_direct": gains[0],
            "over_direct_range": sorted(gains),
            "break_even_bytes": min_row_bytes and min_row_bytes * busiest_rank_rows(call.workload),
        }


def print_race(console: Console, figures: Figures) -> None:
    """Print what `RaceResults.to_dict` returned, as a table with a summary below."""
    direct = figures["entrants"][DIRECT]
    headers = ["median", "p99", "ratio", "of bound"]
    if direct["nic_bytes"]:
        headers.append("on NICs")
    table = new_table("", *headers)
    for name, entrant in figures["entrants"].items():
        cells = [
            format_seconds(entrant["median_seconds"]),
            format_seconds(entrant["p99_seconds"]),
            format_ratio(entrant["over_direct"]),
            f"{entrant['share_of_lp_bound']:.0%}",
        ]
        if direct["nic_bytes"]:
            cells.append(format_bytes(entrant["nic_bytes"]))
        table.add_row(name, *cells, style=row_style(name))
    if lp_bound := figures["lp_bound_seconds"]:
        ratio = format_ratio(direct["median_seconds"] / lp_bound)
        table.add_row("optimum (LP bound)", format_seconds(lp_bound), "", ratio, style="dim")
    console.print(f"\n{describe_case(figures)}", style="bold")
    console.print(table)
    for line in _summary_lines(figures):
        console.print(f" {line}")


def _summary_lines(figures: Figures) -> list[str]:
    gains = (
        f"{format_ratio(figures['over_direct'])} over direct "
        f"(at {figures['direct_share_of_line_rate']:.0%} of line rate)"
    )
    if over_best_static := figures.get("over_best_static"):
        gains += f", {format_ratio(over_best_static)} over the best static policy"
    lines = [gains]
    if totals := describe_totals(figures):
        lines.append(totals)
    if predicted := figures["predicted_at_400_gbps"]:
        ratios = format_range(predicted["over_direct_range"], format_ratio)
        size = predicted["break_even_bytes"]
        outlook = f"breaks even at {format_bytes(size)}" if size else "no gain at any size"
        lines.append(f"predicted at 400 Gb/s: {ratios}; {outlook}")
    return lines
