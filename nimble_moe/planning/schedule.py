"""A plan for plain bytes, cut into hops: who sends which rows to whom in each round.

All ranks compute the same. Every flow is a list of rows on its source, and a hop carries a stretch
of one. Its rows come from the source's input or from an earlier hop, its parent, which arrived one
round before.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nimble_moe.planning.jit import compiled, inner
from nimble_moe.planning.pipeline import Pipeline
from nimble_moe.planning.planner import Plan
from nimble_moe.planning.routes import Routes, stops

HOP = np.dtype(
    [
        (name, np.int64)
        for name in ("round", "sender", "receiver", "source", "target", "start", "rows", "parent")
    ]
)
FROM_INPUT = EVERYONE = -1


@dataclass(frozen=True, eq=False)
class Schedule:
    plan: Plan
    pipeline: Pipeline
    hops: np.ndarray  # of HOP
    rows: np.ndarray  # [2, rounds, ranks]: sent and received

    @property
    def rounds(self) -> int:
        return self.pipeline.rounds

    @cached_property
    def regions(self) -> np.ndarray:
        """[2, ranks]: the rows of each rank's send and receive buffers, which all rounds reuse."""
        return self.rows.max(axis=1)

    @cached_property
    def buffer_rows(self) -> int:
        """The most that any rank holds."""
        return int(self.regions.sum(axis=0).max())

    def sent(self) -> np.ndarray:
        """[senders, receivers]: rows over all rounds, of the hops that were kept."""
        sent = np.zeros((self.plan.fabric.size,) * 2, np.int64)
        np.add.at(sent, (self.hops["sender"], self.hops["receiver"]), self.hops["rows"])
        return sent


def cut(plan: Plan, pipeline: Pipeline, units: np.ndarray, rank: int = EVERYONE) -> Schedule:
    """The schedule for `units[s, d]` rows.

    With a `rank`, only the hops that concern it are kept, and their parents.
    """
    size, weights = plan.fabric.size, pipeline.weights
    units = np.ascontiguousarray(units, np.int64)
    room = 64 * size * pipeline.rounds  # what is not used is never touched
    while True:
        hops, rows = np.empty((room, 8), np.int64), np.zeros((2, len(weights), size), np.int64)
        count = _cut(plan.routes, plan.shares, units, weights, rank, (hops, rows))
        if count <= room:
            return Schedule(plan, pipeline, hops[:count].view(HOP)[:, 0], rows)
        room = count


@compiled
def _cut(
    routes: Routes,
    shares: np.ndarray,
    units: np.ndarray,
    weights: np.ndarray,
    rank: int,
    out: tuple[np.ndarray, np.ndarray],
) -> int:
    """The walk's memory is allocated here, since counting references would double its time."""
    width = shares.shape[1]
    ways = np.empty((width, 5), np.int64), np.empty((width, 2), np.int64), np.empty((2, width))
    return _walk(routes, shares, units, weights, rank, out, ways)


@inner
def _walk(
    routes: Routes,
    shares: np.ndarray,
    units: np.ndarray,
    weights: np.ndarray,
    rank: int,
    out: tuple[np.ndarray, np.ndarray],
    ways: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> int:
    n = 0
    for source in range(len(units)):
        for target in range(len(units)):
            if units[source, target] and routes.bundle_of[source, target] >= 0:
                used = _list_ways(routes, shares, source, target, len(weights), ways)
                n = _deal(units[source, target], weights, ways, used, rank, out, n)
    return n


@inner
def _list_ways(
    routes: Routes, shares: np.ndarray, source: int, target: int, rounds: int, ways: tuple
) -> int:
    """For each way of a flow that is in use: its ranks, its open rounds, its share and its debt."""
    (paths, spans, amounts), bundle, used = ways, routes.bundle_of[source, target], 0
    for way in range(shares.shape[1]):
        if shares[bundle, way] > 0:
            leave, via, enter = stops(routes, bundle, way, target)
            paths[used, 0], paths[used, 1], paths[used, 2] = source, leave, via
            paths[used, 3], paths[used, 4] = enter, target
            after = (via != leave) + (enter != via) + (target != enter) - 1
            spans[used, 0], spans[used, 1] = int(leave != source), rounds - after
            amounts[0, used], amounts[1, used] = shares[bundle, way], 0.0
            used += 1
            if shares[bundle, way] == 1:
                break
    return used


@inner
def _deal(
    total: int, weights: np.ndarray, ways: tuple, used: int, rank: int, out: tuple, n: int
) -> int:
    """Deal a flow's rows to its ways. What rounding gives or denies one is settled next round."""
    paths, spans, amounts = ways
    portions, owed = amounts[0], amounts[1]
    whole, done, lo = 0.0, 0.0, 0
    for t in range(len(weights)):
        for way in range(used):
            if spans[way, 0] <= t < spans[way, 1]:
                whole += weights[t] * portions[way]
    for t in range(len(weights)):
        open_share, last = 0.0, -1
        for way in range(used):
            if spans[way, 0] <= t < spans[way, 1]:
                open_share, last = open_share + portions[way], way
                done += weights[t] * portions[way]
        stop = int(done / whole * total + 0.5)
        chunk = stop - lo
        for way in range(last + 1):
            if spans[way, 0] <= t < spans[way, 1]:
                owed[way] += chunk * portions[way] / open_share
                hi = stop if way == last else min(stop, lo + max(0, int(owed[way] + 0.5)))
                if hi > lo:
                    n = _add_hops(paths[way], t, lo, hi - lo, rank, out, n)
                owed[way] -= hi - lo
                lo = hi
    return n


@inner
def _add_hops(
    path: np.ndarray, t: int, start: int, count: int, rank: int, out: tuple, n: int
) -> int:
    """Count the hops of one chunk, whose main hop is in round t, and append them if they fit."""
    (hops, rows), source, target = out, path[0], path[4]
    first, parent, ours = n, FROM_INPUT, rank in (EVERYONE, source)
    t -= path[1] != source
    for i in range(4):
        a, b = path[i], path[i + 1]
        if a != b:
            if n < len(hops):
                hops[n, 0], hops[n, 1], hops[n, 2], hops[n, 3] = t, a, b, source
                hops[n, 4], hops[n, 5], hops[n, 6], hops[n, 7] = target, start, count, parent
            rows[0, t, a] += count
            rows[1, t, b] += count
            parent, n, t, ours = n, n + 1, t + 1, ours or b == rank
    return n if ours else first
