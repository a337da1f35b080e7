"""Compiles the host's part of a dispatch with numba, or loads it from numba's cache on disk.

Every dispatch needs the closed form, so that is compiled when the first layer is built. To shorten
the wait, each rank compiles a different part, and then loads the others' parts from the cache. The
window route is compiled when a group opens its windows, and lending when a layer has spare slots.
The planner's solver takes the longest and few jobs need it, so it is compiled at its first use.
"""

import gc
from functools import cache

import numpy as np

from nimble_moe.config import Config
from nimble_moe.dispatch.counts import unpack_records
from nimble_moe.dispatch.lending_counts import read_loads
from nimble_moe.dispatch.lent_rows import TokenBitmaps, apply_loans
from nimble_moe.dispatch.schedule import build_schedule
from nimble_moe.dispatch.schedule_tables import ScheduleSpec
from nimble_moe.dispatch.window_schedule import build_window_schedule
from nimble_moe.planning import scheduler
from nimble_moe.planning.costs import GPU_COSTS
from nimble_moe.planning.jit import showing_progress
from nimble_moe.planning.loans import ExpertShape, LoanPlanner
from nimble_moe.planning.route_names import PLANNER, RAILS, WINDOWS
from nimble_moe.planning.routing_counts import token_traffic
from nimble_moe.planning.token_blocks import chunk_edges
from nimble_moe.planning.token_costs import RouteLoad
from nimble_moe.planning.token_planner import TokenPlanner, TokenTraffic
from nimble_moe.topology import Topology
from nimble_moe.workloads.routing import balanced

_RANKS = 8  # of the sample dispatch
_NO_PIECES = np.empty((0, 8), np.int64)  # so that a part need not compile the split first


@cache
def compile_share_of_closed_form(rank: int, size: int) -> None:
    """Compile one rank's parts of the closed form. Not collective.

    Args:
        rank: this process's rank in its group. Neighbouring ranks, which usually share a host and
            so a cache, take different parts.
        size: the number of ranks in the group.
    """
    was_collecting = gc.isenabled()
    gc.disable()  # numba makes so many objects that collecting them takes a fifth of its time
    try:
        for compile_part in _PARTS[rank % len(_PARTS) :: size]:
            compile_part(_sample_dispatch())
    finally:
        if was_collecting:
            gc.enable()


def compile_closed_form() -> None:
    """Load what the other ranks have compiled, and compile the rest. Call it after a collective."""
    compile_share_of_closed_form(0, 1)


@cache
def compile_window_route() -> None:
    """Compile the window route's schedule, and its predictions."""
    traffic = _sample_dispatch()
    with showing_progress("the window route"):
        traffic.candidates([WINDOWS])
        build_window_schedule(traffic.pieces(WINDOWS, 1, 0), *_schedule_arguments(traffic))


@cache
def compile_lending() -> None:
    """Compile the loan planner, and the counting under its loans."""
    traffic = _sample_dispatch()
    zeros = np.zeros(64, np.int32)
    with showing_progress("lending"):
        num_tokens, rows, totals = read_loads(zeros, np.zeros(_RANKS, np.int64), 1, _RANKS)
        loans = LoanPlanner(traffic.planner, _RANKS, 1, ExpertShape(1, 1, 1)).plan(totals)
        bitmaps = TokenBitmaps(zeros, rows, 1, num_tokens, rows)
        apply_loans(loans.table, bitmaps, traffic.counts, 0, 1)


def warm_up() -> None:
    """Compile all of the host's planning code, for programs that start ranks or time them."""
    scheduler.warm_up()
    compile_closed_form()
    compile_window_route()
    compile_lending()
    _sample_dispatch().candidates([PLANNER])


@cache
def _sample_dispatch() -> TokenTraffic:
    config = Config(mode="dedup", routes="planned", rounds=3, measure=False)
    planner = TokenPlanner(Topology.load("paper"), None, config, GPU_COSTS)
    return token_traffic(planner, balanced(0, [1] * _RANKS, _RANKS, 2), 2)


def _schedule_arguments(traffic: TokenTraffic) -> tuple:
    """Return what both schedule builders take after the pieces."""
    edges = chunk_edges(_RANKS, traffic.planner.blocks, 1)[0]
    spec = ScheduleSpec(rank=0, num_tokens=1, chunk_edges=edges, rounds=4, max_arena_rows=1)
    return traffic.counts, traffic.planner.rails, np.zeros(_RANKS, np.int32), spec


def _compile_split(traffic: TokenTraffic) -> None:
    traffic.pieces(RAILS, 1, 0)


def _compile_schedule(traffic: TokenTraffic) -> None:
    build_schedule(_NO_PIECES, *_schedule_arguments(traffic))


def _compile_link_loads(traffic: TokenTraffic) -> None:
    planner = traffic.planner.planner
    plan = planner.direct(np.ones((_RANKS, _RANKS), np.int64))
    _ = planner.lower_bound(plan), plan.loads


def _compile_counts(traffic: TokenTraffic) -> None:
    rails, fabric = traffic.planner.rails, traffic.planner.fabric
    unpack_records(np.zeros(64, np.int32), np.zeros(_RANKS, np.int64), 1, 1, 0)
    RouteLoad.from_pieces(_NO_PIECES, traffic.counts, rails, fabric, fabric.rates)


_PARTS = _compile_split, _compile_schedule, _compile_link_loads, _compile_counts
