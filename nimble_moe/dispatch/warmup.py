"""Compiles the host's part of a dispatch, or loads it from numba's cache, so that no step waits."""

from functools import cache

import numpy as np

from nimble_moe.config import Config
from nimble_moe.dispatch.counts import unpack_records
from nimble_moe.dispatch.schedule import build_schedule
from nimble_moe.dispatch.schedule_tables import ScheduleSpec
from nimble_moe.dispatch.window_schedule import build_window_schedule
from nimble_moe.planning import scheduler
from nimble_moe.planning.costs import GPU_COSTS
from nimble_moe.planning.route_names import RAILS, WINDOWS
from nimble_moe.planning.routing_counts import token_traffic
from nimble_moe.planning.token_blocks import chunk_edges
from nimble_moe.planning.token_planner import TokenPlanner
from nimble_moe.topology import Topology
from nimble_moe.workloads.routing import balanced


@cache
def warm_up(windows: bool = True) -> None:
    scheduler.warm_up()
    config = Config(mode="dedup", routes="planned", rounds=3)
    planner = TokenPlanner(Topology.load("paper"), None, config, GPU_COSTS)
    traffic = token_traffic(planner, balanced(0, [1] * 8, 8, 2), 2)
    traffic.candidates(planner.routes())
    *_, first_rows, _ = unpack_records(np.zeros(64, np.int32), np.zeros(8, np.int64), 1, 0)
    spec = ScheduleSpec(0, 1, chunk_edges(8, planner.blocks, 1)[0], 3, 1)
    split = traffic.pieces(RAILS, 1, 0), traffic.counts, planner.rails, first_rows
    build_schedule(*split, spec)
    if windows:
        traffic.candidates([WINDOWS])
        build_window_schedule(traffic.pieces(WINDOWS, 1, 0), *split[1:], spec._replace(rounds=4))
