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

from nimble_moe.planning.jit import compiled, inner
from nimble_moe.planning.pipeline import Pipeline
from nimble_moe.planning.planner import Plan
from nimble_moe.planning.routes import END_MEMBER, FIRST_MEMBER, Routes, stops

HOP = np.dtype(
    [
        (name, np.int64)
        for name in ("round", "sender", "receiver", "source", "target", "start", "rows", "parent")
    ]
)
FROM_INPUT = EVERYONE = -1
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
        """[senders, receivers]: rows over all rounds, of the hops that were kept."""
        sent = np.zeros((self.plan.fabric.size,) * 2, np.int64)
        np.add.at(sent, (self.hops["sender"], self.hops["receiver"]), self.hops["rows"])
        return sent


def block_count(sources: int, targets: int) -> int:
    """Into how many blocks each source cuts its tokens. Finer cuts need more counts."""
    return min(max(_GATHERED_COUNTS // (sources * targets), 8), 64)


def cut(plan: Plan, pipeline: Pipeline, ends: np.ndarray, rank: int = EVERYONE) -> Schedule:
    """`ends[s, target, b]` counts the rows of a flow before block b, and its last entry all.

    With a `rank`, only the chunks that it has a part in keep their hops.
    """
    size, blocks = plan.fabric.size, ends.shape[2] - 1
    weights = pipeline.weights.copy()
    weights[: pipeline.lead] = weights[pipeline.rounds - pipeline.tail :] = 0
    done = np.append(0, weights.cumsum())
    # Where waves are thinner than blocks, the sources take turns, so that none is flooded.
    thin = pipeline.largest_chunk * blocks < 2
    phase = (np.arange(size) + 0.5) / size if thin else np.full(size, 0.5)
    waves = (done / done[-1] * blocks + phase[:, None]).astype(np.int64)
    shape = (pipeline.weights, waves, pipeline.waves, pipeline.lead, pipeline.tail)
    room = 16 * size * pipeline.rounds
    while True:
        hops, rows = np.empty((room, 8), np.int64), np.zeros((3, len(weights), size), np.int64)
        count = _cut(plan.routes, plan.shares, ends, *shape, rank, hops, rows)
        if count <= room:
            return Schedule(plan, pipeline, hops[:count].view(HOP)[:, 0], waves, rows)
        room = count


@inner
def _add(
    hops: np.ndarray, rows: np.ndarray, n: int, t: int, a: int, b: int, source: int, target: int,
    start: int, count: int, parent: int,
) -> int:  # fmt: skip
    """Count a hop, and append it if there is room."""
    if count == 0:
        return n
    if n < len(hops):
        hops[n, 0], hops[n, 1], hops[n, 2], hops[n, 3] = t, a, b, source
        hops[n, 4], hops[n, 5], hops[n, 6], hops[n, 7] = target, start, count, parent
    if a == b:
        rows[2, t, a] += count
    else:
        rows[0, t, a] += count
        rows[1, t, b] += count
    return n + 1


@compiled
def _cut(
    routes: Routes, shares: np.ndarray, ends: np.ndarray, weights: np.ndarray, waves: np.ndarray,
    by_block: bool, lead: int, tail: int, rank: int, hops: np.ndarray, rows: np.ndarray,
) -> int:  # fmt: skip
    size, targets, blocks = ends.shape[0], ends.shape[1], ends.shape[2] - 1
    rounds, width = len(weights), shares.shape[1]
    # Of the flow at hand, for each way in use: its ranks, its open rounds, its share and its debt.
    paths, spans = np.empty((width, 5), np.int64), np.empty((width, 2), np.int64)
    portions, owed = np.empty(width), np.empty(width)

    def rows_before(source: int, target: int, edge: int) -> int:
        return ends[source, target, edge] if by_block else edge

    def list_ways(bundle: int, source: int, target: int) -> int:
        used = 0
        for way in range(width):
            if shares[bundle, way] > 0:
                leave, via, enter = stops(routes, bundle, way, target if target < size else -1)
                last = target if target < size else enter
                paths[used, 0], paths[used, 1], paths[used, 2] = source, leave, via
                paths[used, 3], paths[used, 4] = enter, last
                after = (via != leave) + (enter != via) + (last != enter) - 1
                spans[used, 0] = lead if by_block else int(leave != source)
                spans[used, 1] = rounds - (tail if by_block else after)
                portions[used], owed[used] = shares[bundle, way], 0.0
                used += 1
        return used

    def send(
        n: int, bundle: int, way: int, t: int, source: int, target: int, lo: int, hi: int
    ) -> int:
        """Append the hops of one chunk, whose main hop is in round t."""
        start, first, parent = rows_before(source, target, lo), n, FROM_INPUT
        count, ours = rows_before(source, target, hi) - start, rank in (EVERYONE, source)
        t -= paths[way, 1] != source
        for i in range(4):
            a, b = paths[way, i], paths[way, i + 1]
            if a != b:
                n = _add(hops, rows, n, t, a, b, source, target, start, count, parent)
                parent, t, ours = n - 1, t + 1, ours or b == rank
        if target >= size:
            bounds = routes.bundles[bundle]
            for member in range(bounds[FIRST_MEMBER], bounds[END_MEMBER]):
                gpu = routes.members[member]
                start = ends[source, gpu, lo]
                count, ours = ends[source, gpu, hi] - start, ours or gpu == rank
                n = _add(hops, rows, n, t, paths[way, 4], gpu, source, gpu, start, count, parent)
        return n if ours else first

    n = 0
    for source in range(size):
        for t in range(lead, rounds - tail if by_block else 0):  # its own tokens only wait a round
            start = ends[source, source, waves[source, t]]
            count = ends[source, source, waves[source, t + 1]] - start
            after = _add(
                hops, rows, n, t - lead, source, source, source, source, start, count, FROM_INPUT
            )
            n = after if rank in (EVERYONE, source) else n
        for target in range(targets):
            bundle, total = routes.bundle_of[source, target], ends[source, target, blocks]
            if total == 0 or bundle < 0:
                continue
            used, whole, done, lo = list_ways(bundle, source, target), 0.0, 0.0, 0
            for t in range(rounds):
                for way in range(used):
                    if spans[way, 0] <= t < spans[way, 1]:
                        whole += weights[t] * portions[way]
            for t in range(rounds):
                open_share, last = 0.0, -1
                for way in range(used):
                    if spans[way, 0] <= t < spans[way, 1]:
                        open_share, last = open_share + portions[way], way
                        done += weights[t] * portions[way]
                stop = waves[source, t + 1] if by_block else int(done / whole * total + 0.5)
                chunk = rows_before(source, target, stop) - rows_before(source, target, lo)
                # Deal the chunk out. What rounding gives or denies a way is settled next round.
                for way in range(last + 1):
                    if not spans[way, 0] <= t < spans[way, 1]:
                        continue
                    owed[way] += chunk * portions[way] / open_share
                    if way == last:
                        hi = stop
                    elif by_block:
                        edges = ends[source, target]
                        hi, aim = lo, edges[lo] + owed[way]
                        while hi < stop and edges[hi] + edges[hi + 1] < 2 * aim:
                            hi += 1
                    else:
                        hi = min(stop, lo + max(0, int(owed[way] + 0.5)))
                    taken = rows_before(source, target, hi) - rows_before(source, target, lo)
                    if taken:
                        n = send(n, bundle, way, t, source, target, lo, hi)
                    owed[way] -= taken
                    lo = hi
    return n
