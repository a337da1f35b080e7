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
        return _regions(self.rows, self.send_ring)

    @property
    def send_ring(self) -> int:
        return 1 + (self.pipeline.waves and self.pipeline.lead)

    @cached_property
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

    With a `rank`, only the hops that concern it are kept, and their parents.
    """
    size, blocks, weights = plan.fabric.size, ends.shape[2] - 1, pipeline.weights
    thin = pipeline.largest_chunk * blocks < 2
    waves = _waves(weights, pipeline.lead, pipeline.tail, size, blocks, thin)
    shape = (weights, waves, pipeline.waves, pipeline.lead, pipeline.tail)
    room = 64 * size * pipeline.rounds  # what is not used is never touched
    while True:
        hops, rows = np.empty((room, 8), np.int64), np.zeros((3, len(weights), size), np.int64)
        count = _cut(plan.routes, plan.shares, ends, *shape, rank, hops, rows)
        if count <= room:
            return Schedule(plan, pipeline, hops[:count].view(HOP)[:, 0], waves, rows)
        room = count


@compiled
def _waves(
    weights: np.ndarray, lead: int, tail: int, size: int, blocks: int, thin: bool
) -> np.ndarray:
    """Where waves are thinner than blocks, the sources take turns, so that none is flooded."""
    rounds, done = len(weights), np.zeros(len(weights) + 1)
    waves = np.empty((size, rounds + 1), np.int64)
    for t in range(rounds):
        done[t + 1] = done[t] + weights[t] * (lead <= t < rounds - tail)
    for source in range(size):
        phase = (source + 0.5) / size if thin else 0.5
        for t in range(rounds + 1):
            waves[source, t] = int(done[t] / done[rounds] * blocks + phase)
    return waves


@compiled
def _regions(rows: np.ndarray, ring: int) -> np.ndarray:
    regions = np.zeros((5, rows.shape[2]), np.int64)
    for t in range(rows.shape[1]):
        for kind, region in ((0, t % ring), (1, 2), (2, 3 + t % 2)):
            for rank in range(rows.shape[2]):
                regions[region, rank] = max(regions[region, rank], rows[kind, t, rank])
    return regions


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
    _count(rows, t, a, b, count)
    return n + 1


@inner
def _count(rows: np.ndarray, t: int, a: int, b: int, count: int) -> None:
    if a == b:
        rows[2, t, a] += count
    else:
        rows[0, t, a] += count
        rows[1, t, b] += count


@compiled
def _cut(
    routes: Routes, shares: np.ndarray, ends: np.ndarray, weights: np.ndarray, waves: np.ndarray,
    by_block: bool, lead: int, tail: int, rank: int, hops: np.ndarray, rows: np.ndarray,
) -> int:  # fmt: skip
    """The walk's memory is allocated here, since counting references would double its time."""
    width = shares.shape[1]
    paths, spans = np.empty((width, 5), np.int64), np.empty((width, 2), np.int64)
    room = paths, spans, np.empty(width), np.empty(width), np.empty((len(weights), 3), np.int64)
    return _walk(routes, shares, ends, weights, waves, by_block, lead, tail, rank, hops, rows, room)


@inner
def _walk(
    routes: Routes, shares: np.ndarray, ends: np.ndarray, weights: np.ndarray, waves: np.ndarray,
    by_block: bool, lead: int, tail: int, rank: int, hops: np.ndarray, rows: np.ndarray,
    room: tuple[np.ndarray, ...],
) -> int:  # fmt: skip
    size, targets, blocks = ends.shape[0], ends.shape[1], ends.shape[2] - 1
    rounds, width, bundles, members = len(weights), shares.shape[1], routes.bundles, routes.members
    # Of the flow at hand, for each way in use: its ranks, its open rounds, its share and its debt.
    # Of the source at hand, for each wave that has blocks: its round, its first block and its end.
    paths, spans, portions, owed, own_waves = room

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
                if shares[bundle, way] == 1:
                    break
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
            gateway = paths[way, 4]
            all_ours = rank in (EVERYONE, source, gateway)
            for member in range(bundles[bundle, FIRST_MEMBER], bundles[bundle, END_MEMBER]):
                gpu = members[member]
                start = ends[source, gpu, lo]
                count = ends[source, gpu, hi] - start
                if all_ours or gpu == rank:
                    n = _add(hops, rows, n, t, gateway, gpu, source, gpu, start, count, parent)
                    ours = True
                else:
                    _count(rows, t, gateway, gpu, count)
        return n if ours else first

    def concerns_us(bundle: int, source: int, target: int) -> bool:
        """Of a flow on one way."""
        ours = rank in (EVERYONE, source)
        for i in range(1, 5):
            ours |= paths[0, i] == rank
        for member in range(bundles[bundle, FIRST_MEMBER], bundles[bundle, END_MEMBER]):
            ours |= target >= size and members[member] == rank
        return ours

    def only_count(bundle: int, source: int, target: int, t: int, lo: int, hi: int) -> None:
        """What `send` would add to `rows`. Most flows end here."""
        t -= paths[0, 1] != source
        for i in range(4):
            if paths[0, i] != paths[0, i + 1]:
                count = ends[source, target, hi] - ends[source, target, lo]
                _count(rows, t, paths[0, i], paths[0, i + 1], count)
                t += 1
        if target >= size:
            gateway, fanned = paths[0, 4], 0
            for member in range(bundles[bundle, FIRST_MEMBER], bundles[bundle, END_MEMBER]):
                gpu = members[member]
                count = ends[source, gpu, hi] - ends[source, gpu, lo]
                if gpu == gateway:
                    rows[2, t, gpu] += count
                else:
                    rows[1, t, gpu] += count
                    fanned += count
            rows[0, t, gateway] += fanned

    n = 0
    for source in range(size):
        filled = 0
        for t in range(lead, rounds - tail if by_block else 0):  # its own tokens only wait a round
            own_waves[filled, 0], own_waves[filled, 1] = t, waves[source, t]
            own_waves[filled, 2] = waves[source, t + 1]
            filled += waves[source, t] < waves[source, t + 1]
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
            if by_block and used == 1:  # nothing to deal out
                ours = concerns_us(bundle, source, target)
                for i in range(filled):
                    t, lo, hi = own_waves[i, 0], own_waves[i, 1], own_waves[i, 2]
                    if not ours:
                        only_count(bundle, source, target, t, lo, hi)
                    elif ends[source, target, hi] > ends[source, target, lo]:
                        n = send(n, bundle, 0, t, source, target, lo, hi)
                continue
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
