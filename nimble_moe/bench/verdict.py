"""Whether nimble-moe is worth switching on for a model, from a simulation of one MoE layer.

It compares nimble-moe with the stock path over forward and backward. Where a prediction is a range
(see forecast.py), the advice and the break-even point go by the end that is worse for nimble-moe.
"""

import math

import numpy as np
from rich.console import Console

from nimble_moe.bench.case import Case
from nimble_moe.bench.costs_file import MeasuredCosts
from nimble_moe.bench.entrants import DIRECT, NIMBLE
from nimble_moe.bench.forecast import assumed_costs, range_ends, scenarios_for
from nimble_moe.bench.formatting import format_range, format_ratio, format_seconds, new_table
from nimble_moe.bench.results import Figures
from nimble_moe.config import Config
from nimble_moe.planning.costs import Costs
from nimble_moe.planning.simulator import CLEAR_GAIN, SLOW_NVLINK, Simulator
from nimble_moe.topology import Topology
from nimble_moe.topology.rates import format_bytes
from nimble_moe.workloads.models import Model
from nimble_moe.workloads.routing import Routing
from nimble_moe.workloads.scaling import scale_routing

_PASSES = {"forward": "forward", "backward": "backward", "total": "both"}  # with their row's label
# The search for the break-even point.
_START_BYTES = 256 << 20  # that a rank sends under stock, in the first batch that is tried
_MAX_TOKENS = 1 << 16  # on a rank
_MAX_EXPERT_IDS = 1 << 24  # over all ranks, which lowers that limit in a large group
_MAX_DRAWN_TOKENS = 4096  # larger batches repeat these tokens, since drawing is the slow part
_PRECISION = 1.04  # the search ends once its two bounds are within this ratio


def make_verdict(
    model: Model, case: Case, topology: Topology, steps: int, measured: MeasuredCosts | None = None
) -> Figures:
    """Simulate a model's MoE layer, forward and backward, and advise on nimble-moe.

    Args:
        model: The layer's shape.
        case: The model's case, which sets the batch size.
        topology: One expert-parallel group.
        steps: How many of the case's steps the median times are taken over.
        measured: Costs that replace the built-in ones.

    Returns:
        Plain JSON, whose keys docs/simulate.md lists.
    """
    scenarios = scenarios_for(topology, measured)
    ends = range_ends(scenarios)
    routings = [each for each in map(case.workload, range(steps)) if isinstance(each, Routing)]
    results = _simulate(topology, routings, case.row_bytes, scenarios)
    stock, nimble = results[DIRECT], results[NIMBLE]

    def time_figures(name: str) -> Figures:
        return {
            "stock_seconds": sorted(stock[end][name] for end in ends),
            "nimble_seconds": sorted(nimble[end][name] for end in ends),
            "gain": sorted(stock[end][name] / nimble[end][name] for end in ends),
        }

    max_tokens = min(_MAX_TOKENS, max(_MAX_EXPERT_IDS // (topology.ranks * model.top_k), 1))
    at_ends = {end: scenarios[end] for end in ends}
    verdict = {
        "hidden": model.hidden,
        "experts": model.experts,
        "top_k": model.top_k,
        "groups": list(model.groups),
        "ep": topology.ranks,
        "tokens": len(routings[0].expert_ids[0]),
        **{name: time_figures(name) for name in _PASSES},
        "saved_seconds": sorted(stock[end]["total"] - nimble[end]["total"] for end in ends),
        "gain_with_slow_nvlink": (
            stock[SLOW_NVLINK]["total"] / nimble[SLOW_NVLINK]["total"]
            if SLOW_NVLINK in scenarios
            else None
        ),
        "stock_buffer_bytes": round(max(stock[end]["buffer_bytes"] for end in ends)),
        "nimble_buffer_bytes": round(max(nimble[end]["buffer_bytes"] for end in ends)),
        "break_even_tokens": _find_break_even(model, topology, at_ends, max_tokens),
        "max_tokens_tried": max_tokens,
    }
    return verdict | _advise(verdict)


def _simulate(
    topology: Topology, routings: list[Routing], row_bytes: int, scenarios: dict[str, Costs]
) -> dict[str, dict[str, dict[str, float]]]:
    """Return the median seconds of each pass, and the largest buffers, by entrant and scenario."""
    results: dict[str, dict[str, dict[str, float]]] = {DIRECT: {}, NIMBLE: {}}
    for entrant, config in ((DIRECT, None), (NIMBLE, Config())):
        simulator = Simulator(topology, assumed_costs(topology), config)
        steps = [simulator.estimates(each, row_bytes, [*scenarios.values()]) for each in routings]
        for scenario, estimates in zip(scenarios, zip(*steps, strict=True), strict=True):
            forward = float(np.median([each.seconds for each in estimates]))
            backward = float(np.median([each.backward_seconds for each in estimates]))
            results[entrant][scenario] = {
                "forward": forward,
                "backward": backward,
                "total": forward + backward,
                "buffer_bytes": max(each.buffer_bytes for each in estimates),
            }
    return results


def _find_break_even(
    model: Model, topology: Topology, scenarios: dict[str, Costs], max_tokens: int
) -> int | None:
    """Return the batch size above which nimble-moe wins in all scenarios, to two digits.

    Tiny batches can win too, where stock's host code is the slower. So the search starts at a large
    batch. The result is 1 if no batch loses, and None if `max_tokens` loses.
    """
    row_bytes = 2 * model.hidden
    start = min(-(-_START_BYTES // (row_bytes * model.top_k)), max_tokens)
    num_drawn = min(start, _MAX_DRAWN_TOKENS)
    drawn = model.routing(0, topology.ranks, num_drawn)

    def wins(tokens: int) -> bool:
        routing = scale_routing(drawn, topology.ranks, tokens / num_drawn)
        found = _simulate(topology, [routing], row_bytes, scenarios)
        return all(found[NIMBLE][key]["total"] < found[DIRECT][key]["total"] for key in scenarios)

    losing = winning = start
    if wins(start):
        while (losing := winning // 2) and wins(losing):
            winning = losing
    else:
        while losing < max_tokens and not wins(winning := min(2 * losing, max_tokens)):
            losing = winning
        if losing >= max_tokens:
            return None
    while winning > max(losing * _PRECISION, losing + 1):
        middle = (losing + winning) // 2
        losing, winning = (losing, middle) if wins(middle) else (middle, winning)
    return int(float(f"{winning:.2g}"))


def _advise(verdict: Figures) -> Figures:
    """Return the advice as one word, and as a sentence."""
    low, high = verdict["total"]["gain"]
    gain = format_range([low, high], format_ratio)
    speed = f"dispatch and combine would run at {gain} of stock's speed"
    if low >= CLEAR_GAIN and verdict["tokens"] < (verdict["break_even_tokens"] or math.inf):
        advice = "measure"
        sentence = (
            f"Measure before you switch nimble-moe on: {speed}, but so small a batch saves only "
            "host time, which fused permutation would save too"
        )
    elif low >= CLEAR_GAIN:
        saved = format_range(verdict["saved_seconds"], format_seconds)
        advice = "on"
        sentence = f"Switch nimble-moe on: {speed}, which saves {saved} a layer and microbatch"
        if (slow := verdict["gain_with_slow_nvlink"]) and slow < CLEAR_GAIN:
            sentence += f", unless NCCL is slow on NVLink ({format_ratio(slow)})"
    elif high > 1:
        advice = "measure"
        sentence = f"Measure before you switch nimble-moe on: {speed}, too close to call"
    else:
        lost = format_range(sorted(-each for each in verdict["saved_seconds"]), format_seconds)
        advice = "off"
        sentence = f"Leave nimble-moe off: {speed}, which loses {lost} a layer and microbatch"
    return {"advice": advice, "sentence": f"{sentence}."}


def describe_break_even(verdict: Figures) -> str:
    """Say from which batch size nimble-moe is the quicker, given what `make_verdict` returned."""
    tokens = verdict["break_even_tokens"]
    if tokens is None:
        return f"none up to {verdict['max_tokens_tried']:,} tokens a GPU"
    return "any batch size" if tokens == 1 else f"about {tokens:,} tokens a GPU"


def print_verdict(console: Console, verdict: Figures) -> None:
    """Print both passes' times, the memory, the break-even point and the advice.

    Args:
        console: Where to print.
        verdict: What `make_verdict` returned.
    """
    groups_per_token, num_groups = verdict["groups"]
    groups = f" within {groups_per_token} of {num_groups} groups" if num_groups > 1 else ""
    heading = "One MoE layer: hidden size {hidden}, top-{top_k} of {experts} experts"
    console.print(f"\n{heading.format_map(verdict)}{groups}", style="bold")
    table = new_table("dispatch and combine", "stock", NIMBLE, "gain")
    for name, label in _PASSES.items():
        times = verdict[name]
        table.add_row(
            label,
            format_range(times["stock_seconds"], format_seconds),
            format_range(times["nimble_seconds"], format_seconds),
            format_range(times["gain"], format_ratio),
        )
    console.print(table)
    stock, nimble = (format_bytes(verdict[f"{key}_buffer_bytes"]) for key in ("stock", "nimble"))
    break_even = describe_break_even(verdict)
    console.print(f" Extra memory: {nimble} of temporary buffers a GPU. Stock's own take {stock}.")
    console.print(f" Break-even: {break_even}. This microbatch has {verdict['tokens']:,}.")
    console.print(f"\n{verdict['sentence']}", style="bold", soft_wrap=True)
