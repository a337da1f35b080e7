"""The recent statistics of one group: expert loads, traffic snapshots, its route and link health.

They derive from the count gather, which gives all ranks of the group the same counts. So any one
rank can report for the group, with no further communication.
"""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from nimble_moe.health.status import GroupHealth
from nimble_moe.planning.loans import Loans
from nimble_moe.telemetry.snapshot import TrafficSnapshot, downsample
from nimble_moe.telemetry.time_budget import TimeBudget

MAX_LAYERS = 128  # further layers are not tracked, which bounds the number of metric keys
_NUM_RECENT = 16  # means are taken over this many calls of a layer, or this many snapshots
_MAX_EXPERT_CELLS = 256  # in a layer's row of the heat map of experts


class Skew(NamedTuple):
    """The busiest load divided by the mean load, averaged over a layer's recent calls."""

    over_experts: float
    over_ranks: float


class LayerLoad:
    """The number of rows that each expert of one layer got in recent calls."""

    def __init__(self, num_experts: int, num_ranks: int) -> None:
        self.num_experts = num_experts
        self._num_ranks = num_ranks
        self._recent: deque[np.ndarray] = deque(maxlen=_NUM_RECENT)
        self._recent_loans: deque[Loans] = deque(maxlen=_NUM_RECENT)
        self._num_calls = 0
        # The skew and the call count at which it was computed. Two threads read it, so the pair
        # is replaced as a whole.
        self._cached_skew = 0, Skew(1.0, 1.0)

    def add(self, rows_per_expert: np.ndarray) -> None:
        """Add one call's row counts, [experts]."""
        self._recent.append(rows_per_expert)
        self._num_calls += 1

    def add_loans(self, loans: Loans) -> None:
        """Add the loans of the call that was added last."""
        self._recent_loans.append(loans)

    def lending_figures(self) -> dict[str, float]:
        """Return the means over the recent calls' loans by metric key, if there is lending."""
        recent = self._recent_loans.copy()
        if not recent:
            return {}
        return {
            "skew/rank_with_lending": _max_over_mean(np.array([x.rows_per_rank for x in recent])),
            "lending/loans": sum(len(each.table) for each in recent) / len(recent),
            "lending/saved_ms": 1e3
            * sum(x.placed_seconds - x.seconds for x in recent)
            / len(recent),
        }

    def last_loans(self) -> Loans | None:
        """Return the loans of the latest call, or None if there is no lending."""
        return next(reversed(self._recent_loans.copy()), None)

    def recent(self) -> np.ndarray:
        """Return the row counts of the recent calls, [calls, experts]."""
        return np.array(self._recent.copy()).reshape(-1, self.num_experts)

    def skew(self) -> Skew:
        """Return the skew. It is computed again only if there was a call since the last time."""
        num_calls = self._num_calls
        cached_at, skew = self._cached_skew
        if cached_at != num_calls:
            by_expert = self.recent()
            shape = len(by_expert), self._num_ranks, self.num_experts // self._num_ranks
            by_rank = by_expert.reshape(shape).sum(axis=2)
            skew = Skew(_max_over_mean(by_expert), _max_over_mean(by_rank))
            self._cached_skew = num_calls, skew
        return skew


def _max_over_mean(loads: np.ndarray) -> float:
    """Average that ratio over the calls of `loads` [calls, experts or ranks] that had any rows."""
    loads = loads[loads.any(axis=1)]
    return float((loads.max(axis=1) / loads.mean(axis=1)).mean()) if len(loads) else 1.0


class GroupStats:
    """What the metrics report for one group under one Config.

    The training thread writes to it. Any thread may call `summary` and `pictures`.

    Args:
        ranks: The global ranks of the group.
        is_logging_rank: Whether this rank logs and publishes for the group.
        observing: Whether the group only observes, as `Config.observe` says.

    Attributes:
        health: The group's slow links and late rank, and whether its routes are direct.
        snapshot_budget: Limits how often callers take a snapshot, which costs as much as a plan.
        num_updates: The number of loads, snapshots and measurements that have been added.
        routed_rows: The copies of tokens that the group has routed, not counting recomputes.
        route: The last call's route, as its index in `ROUTES`, and its number of chunks.
        route_seconds: The time that the last trial measured for each route, by the route's name.
    """

    def __init__(self, ranks: list[int], is_logging_rank: bool, observing: bool) -> None:
        self.ranks = ranks
        self.observing = observing
        self.health = GroupHealth(is_logging_rank)
        self.snapshot_budget = TimeBudget(0.002)
        self.num_updates = 0
        self.routed_rows = 0
        self.route: tuple[int, int] | None = None
        self.route_seconds: dict[str, float] = {}
        self._layers: dict[str, LayerLoad] = {}
        self._recent_figures: deque[dict[str, float]] = deque(maxlen=_NUM_RECENT)
        self._last_snapshot: TrafficSnapshot | None = None
        self._measured: dict[str, dict[str, float]] = {}

    def add_load(self, layer: str, rows_per_expert: np.ndarray) -> None:
        """Add one dispatch's expert loads, and leave `routed_rows` to the caller.

        Args:
            layer: The layer's name.
            rows_per_expert: [experts] integers: the rows that each expert got from all ranks.
        """
        load = self._layers.get(layer)
        if load is None or load.num_experts != len(rows_per_expert):
            if load is None and len(self._layers) == MAX_LAYERS:
                return
            load = self._layers[layer] = LayerLoad(len(rows_per_expert), len(self.ranks))
        load.add(rows_per_expert)
        self.num_updates += 1

    def add_loans(self, layer: str, loans: Loans) -> None:
        """Do what `add_load` does, for a dispatch whose loans were made or only observed."""
        self.add_load(layer, loans.rows_per_expert)
        if layer in self._layers:
            self._layers[layer].add_loans(loans)

    def add_dispatch(self, layer: str, rows_per_expert: np.ndarray) -> None:
        """Do what `add_load` does, and add the rows to `routed_rows` too."""
        self.routed_rows += int(rows_per_expert.sum())
        self.add_load(layer, rows_per_expert)

    def add_snapshot(self, snapshot: TrafficSnapshot, extra_figures: dict[str, float]) -> None:
        """Add a sampled exchange.

        Args:
            snapshot: The exchange's link loads.
            extra_figures: More metrics about it, by key. Every call must give the same keys.
        """
        self._recent_figures.append(snapshot.figures | extra_figures)
        self._last_snapshot = snapshot
        self.num_updates += 1

    def set_measured(self, subject: str, figures: dict[str, float]) -> None:
        """Store what `Config.measure` has found so far.

        Args:
            subject: The kind of call. Of several kinds, the slowest on the stock path is reported.
            figures: Metrics by key, with "measured/stock_ms" among them.
        """
        self._measured[subject] = figures
        self.num_updates += 1

    def summary(self) -> dict[str, Any]:
        """Return the group's metrics.

        Returns:
            A dict that JSON can encode, with "numbers" (values by metric key), "layers" (each
            layer's Skew), "links" (a list of SlowLink) and "late" (a list of at most one LateRank).
        """
        health = self.health
        numbers = _mean_by_key(self._recent_figures.copy())
        if measured := self._measured.copy():
            numbers |= max(measured.values(), key=lambda figures: figures["measured/stock_ms"])
        numbers["routed_rows"] = self.routed_rows
        numbers["observing"] = int(self.observing)
        numbers["health/direct_groups"] = int(bool(health.direct_reason) or health.fell_back)
        if self.route is not None:
            numbers["route/chosen"], numbers["route/chunks"] = self.route
        for route, seconds in self.route_seconds.items():
            numbers[f"route/{route.replace(' ', '_')}_ms"] = 1e3 * seconds
        layers = self._layers.copy()
        numbers |= _merge_lending([load.lending_figures() for load in layers.values()])
        return {
            "numbers": numbers,
            "layers": {name: load.skew() for name, load in layers.items()},
            "links": list(health.links.values()),
            "late": [health.late] if health.late else [],
        }

    def pictures(self) -> dict[str, Any]:
        """Return the last snapshot's heat maps, if any, and the loads of experts and of ranks."""
        layers = self._layers.copy()
        loads = {name: load.recent().sum(axis=0) for name, load in layers.items()}
        loans = {name: last for name, load in layers.items() if (last := load.last_loans())}
        heat_maps = self._last_snapshot.pictures() if self._last_snapshot else {}
        return heat_maps | {"experts": relative_loads(loads), "rank_loads": rank_loads(loans)}


def _merge_lending(layers: list[dict[str, float]]) -> dict[str, float]:
    """Return the worst layer's skew, and the sums over the layers of the other figures."""
    layers = [figures for figures in layers if figures]
    return {
        key: (max if key.startswith("skew/") else sum)([figures[key] for figures in layers])
        for key in (layers[0] if layers else ())
    }


def _mean_by_key(samples: deque[dict[str, float]]) -> dict[str, float]:
    if not samples:
        return {}
    return {key: sum([sample[key] for sample in samples]) / len(samples) for key in samples[0]}


def relative_loads(loads: dict[str, np.ndarray]) -> dict[str, list[float]]:
    """Return the data of the heat map of experts.

    Args:
        loads: For each layer's name, the rows that each of its experts got, [experts].

    Returns:
        For each layer that had rows, each expert's load divided by the layer's mean. In a layer
        with over 256 experts, neighbouring experts are merged into their maximum.
    """
    return {
        name: downsample(load / load.mean(), np.maximum, _MAX_EXPERT_CELLS).round(3).tolist()
        for name, load in loads.items()
        if load.any()
    }


def rank_loads(loans_by_layer: dict[str, Loans]) -> dict[str, dict[str, list[float]]]:
    """Return the data of the heat maps of the ranks' rows, before and after lending.

    Args:
        loans_by_layer: For each layer's name, the loans of one of its calls.

    Returns:
        Under "before" and "after", what `relative_loads` returns for ranks in place of experts.
        It is empty if no layer had any rows.
    """
    after = {name: loans.rows_per_rank for name, loans in loans_by_layer.items()}
    before = {
        name: loans.rows_per_expert.reshape(len(after[name]), -1).sum(axis=1)
        for name, loans in loans_by_layer.items()
    }
    pictures = {"before": relative_loads(before), "after": relative_loads(after)}
    return pictures if pictures["after"] else {}
