"""Carries each group's figures to the rank that logs, through the job's store.

A collective would hang on a stage without experts. Both ends work off the training thread, so a
slow or dead store delays figures and nothing else. Nothing is posted until somebody listens.
"""

import json
import os
import threading
import weakref
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from nimble_moe.telemetry.metrics import ProcessMetrics, active_group_stats, process_metrics
from nimble_moe.telemetry.periodic_thread import PeriodicThread
from nimble_moe.telemetry.time_budget import TimeBudget

_TICK_SECONDS = 0.25
_FIRST_WAIT_SECONDS = 2.0
_RETRY_TICKS = 120


def job_store(subject: str) -> dist.Store:
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)  # the store outlives a restart
    return dist.PrefixStore(f"nimble-moe/{attempt}/{subject}", c10d._get_default_store())


class MetricsPublisher:
    """This process's end, for one default group."""

    def __init__(self) -> None:
        self._world, self._rank = weakref.ref(dist.group.WORLD), str(dist.get_rank())
        self.listens, self.heard = False, threading.Event()
        self.news: dict[str, ProcessMetrics] = {}
        self.pictures: dict[str, Any] = {}
        self._posted: dict[str, object] = {}
        self._announced, self._rest = False, 0
        self._budgets = {kind: TimeBudget(0.002) for kind in ("news", "pictures")}
        self._reading = {kind: TimeBudget(0.002) for kind in ("news", "pictures")}
        PeriodicThread("bulletin", self._tick, _TICK_SECONDS)

    def _tick(self) -> bool:
        if self._world() is None or self._world() is not dist.group.WORLD:
            return False
        if self._rest:
            self._rest -= 1
            return True
        led = [each for each in active_group_stats().values() if each.health.is_logging_rank]
        led = [each for each in led if len(each.ranks) < dist.get_world_size()]
        try:
            if self._posted or (led and job_store("news").check(["listening"])):
                self._post(job_store("news"), led)
            if self.listens:
                self._read(job_store("news"))
        except (RuntimeError, ValueError):  # the store is busy, or went with the job
            self.news, self.pictures, self._rest = {}, {}, _RETRY_TICKS
        return True

    def _post(self, store: dist.Store, led: list) -> None:
        state = [each.entries for each in led]
        for kind, make in (("pictures", _own_pictures), ("news", process_metrics)):
            if self._posted.get(kind) != state and self._budgets[kind].is_due():
                with self._budgets[kind].spending():
                    store.set(f"{kind}/{self._rank}", json.dumps(make()))
                self._posted[kind] = state
        if not self._announced:
            self._announced = True
            store.append("ranks", f"{self._rank} ")  # type: ignore[attr-defined]

    def _read(self, store: dist.Store) -> None:
        if not store.check(["listening"]):
            store.set("listening", "")
        ranks = store.get("ranks").decode().split() if store.check(["ranks"]) else []
        ranks = sorted(set(ranks) - {self._rank})
        if ranks and (self._reading["news"].is_due() or len(ranks) > len(self.news)):
            with self._reading["news"].spending():
                texts = store.multi_get([f"news/{rank}" for rank in ranks])
                self.news = dict(zip(ranks, map(json.loads, texts), strict=True))
        if ranks and self._reading["pictures"].is_due():
            with self._reading["pictures"].spending():
                self._read_pictures(store)
        if ranks:
            self.heard.set()

    def _read_pictures(self, store: dist.Store) -> None:
        """Of each set of layers, those of the slowest group."""
        ordered = sorted(self.news, key=lambda rank: _slowness(self.news[rank]))
        stages = {_layers(self.news[rank]): rank for rank in ordered}
        chosen = sorted(stages.values(), key=ordered.index)
        self.pictures = {rank: json.loads(store.get(f"pictures/{rank}")) for rank in chosen}


_current: weakref.WeakKeyDictionary[Any, MetricsPublisher] = weakref.WeakKeyDictionary()


def start_publisher() -> MetricsPublisher:
    if dist.group.WORLD not in _current:
        _current[dist.group.WORLD] = MetricsPublisher()
    return _current[dist.group.WORLD]


def job_metrics() -> list[ProcessMetrics]:
    """Our own, and the latest from the others. The first call gives them a moment to answer."""
    own = process_metrics()
    everyone = dist.get_world_size() if dist.is_initialized() else 1
    if everyone == 1 or {len(each.ranks) for each in active_group_stats().values()} == {everyone}:
        return [own]
    publisher = start_publisher()
    if not publisher.listens:
        publisher.listens = True
        publisher.heard.wait(_FIRST_WAIT_SECONDS)
    return [own, *publisher.news.values()]


def job_pictures() -> dict[str, Any]:
    """The links of the slowest group, and the experts of every stage."""
    publisher = _current.get(dist.group.WORLD) if dist.is_initialized() else None
    others = publisher.pictures.values() if publisher else ()
    return _merged([*others, _own_pictures()])


def _own_pictures() -> dict[str, Any]:
    return _merged([stats.pictures() for stats in active_group_stats().values()])


def _merged(pictures: list[dict[str, Any]]) -> dict[str, Any]:
    slowest = max(pictures, key=lambda each: max(map(max, each.get("after", [[-1]]))), default={})
    experts = {name: load for each in pictures for name, load in each["experts"].items()}
    return slowest | {"experts": experts}


def _slowness(news: ProcessMetrics) -> float:
    figures = (
        group["numbers"].get("busiest_link/planned_ms", 0) for group in news["groups"].values()
    )
    return max(figures, default=0)


def _layers(news: ProcessMetrics) -> frozenset[str]:
    return frozenset(layer for group in news["groups"].values() for layer in group["layers"])
