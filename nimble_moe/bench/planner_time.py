"""What planning costs the host, from 8 to 1,024 ranks, beside HiGHS on the same traffic.

Every plan is for new traffic, so none can reuse the last. HiGHS is timed without building its LP.
"""

import time
import tracemalloc
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from rich.console import Console

from nimble_moe.bench.results import format_seconds, new_table
from nimble_moe.config import Config
from nimble_moe.planning.costs import GPU_COSTS
from nimble_moe.planning.layout import build_layout
from nimble_moe.planning.optimum import MOST_RANKS, Program
from nimble_moe.planning.pipeline import choose_pipeline
from nimble_moe.planning.planner import Planner
from nimble_moe.planning.schedule import cut
from nimble_moe.planning.scheduler import warm_up
from nimble_moe.topology import Topology
from nimble_moe.topology.rates import format_bytes
from nimble_moe.workloads.routing import zipf
from nimble_moe.workloads.traffic import hotspot

_SOURCES = ("paper:2", "h100:2", "h100:8", "h100:32", "h100:128")
_PER_RANK, _UNIT = 512 << 20, 512


def _skewed(seed: int, ranks: int) -> np.ndarray:
    """As a router makes it: some ranks are more popular, and some hold more tokens."""
    rng, popularity = np.random.default_rng(seed), zipf(seed, ranks, 0.4)
    shares = np.outer(rng.lognormal(0, 0.3, ranks), popularity / popularity.sum())
    return (_PER_RANK * shares * rng.lognormal(0, 0.2, shares.shape)).astype(np.int64)


def _hotspot(seed: int, ranks: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    return hotspot(ranks, _PER_RANK, rng.uniform(0.4, 1), int(rng.integers(ranks)))


def _random(seed: int, ranks: int) -> np.ndarray:
    shares = np.random.default_rng(seed).lognormal(0, 1, (ranks, ranks)) / ranks
    return (_PER_RANK * shares).astype(np.int64)


def report(console: Console) -> None:
    warm_up()
    headers = ("set-up", "plan", "HiGHS", "ratio", "above LP", "+ schedule", "memory")
    for title, make in (("skewed", _skewed), ("hotspot", _hotspot), ("random", _random)):
        table = new_table(f"{title}, ranks", *headers)
        for source in _SOURCES:
            table.add_row(*_row(Topology.load(source), make))
        console.print(table, "")
    console.print("Medians, measured on this CPU. Memory is the peak of one plan and schedule.")


def _row(topology: Topology, make: Callable[[int, int], np.ndarray]) -> list[str]:
    ranks, began = topology.ranks, time.perf_counter()
    planner = Planner(topology, config=Config(routes="planned"))
    set_up = time.perf_counter() - began
    steps = [make(seed, ranks) for seed in range(min(max(4096 // ranks, 7), 200))]

    def schedule(traffic: np.ndarray) -> None:
        plan = planner.plan(traffic)
        build_layout(cut(plan, choose_pipeline(plan, GPU_COSTS), traffic // _UNIT, rank=0), rank=0)

    plan, whole = (
        _median(partial(work, each) for each in steps) for work in (planner.plan, schedule)
    )
    tracemalloc.start()
    schedule(steps[0])
    memory = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    against = ["", "", ""]
    if ranks <= MOST_RANKS:
        programs = [Program(planner.plan(each)) for each in steps[: 3 if ranks > 16 else 21]]
        highs = _median(program.solve for program in programs)
        gaps = [program.plan.seconds / program.solve().seconds for program in programs]
        against = [
            format_seconds(highs),
            f"{highs / plan:,.0f}x",
            f"{max(np.mean(gaps) - 1, 0):.1%}",
        ]
    times = map(format_seconds, (set_up, plan))
    return [str(ranks), *times, *against, format_seconds(whole), format_bytes(memory)]


def _median(calls: Iterable[Callable[[], Any]]) -> float:
    seconds = []
    for call in calls:
        began = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - began)
    return float(np.median(seconds))
