"""`bench --planner`: the host's time to plan, from 8 to 1,024 ranks, beside the LP solver HiGHS.

Every plan is for new traffic, so that none can reuse the one before. HiGHS solves the same traffic,
and the time to build its linear program is left out.
"""

import time
import tracemalloc
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
from rich.console import Console

from nimble_moe.bench.formatting import format_seconds, new_table
from nimble_moe.config import Config
from nimble_moe.planning.costs import GPU_COSTS
from nimble_moe.planning.layout import build_layout
from nimble_moe.planning.optimum import MAX_LP_RANKS, LinearProgram
from nimble_moe.planning.pipeline import choose_pipeline
from nimble_moe.planning.planner import Planner
from nimble_moe.planning.schedule import build_byte_schedule
from nimble_moe.planning.scheduler import warm_up
from nimble_moe.topology import Topology
from nimble_moe.topology.rates import format_bytes
from nimble_moe.workloads.routing import zipf
from nimble_moe.workloads.traffic import hotspot

_TOPOLOGIES = ("paper:2", "h100:2", "h100:8", "h100:32", "h100:128")
_BYTES_PER_RANK = 512 << 20
_ROW_BYTES = 512

# Takes a seed and the number of ranks, and returns int64 bytes [senders, receivers].
_TrafficGenerator = Callable[[int, int], np.ndarray]


def benchmark_planner(console: Console) -> None:
    """Time the planner on three kinds of traffic, and print a table for each to `console`."""
    warm_up()
    headers = ("set-up", "plan", "HiGHS", "ratio", "above LP", "+ schedule", "memory")
    generators = {"skewed": _skewed_traffic, "hotspot": _hotspot_traffic, "random": _random_traffic}
    for title, generate in generators.items():
        table = new_table(f"{title}, ranks", *headers)
        for source in _TOPOLOGIES:
            table.add_row(*_measure_table_row(Topology.load(source), generate))
        console.print(table, "")
    console.print(
        "Times are medians, measured on this CPU. The ratio is HiGHS's time over the planner's. "
        '"above LP" is how much longer the plan\'s busiest link takes than the optimum. '
        '"+ schedule" is the time to plan and schedule a call, and "memory" is the peak of both.'
    )


def _skewed_traffic(seed: int, num_ranks: int) -> np.ndarray:
    """Imitate a router: some ranks are more popular than others, and some hold more tokens."""
    rng = np.random.default_rng(seed)
    popularity = zipf(seed, num_ranks, 0.4)
    shares = np.outer(rng.lognormal(0, 0.3, num_ranks), popularity / popularity.sum())
    return (_BYTES_PER_RANK * shares * rng.lognormal(0, 0.2, shares.shape)).astype(np.int64)


def _hotspot_traffic(seed: int, num_ranks: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    return hotspot(num_ranks, _BYTES_PER_RANK, rng.uniform(0.4, 1), int(rng.integers(num_ranks)))


def _random_traffic(seed: int, num_ranks: int) -> np.ndarray:
    shares = np.random.default_rng(seed).lognormal(0, 1, (num_ranks, num_ranks)) / num_ranks
    return (_BYTES_PER_RANK * shares).astype(np.int64)


def _measure_table_row(topology: Topology, generate: _TrafficGenerator) -> list[str]:
    num_ranks = topology.ranks
    start = time.perf_counter()
    planner = Planner(topology, config=Config(routes="planned"))
    set_up_seconds = time.perf_counter() - start
    num_steps = min(max(4096 // num_ranks, 7), 200)
    steps = [generate(seed, num_ranks) for seed in range(num_steps)]

    def plan_and_schedule(traffic: np.ndarray) -> None:
        plan = planner.plan(traffic)
        schedule = build_byte_schedule(
            plan, choose_pipeline(plan, GPU_COSTS), traffic // _ROW_BYTES, rank=0
        )
        build_layout(schedule, rank=0)

    plan_seconds = _median_seconds(partial(planner.plan, traffic) for traffic in steps)
    total_seconds = _median_seconds(partial(plan_and_schedule, traffic) for traffic in steps)
    tracemalloc.start()
    plan_and_schedule(steps[0])
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    highs_cells = ["", "", ""]
    if num_ranks <= MAX_LP_RANKS:
        num_solved = 3 if num_ranks > 16 else 21
        highs_cells = _compare_with_highs(planner, steps[:num_solved], plan_seconds)
    return [
        str(num_ranks),
        format_seconds(set_up_seconds),
        format_seconds(plan_seconds),
        *highs_cells,
        format_seconds(total_seconds),
        format_bytes(peak_bytes),
    ]


def _compare_with_highs(
    planner: Planner, steps: list[np.ndarray], plan_seconds: float
) -> list[str]:
    """Return the cells for HiGHS's time, its ratio to the planner's, and the plans' excess."""
    programs = [LinearProgram(planner.plan(traffic)) for traffic in steps]
    highs_seconds = _median_seconds(program.solve for program in programs)
    over_optimum = [program.plan.seconds / program.solve().seconds for program in programs]
    return [
        format_seconds(highs_seconds),
        f"{highs_seconds / plan_seconds:,.0f}x",
        f"{max(np.mean(over_optimum) - 1, 0):.1%}",
    ]


def _median_seconds(calls: Iterable[Callable[[], object]]) -> float:
    seconds = []
    for call in calls:
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds))
