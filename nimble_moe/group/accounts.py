"""Enters each planned call in its group's ledger, and in its recording if there is one."""

import secrets
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nimble_moe.config import Config
from nimble_moe.planning.planner import Plan
from nimble_moe.planning.scheduler import RouteDecision
from nimble_moe.telemetry.group_stats import GroupStats
from nimble_moe.telemetry.metrics import all_group_stats, times, totals
from nimble_moe.telemetry.publisher import start_publisher
from nimble_moe.telemetry.recorder import Recorder
from nimble_moe.telemetry.snapshot import TrafficSnapshot
from nimble_moe.topology import Topology
from nimble_moe.transport.collectives import Transport
from nimble_moe.workloads import recording

_layers = count()


def next_layer_name() -> str:
    return f"layer{next(_layers)}"


def recomputing() -> bool:
    """A forward pass inside a backward pass is a checkpoint's, in either style."""
    return torch._C._current_graph_task_id() != -1


def new_run_name(transport: Transport) -> str:
    """No recording is ever written over."""
    return (
        f"{time.strftime('%Y%m%d-%H%M%S')}-group{transport.global_ranks[0]}-{secrets.token_hex(2)}"
    )


class Accounts:
    def __init__(self, transport: Transport, config: Config, tag: str) -> None:
        self._transport, self._config = transport, config
        self.stats = GroupStats(transport.global_ranks, transport.rank == 0, config.observe)
        self._recorder: Recorder | None = None
        all_group_stats[f"{transport.global_ranks[0]}/{transport.group.group_name}/{tag}"] = (
            self.stats
        )
        if transport.rank == 0:
            start_publisher()

    def start_recording(self, run: str, topology: Topology) -> Recorder:
        """`topology` is of the group alone."""
        transport, ranks = self._transport, self._transport.global_ranks
        name = f"rank{ranks[transport.rank]:05}{recording.SUFFIX}"
        path = Path(self._config.record, run, name).absolute()
        header = recording.header(topology, ranks, transport.rank)
        room = self._config.record_bytes // transport.size
        self._recorder = Recorder(path, header, room, transport.is_alive)
        return self._recorder

    @property
    def is_recording(self) -> bool:
        """The same on every rank, at every call."""
        return self._recorder is not None and not self._recorder.is_ended

    def planned_in(self, seconds: float) -> None:
        totals.planning_seconds += seconds
        times.add("planner", seconds)

    def enter(
        self,
        decision: RouteDecision,
        stock: Callable[[], tuple[Plan, float]],
        row_bytes: int,
        passes: int,
    ) -> None:
        """Now and then. `stock` gives the stock path's plan, and its seconds for so many passes."""
        if not self.stats.budget.is_due():
            return
        with self.stats.budget.spending():
            (before, stock_seconds), schedule = stock(), decision.schedule
            plan, relayed = decision.direct, 0.0
            if schedule is not None:
                plan = schedule.plan
                from_sources = plan.demand[plan.routes.bundle_of >= 0].sum()
                relayed = float(schedule.rows[0].sum() * row_bytes - from_sources)
            ours = decision.ahead + passes * (decision.seconds - decision.ahead)
            predicted = {
                "predicted/stock_ms": 1e3 * stock_seconds,
                "predicted/nimble_ms": 1e3 * ours,
            }
            self.stats.add_snapshot(
                TrafficSnapshot(before, plan), predicted | {"bytes/relayed": relayed}
            )

    def add_load(self, layer: str, per_expert: np.ndarray) -> None:
        if not recomputing():
            self.stats.add_dispatch(layer, per_expert)

    def record(
        self, layer: str, numbers: Tensor | np.ndarray, experts: int, row_bytes: int
    ) -> None:
        """This rank's expert ids or, with no experts, its bytes for each peer."""
        if self._recorder is not None and self.is_recording and not recomputing():
            slow = {name: link.measured for name, link in self.stats.health.links.items()}
            facts = {"layer": layer, "experts": experts, "row_bytes": row_bytes, "slow": slow}
            self._recorder.add(facts, torch.as_tensor(numbers))
