"""`nimble-moe demo`: a real expert layer on a real model's routing, and then a hotspot."""

from typing import Any

from rich.console import Console
from torch import Tensor

from nimble_moe.bench.case import Case, Size
from nimble_moe.bench.cases import GENERIC_CASES
from nimble_moe.bench.entrants import DIRECT, NIMBLE, Entrants, row_style
from nimble_moe.bench.expert_layer import HIDDEN_SIZE, expert_layer_steps
from nimble_moe.bench.formatting import format_ratio, format_seconds, new_console, new_table
from nimble_moe.bench.job import Job, StepMeasurement
from nimble_moe.bench.link_chart import draw_links
from nimble_moe.bench.race import take_turns
from nimble_moe.bench.results import (
    Figures,
    Links,
    make_document,
    measured_snapshot,
    snapshot_figures,
)
from nimble_moe.bench.steps import StepFactory, all_to_all_steps, max_relative_error
from nimble_moe.config import Config
from nimble_moe.workloads.routing import granite

_GRANITE_LAYER = 12
_DEDUP_TOLERANCE = 1e-5  # dedup mode adds in another order than the stock path


def run_demo(job: Job, num_tokens: int) -> dict[str, Any]:
    """Run both cases of the demo. This call is collective, and only rank 0 prints.

    Args:
        job: The ranks.
        num_tokens: The tokens on each rank. The hotspot grows in proportion.

    Returns:
        A document of both cases, from which the report is drawn.

    Raises:
        AssertionError: nimble-moe's results differ from the stock path's.
    """
    console = new_console()
    console.quiet = job.rank > 0
    exact = Config("exact", job.source, fp8=False, spare_experts=0)
    dedup = Config("dedup", job.source, fp8=False, spare_experts=0)
    console.print(f"{job.topology}\nTimes are {job.links.value}.")

    case = _layer_case(job, num_tokens)
    entrants: Entrants = {DIRECT: None, f"{NIMBLE}, exact mode": exact, NIMBLE: dedup}
    make_step = expert_layer_steps(job, case, entrants)
    layer = _demonstrate(console, job, case, entrants, make_step, num_passes=2)

    case = _hotspot_case(job, num_tokens)
    entrants = {DIRECT: None, NIMBLE: exact}
    make_step = all_to_all_steps(job, case, entrants)
    hotspot = _demonstrate(console, job, case, entrants, make_step, num_passes=1)
    return make_document(job.topology, job.links.value, [layer, hotspot])


def _layer_case(job: Job, num_tokens: int) -> Case:
    routing = granite(_GRANITE_LAYER, [num_tokens] * job.topology.ranks)
    return Case(
        f"An expert layer, forward and backward: Granite's routing, {num_tokens} tokens a rank",
        row_bytes=4 * HIDDEN_SIZE,
        workload=lambda step: routing,
        layer_name=lambda step: f"layer {_GRANITE_LAYER}",
    )


def _hotspot_case(job: Job, num_tokens: int) -> Case:
    size = Size(megabytes=Size().megabytes * num_tokens / 512)
    case = GENERIC_CASES["hotspot"](job.topology, size)
    return case._replace(title="A hotspot: every rank sends 90% of its data to rank 0")


def _demonstrate(
    console: Console,
    job: Job,
    case: Case,
    entrants: Entrants,
    make_step: StepFactory,
    num_passes: int,
) -> Figures:
    """Time one step of each entrant after a warm-up, and print the links' loads and the times.

    `num_passes` is 2 for a step that has a backward pass. It matters only where times are
    simulated, since the cost model predicts a single pass, without the experts.
    """
    console.print(f"\n{case.title}", style="bold")
    measurements: dict[str, StepMeasurement] = {}
    outputs = {}
    for step, stage in enumerate(("warming up", "timing")):
        console.print(f" {stage}:", end="", style="dim")
        for name, measurement, tensors in take_turns(job, case, entrants, make_step, step):
            console.print(f" {name};", end="", style="dim")
            measurements[name] = measurement
            outputs[name] = tensors
        console.print()

    is_simulated = job.links is Links.SIMULATED
    factor = num_passes if is_simulated else 1
    seconds = {name: measurements[name].seconds * factor for name in entrants}
    table = new_table("", "simulated time" if is_simulated else "time", "ratio", "results")
    for name, config in entrants.items():
        table.add_row(
            name,
            format_seconds(seconds[name]),
            format_ratio(seconds[DIRECT] / seconds[name]),
            _check_against_direct(job, name, config, outputs),
            style=row_style(name),
        )
    sent = {name: measurements[name].sent for name in (DIRECT, NIMBLE)}
    console.print("", draw_links(job.topology, sent, console.options.ascii_only), "", table)
    return {
        "title": case.title,
        "busiest_rank_bytes": case.call(0).busiest_rank_bytes,
        "over_direct": seconds[DIRECT] / seconds[NIMBLE],
        "entrants": {name: {"median_seconds": seconds[name]} for name in entrants},
        **snapshot_figures(measured_snapshot(job.topology, sent), case, num_steps=1),
    }


def _check_against_direct(
    job: Job, name: str, config: Config | None, outputs: dict[str, list[Tensor]]
) -> str:
    """Compare an entrant's results with the stock path's, and return the table's verdict."""
    error = max_relative_error(job, outputs[name], outputs[DIRECT])
    if config is None:
        return ""
    if error > (_DEDUP_TOLERANCE if config.mode == "dedup" else 0):
        raise AssertionError(f"{name} differs from direct by {error:.1e}.")
    return f"same to {error:.0e} (rounding)" if error else "identical"
