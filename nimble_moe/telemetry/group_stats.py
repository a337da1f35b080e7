"""What one group has seen lately. All of its ranks hold the same counts, so any can report it."""

from collections import deque
from typing import Any

import numpy as np

from nimble_moe.health.status import GroupHealth
from nimble_moe.telemetry.snapshot import TrafficSnapshot, pooled
from nimble_moe.telemetry.time_budget import TimeBudget

MOST_LAYERS = 128
_RECENT = 16  # calls of one layer, or sampled exchanges


class Load:
    """One layer's routing. Skew is the busiest over the mean, as a mean of recent calls."""

    def __init__(self, experts: int, ranks: int) -> None:
        self.experts, self._ranks = experts, ranks
        self._recent: deque[np.ndarray] = deque(maxlen=_RECENT)
        self._calls, self._known = 0, (0, (1.0, 1.0))

    def add(self, per_expert: np.ndarray) -> None:
        self._recent.append(per_expert)
        self._calls += 1

    def recent(self) -> np.ndarray:
        """[calls, experts]"""
        return np.array(self._recent.copy()).reshape(-1, self.experts)

    def skews(self) -> tuple[float, float]:
        """Over experts, and over ranks."""
        if self._known[0] != (calls := self._calls):
            recent = self.recent()
            by_rank = recent.reshape(len(recent), self._ranks, self.experts // self._ranks)
            self._known = calls, (skew(recent), skew(by_rank.sum(axis=2)))
        return self._known[1]


def skew(loads: np.ndarray) -> float:
    """Of [calls, anything]."""
    loads = loads[loads.any(axis=1)]
    return float((loads.max(axis=1) / loads.mean(axis=1)).mean()) if len(loads) else 1.0


class GroupStats:
    def __init__(self, ranks: list[int], is_logging_rank: bool, observing: bool) -> None:
        self.ranks, self.observing, self.health = ranks, observing, GroupHealth(is_logging_rank)
        self.budget = TimeBudget(0.002)  # for scenes, which take as long as a plan
        self.entries = self.routed_rows = 0
        self.route: tuple[int, int] | None = None  # of the last call: its number, and its chunks
        self.route_seconds: dict[str, float] = {}  # of each route in the last trial
        self._layers: dict[str, Load] = {}
        self._figures: deque[dict[str, float]] = deque(maxlen=_RECENT)
        self._snapshot: TrafficSnapshot | None = None

    def add_load(self, layer: str, per_expert: np.ndarray) -> None:
        load = self._layers.get(layer)
        if load is None or load.experts != len(per_expert):
            if load is None and len(self._layers) == MOST_LAYERS:
                return
            load = self._layers[layer] = Load(len(per_expert), len(self.ranks))
        load.add(per_expert)
        self.entries += 1

    def add_dispatch(self, layer: str, per_expert: np.ndarray) -> None:
        self.routed_rows += int(per_expert.sum())
        self.add_load(layer, per_expert)

    def add_snapshot(self, snapshot: TrafficSnapshot, more: dict[str, float]) -> None:
        self._figures.append(snapshot.figures | more)
        self._snapshot = snapshot
        self.entries += 1

    def summary(self) -> dict[str, Any]:
        """Plain JSON. Like `pictures`, it may be called from another thread."""
        figures, layers, health = self._figures.copy(), self._layers.copy(), self.health
        numbers = {
            key: sum([each[key] for each in figures]) / len(figures) for key in (figures or [{}])[0]
        }
        numbers["routed_rows"] = self.routed_rows
        numbers["observing"] = int(self.observing)
        numbers["health/direct_groups"] = int(bool(health.direct_because) or health.fell_back)
        if self.route is not None:
            numbers["route/chosen"], numbers["route/chunks"] = self.route
        for route, seconds in self.route_seconds.items():
            numbers[f"route/{route.replace(' ', '_')}_ms"] = 1e3 * seconds
        return {
            "numbers": numbers,
            "layers": {name: load.skews() for name, load in layers.items()},
            "links": list(health.links.values()),
            "late": [health.late] if health.late else [],
        }

    def pictures(self) -> dict[str, Any]:
        loads = {name: load.recent().sum(axis=0) for name, load in self._layers.copy().items()}
        return (self._snapshot.pictures() if self._snapshot else {}) | {"experts": relative(loads)}


def relative(loads: dict[str, np.ndarray]) -> dict[str, list[float]]:
    """Each layer's experts over their mean."""
    return {
        name: pooled(load / load.mean(), np.maximum, 256).round(3).tolist()
        for name, load in loads.items()
        if load.any()
    }
