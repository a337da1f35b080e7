"""A plan cut into hops: who sends which rows to whom in each round. All ranks compute the same.

Every flow is a list of rows on its source. A hop carries a stretch of one list. Its rows come from
the source's input or from an earlier hop, its parent, which arrived one round before. A parent of
another list is a fan-out: the hop carries those of the parent's tokens that one GPU wants.

Plain bytes can be cut anywhere. Tokens are cut between *blocks*, because a relay must know a
message's size before it arrives, and counts are gathered per block.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nimble_moe.planning.jit import compiled
from nimble_moe.planning.pipeline import Pipeline
from nimble_moe.planning.planner import Plan
from nimble_moe.planning.routes import LONGEST_PATH, Routes

HOP = np.dtype(
    [
        (name, np.int64)
        for name in ("round", "sender", "receiver", "source", "target", "start", "rows", "parent")
    ]
)
FROM_INPUT = -1
_GATHERED_COUNTS = 1 << 17  # over all ranks: half a megabyte


@dataclass(frozen=True, eq=False)
class Schedule:
    plan: Plan
    pipeline: Pipeline
    hops: np.ndarray  # of HOP. A hop from a rank to itself only waits a round there.
    waves: np.ndarray  # [sources, rounds + 1]: the blocks that take their main hop in each round
    rows: np.ndarray  # [3, rounds, ranks]: sent, received and kept

    @property
    def rounds(self) -> int:
        return self.pipeline.rounds

    @cached_property
    def regions(self) -> np.ndarray:
        """[5, ranks]: the rows of each rank's round buffers, which every round reuses.

        They are: to send in even and in odd rounds, received, and kept in even and in odd rounds.
        One send buffer is enough unless a wave is packed into two rounds at once.
        """
        sent, received, kept = self.rows
        ring = self.send_ring
        parts = (sent[::ring], sent[1::2] * (ring - 1), received, kept[::2], kept[1::2])
        return np.array([part.max(axis=0, initial=0) for part in parts])

    @property
    def send_ring(self) -> int:
        return 1 + (self.pipeline.waves and self.pipeline.lead)

    @property
    def buffer_rows(self) -> int:
        """The most that any rank holds."""
        return int(self.regions.sum(axis=0).max())

    def sent(self) -> np.ndarray:
        """[senders, receivers]: rows over all rounds."""
        sent = np.zeros((self.plan.fabric.size,) * 2, np.int64)
        np.add.at(sent, (self.hops["sender"], self.hops["receiver"]), self.hops["rows"])
        return sent


def block_count(sources: int, targets: int) -> int:
    """Into how many blocks each source cuts its tokens. Finer cuts need more counts."""
    return min(max(_GATHERED_COUNTS // (sources * targets), 8), 64)


def cut(plan: Plan, pipeline: Pipeline, ends: np.ndarray) -> Schedule:
    """`ends[s, target, b]` counts the rows of a flow before block b, and its last entry all."""
    size, blocks = plan.fabric.size, ends.shape[2] - 1
    weights = pipeline.weights.copy()
    weights[: pipeline.lead] = weights[pipeline.rounds - pipeline.tail :] = 0
    done = np.append(0, weights.cumsum())
    # Where waves are thinner than blocks, the sources take turns, so that none is flooded.
    thin = pipeline.largest_chunk * blocks < 2
    phase = (np.arange(size) + 0.5) / size if thin else np.full(size, 0.5)
    waves = (done / done[-1] * blocks + phase[:, None]).astype(np.int64)
    hops, rows = _cut(
        plan.routes,
        plan.shares,
        ends,
        plan.fabric.node_of,
        pipeline.weights,
        waves,
        pipeline.waves,
        pipeline.lead,
        pipeline.tail,
    )
    return Schedule(plan, pipeline, hops.view(HOP)[:, 0], waves, rows)


@compiled
def _cut(
    routes: Routes,
    shares: np.ndarray,
    ends: np.ndarray,
    node_of: np.ndarray,
    weights: np.ndarray,
    waves: np.ndarray,
    by_block: bool,
    lead: int,
    tail: int,
) -> tuple[np.ndarray, np.ndarray]:
    first_route, path, before, after = routes.first_route, routes.path, routes.before, routes.after
    size, targets, blocks = ends.shape[0], ends.shape[1], ends.shape[2] - 1
    rounds = len(weights)
    most = 0
    for route in range(len(shares)):
        if shares[route] > 0:  # no more hops than uses, and the one that stays on its rank
            uses = routes.first_use[route + 1] - routes.first_use[route]
            most += (uses + 1) * (min(rounds, blocks) if by_block else rounds)
    hops = np.empty((most, 8), np.int64)
    rows = np.zeros((3, rounds, size), np.int64)
    owed = np.zeros(len(shares))

    def rows_before(source: int, target: int, edge: int) -> int:
        return ends[source, target, edge] if by_block else edge

    def share_in(route: int, t: int) -> float:
        late, early = (lead, tail) if by_block else (before[route], after[route])
        return shares[route] if late <= t < rounds - early else 0.0

    def add(
        n: int, t: int, a: int, b: int, source: int, target: int, lo: int, hi: int, parent: int
    ) -> int:
        start = rows_before(source, target, lo)
        count = rows_before(source, target, hi) - start
        if count == 0:
            return n
        hops[n, 0], hops[n, 1], hops[n, 2], hops[n, 3] = t, a, b, source
        hops[n, 4], hops[n, 5], hops[n, 6], hops[n, 7] = target, start, count, parent
        if a == b:
            rows[2, t, a] += count
        else:
            rows[0, t, a] += count
            rows[1, t, b] += count
        return n + 1

    def send(n: int, route: int, t: int, source: int, target: int, lo: int, hi: int) -> int:
        """Append the hops of one chunk, whose main hop is in round t."""
        if source == target:
            return add(n, t - lead, source, source, source, target, lo, hi, FROM_INPUT)
        parent, holder = FROM_INPUT, source
        for i in range(1, LONGEST_PATH):
            if path[route, i] >= 0:
                when = t - before[route] + i - 1
                n = add(n, when, holder, path[route, i], source, target, lo, hi, parent)
                parent, holder = n - 1, path[route, i]
        if target >= size:
            for rank in range(size):
                if node_of[rank] == target - size:
                    n = add(n, t + 1, holder, rank, source, rank, lo, hi, parent)
        return n

    n = 0
    for flow in range(size * targets):
        source, target = flow // targets, flow % targets
        first, end, total = first_route[flow], first_route[flow + 1], ends[source, target, blocks]
        if total == 0 or first == end or (source == target and not by_block):
            continue
        whole = done = 0.0
        for t in range(rounds):
            for route in range(first, end):
                whole += weights[t] * share_in(route, t)
        lo = 0
        for t in range(rounds):
            open_share, last = 0.0, first
            for route in range(first, end):
                if share_in(route, t) > 0:
                    open_share, last = open_share + share_in(route, t), route
                    done += weights[t] * share_in(route, t)
            stop = waves[source, t + 1] if by_block else int(done / whole * total + 0.5)
            chunk = rows_before(source, target, stop) - rows_before(source, target, lo)
            # Deal the chunk out. What rounding gives or denies a route is settled next round.
            for route in range(first, last + 1):
                if share_in(route, t) == 0:
                    continue
                owed[route] += chunk * shares[route] / open_share
                if route == last:
                    hi = stop
                elif by_block:
                    hi, aim = lo, ends[source, target, lo] + owed[route]
                    while (
                        hi < stop
                        and ends[source, target, hi] + ends[source, target, hi + 1] < 2 * aim
                    ):
                        hi += 1
                else:
                    hi = min(stop, lo + max(0, int(owed[route] + 0.5)))
                taken = rows_before(source, target, hi) - rows_before(source, target, lo)
                if taken:
                    n = send(n, route, t, source, target, lo, hi)
                owed[route] -= taken
                lo = hi
    return hops[:n], rows
