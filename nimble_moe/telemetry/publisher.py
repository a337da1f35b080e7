"""Carries each group's metrics to the rank that logs, through the job's store.

A collective would hang on a pipeline stage that has no experts. Writers and readers both work in a
background thread, so a slow or dead store delays the metrics and nothing else. Nothing is written
until some rank asks for the whole job's metrics.

The keys in the store are:

listening        exists once any rank has asked for the whole job's metrics
ranks            the ranks that publish, separated by spaces
metrics/<rank>   that rank's ProcessMetrics, as JSON
pictures/<rank>  the data of that rank's heat maps, as JSON
"""

import json
import threading
import weakref
from typing import Any

import torch.distributed as dist

from nimble_moe.telemetry.group_stats import GroupStats
from nimble_moe.telemetry.job_store import job_store
from nimble_moe.telemetry.periodic_thread import PeriodicThread
from nimble_moe.telemetry.process_metrics import ProcessMetrics, active_group_stats, process_metrics
from nimble_moe.telemetry.time_budget import TimeBudget

_TICK_SECONDS = 0.25
_FIRST_WAIT_SECONDS = 2.0  # how long the first call of `job_metrics` waits for other ranks
_TICKS_BEFORE_RETRY = 120  # after an error from the store
_KINDS = ("metrics", "pictures")


class MetricsPublisher:
    """Publishes this process's metrics, and reads other processes' metrics if it is listening.

    Its thread ends when the default process group is destroyed or replaced.

    Attributes:
        is_listening: Whether this process reads what other ranks publish.
        has_read: Set after the first read from another rank.
        metrics: The latest metrics of the other publishing ranks, by their rank.
        pictures: The latest heat maps of the slowest group of each pipeline stage, by its rank.
    """

    def __init__(self) -> None:
        self.is_listening = False
        self.has_read = threading.Event()
        self.metrics: dict[str, ProcessMetrics] = {}
        self.pictures: dict[str, dict[str, Any]] = {}
        self._world = weakref.ref(dist.group.WORLD)
        self._rank = str(dist.get_rank())
        self._published: dict[str, list[int]] = {}  # each kind's `num_updates` at its last write
        self._is_in_rank_list = False
        self._ticks_to_skip = 0
        self._write_budgets = {kind: TimeBudget(0.002) for kind in _KINDS}
        self._read_budgets = {kind: TimeBudget(0.002) for kind in _KINDS}
        PeriodicThread("bulletin", self._tick, _TICK_SECONDS)

    def _tick(self) -> bool:
        """Publish and read what is due. Return whether the thread should go on."""
        if self._world() is None or self._world() is not dist.group.WORLD:
            return False
        if self._ticks_to_skip:
            self._ticks_to_skip -= 1
            return True
        groups = _groups_to_publish()
        try:
            if self._published or (groups and job_store("metrics").check(["listening"])):
                self._publish(job_store("metrics"), groups)
            if self.is_listening:
                self._read(job_store("metrics"))
        except (RuntimeError, ValueError):  # the store is busy, or has ended with the job
            self.metrics = {}
            self.pictures = {}
            self._ticks_to_skip = _TICKS_BEFORE_RETRY
        return True

    def _publish(self, store: dist.Store, groups: list[GroupStats]) -> None:
        """Write each kind of data that has changed, as far as its time budget allows."""
        num_updates = [stats.num_updates for stats in groups]
        for kind, collect in (("pictures", _process_pictures), ("metrics", process_metrics)):
            budget = self._write_budgets[kind]
            if self._published.get(kind) != num_updates and budget.is_due():
                with budget.spending():
                    store.set(f"{kind}/{self._rank}", json.dumps(collect()))
                self._published[kind] = num_updates
        if not self._is_in_rank_list:
            self._is_in_rank_list = True
            store.append("ranks", f"{self._rank} ")  # type: ignore[attr-defined]

    def _read(self, store: dist.Store) -> None:
        """Ask the other ranks to publish, and read what they have written."""
        if not store.check(["listening"]):
            store.set("listening", "")
        listed = store.get("ranks").decode().split() if store.check(["ranks"]) else []
        ranks = sorted(set(listed) - {self._rank})
        if not ranks:
            return
        if self._read_budgets["metrics"].is_due() or len(ranks) > len(self.metrics):
            with self._read_budgets["metrics"].spending():
                texts = store.multi_get([f"metrics/{rank}" for rank in ranks])
                self.metrics = dict(zip(ranks, map(json.loads, texts), strict=True))
        if self._read_budgets["pictures"].is_due():
            with self._read_budgets["pictures"].spending():
                self._read_pictures(store)
        self.has_read.set()

    def _read_pictures(self, store: dist.Store) -> None:
        """Read the pictures of each stage's slowest rank. A stage is known by its set of layers."""
        fastest_first = sorted(self.metrics, key=lambda rank: _busiest_link_ms(self.metrics[rank]))
        slowest_of_stage = {_layer_names(self.metrics[rank]): rank for rank in fastest_first}
        ranks = sorted(slowest_of_stage.values(), key=fastest_first.index)
        self.pictures = {rank: json.loads(store.get(f"pictures/{rank}")) for rank in ranks}


_publishers: weakref.WeakKeyDictionary[Any, MetricsPublisher] = weakref.WeakKeyDictionary()


def start_publisher() -> MetricsPublisher:
    """Start this process's publisher, unless it runs already. This is not collective.

    Returns:
        The publisher of the current default process group.
    """
    if dist.group.WORLD not in _publishers:
        _publishers[dist.group.WORLD] = MetricsPublisher()
    return _publishers[dist.group.WORLD]


def job_metrics() -> list[ProcessMetrics]:
    """Collect the metrics of the whole job. This is not collective.

    The first call asks the other ranks to publish, and waits up to 2 s for an answer. That is
    skipped if this rank's groups span the whole job.

    Returns:
        This process's metrics, and then the latest that each other publishing rank has written.
    """
    local = process_metrics()
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    group_sizes = {len(stats.ranks) for stats in active_group_stats().values()}
    if world_size == 1 or group_sizes == {world_size}:
        return [local]
    publisher = start_publisher()
    if not publisher.is_listening:
        publisher.is_listening = True
        publisher.has_read.wait(_FIRST_WAIT_SECONDS)
    return [local, *publisher.metrics.values()]


def job_pictures() -> dict[str, Any]:
    """Collect the data of the whole job's heat maps. Other ranks count after `job_metrics`.

    Returns:
        `TrafficSnapshot.pictures` of the slowest group, if any group has a snapshot, and the
        expert loads of every stage under "experts".
    """
    publisher = _publishers.get(dist.group.WORLD) if dist.is_initialized() else None
    remote = publisher.pictures.values() if publisher else ()
    return _merge_pictures([*remote, _process_pictures()])


def _groups_to_publish() -> list[GroupStats]:
    """Return the groups that this rank logs for. A group of all ranks is known to every reader."""
    return [
        stats
        for stats in active_group_stats().values()
        if stats.health.is_logging_rank and len(stats.ranks) < dist.get_world_size()
    ]


def _process_pictures() -> dict[str, Any]:
    return _merge_pictures([stats.pictures() for stats in active_group_stats().values()])


def _merge_pictures(all_pictures: list[dict[str, Any]]) -> dict[str, Any]:
    """Keep the traffic and link maps of the slowest group, and the expert loads of all groups."""

    def busiest_link_seconds(pictures: dict[str, Any]) -> float:
        return max(map(max, pictures["after"])) if "after" in pictures else -1

    experts: dict[str, list[float]] = {}
    rank_loads: dict[str, dict[str, list[float]]] = {}
    for pictures in all_pictures:
        experts |= pictures["experts"]
        for side, loads in pictures["rank_loads"].items():
            rank_loads[side] = rank_loads.get(side, {}) | loads
    slowest = max(all_pictures, key=busiest_link_seconds, default={})
    return slowest | {"experts": experts, "rank_loads": rank_loads}


def _busiest_link_ms(process: ProcessMetrics) -> float:
    groups = process["groups"].values()
    return max((group["numbers"].get("busiest_link/planned_ms", 0) for group in groups), default=0)


def _layer_names(process: ProcessMetrics) -> frozenset[str]:
    return frozenset(layer for group in process["groups"].values() for layer in group["layers"])
