"""Which pairs of ranks to time, to tell one link from another.

NCCL times a round as a whole. So in a probe each rank talks to one peer at most, and its time is
that of one path. The network is probed one rail at a time. A *cable* is both directions of a link.
"""

from collections.abc import Collection, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nimble_moe.planning.fabric import Fabric

MOST_PROBES = 20  # at once: their times must fit the count gather
_LEAST_BYTES = 4096


class Probe(NamedTuple):
    """One round, in which both ranks of each pair send the other so many bytes."""

    pairs: list[tuple[int, int]]
    bytes: list[int]


class Timed(NamedTuple):
    """What one pair of a probe showed."""

    kind: int  # paths of one kind should come equally near their rates
    pace: float  # the expected time over the measured one
    shares: dict[int, float]  # each cable on the path, and the share of its rate that it delivered


class Prober:
    """Probes that take `seconds` on healthy links, unless that needs more than `most_bytes`."""

    def __init__(self, fabric: Fabric, seconds: float, most_bytes: int) -> None:
        self.fabric, self.seconds, self.most_bytes = fabric, seconds, most_bytes
        names, cable_of = np.unique([link.cable for link in fabric.links], return_inverse=True)
        self.cables: list[str] = names.tolist()
        self.rates = np.zeros(len(names))
        self.rates[cable_of] = fabric.rates
        self._cable_of = np.append(cable_of, -1).astype(np.int32)  # padding stays -1
        self._network = np.array([link.network for link in fabric.links] + [False])

    @cached_property
    def survey(self) -> list[Probe]:
        """Every cable once, as far as MOST_PROBES allow."""
        far, rail_of = self._far, self.fabric.rail_of
        unseen = np.append(np.ones(len(self.cables)), 0)
        rounds = []
        for rail in np.unique(rail_of):
            rounds += [self._match(far & np.outer(rail_of == rail, rail_of == rail), unseen)]
        if any(not name.startswith("node") for name in self.cables):  # one rail cannot fill those
            half = self.fabric.size // 2
            rounds += [[(a, a + half) for a in range(half) if far[a, a + half]]]
        for among in (~far, far):
            while len(rounds) < 2 * MOST_PROBES and (pairs := self._match(among, unseen)):
                rounds.append(pairs)
        return [self.sized(pairs, {}) for pairs in rounds if pairs][:MOST_PROBES]

    def through(self, cable: int, avoid: Collection[int], turn: int) -> list[tuple[int, int]]:
        """Enough pairs to fill a cable, on as few of the others in `avoid` as can be."""
        links = np.flatnonzero(self._cable_of == cable)
        crosses = np.isin(self.fabric.crossed, links).any(axis=2)
        pairs, taken, rate = [], set[int](), 0.0
        for a, b in self._best_first(np.triu(crosses | crosses.T), avoid, turn):
            if not {a, b} & taken:
                pairs.append((a, b))
                taken |= {a, b}
                rate += self.fabric.rates[self._links(a, b)].min()
            if rate >= self.rates[cable]:
                break
        return pairs

    def control(self, kind: int, avoid: Collection[int], turn: int) -> list[tuple[int, int]]:
        """A pair of that kind on none of those cables, if the survey has one."""
        pairs = [pair for probe in self.survey for pair in probe.pairs]
        for a, b in pairs[turn % len(pairs) :] + pairs:
            if self.kind(a, b) == kind and not set(avoid) & {*self._cable_of[self._links(a, b)]}:
                return [(a, b)]
        return []

    def sized(self, pairs: list[tuple[int, int]], shares: dict[int, float]) -> Probe:
        """A cable with a share is taken to have that much of its rate."""
        paths = [self._links(a, b) for a, b in pairs]
        users = np.bincount(np.concatenate(paths))
        sizes = []
        for path in paths:
            believed = [shares.get(cable, 1.0) for cable in self._cable_of[path].tolist()]
            rate = (self.fabric.rates[path] * believed / users[path]).min()
            sizes.append(min(max(int(rate * self.seconds), _LEAST_BYTES), self.most_bytes))
        return Probe(pairs, sizes)

    def read(self, probe: Probe, seconds: np.ndarray) -> Iterator[Timed]:
        """From each rank's time. Either end of a pair may be the one that sees a slow direction."""
        paths = [self._links(a, b) for a, b in probe.pairs]
        times = [max(seconds[a], seconds[b]) for a, b in probe.pairs]
        busy, longest = np.zeros((2, len(self.fabric.links)))
        for path, size, time in zip(paths, probe.bytes, times, strict=True):
            busy[path] += size / self.fabric.rates[path]
            longest[path] = np.maximum(longest[path], time)
        for pair, path, time in zip(probe.pairs, paths, times, strict=True):
            shares = (busy[path] / longest[path]).tolist()
            by_cable = dict(zip(self._cable_of[path].tolist(), shares, strict=True))
            yield Timed(self.kind(*pair), float(busy[path].max() / time), by_cable)

    def kind(self, a: int, b: int) -> int:
        """0 over the network. Otherwise the path's length, which tells NVLink from PCIe."""
        return 0 if self._far[a, b] else len(self._links(a, b))

    @cached_property
    def _far(self) -> np.ndarray:
        return np.asarray(self._network[self.fabric.crossed].any(axis=2))

    def _links(self, a: int, b: int) -> np.ndarray:
        links = self.fabric.crossed[[a, b], [b, a]].ravel()
        return links[links >= 0]

    def _match(self, among: np.ndarray, unseen: np.ndarray) -> list[tuple[int, int]]:
        """Disjoint pairs that cross many unseen cables. Those are then marked as seen."""
        pairs, free = [], among.sum(axis=1) > 0
        for a in np.flatnonzero(free).tolist():
            if free[a]:
                new = unseen[self._cable_of[self.fabric.crossed[a]]].sum(axis=1) * (among[a] & free)
                if new[b := int(new.argmax())]:
                    pairs.append((a, b))
                    free[[a, b]] = False
                    unseen[self._cable_of[self._links(a, b)]] = 0
        return pairs

    def _best_first(self, among: np.ndarray, avoid: Collection[int], turn: int) -> list[list[int]]:
        """Short paths come before long ones, and equals take turns."""
        pairs = np.roll(np.argwhere(among), turn, axis=0)
        a, b = pairs.T
        cables = self._cable_of[np.hstack([self.fabric.crossed[a, b], self.fabric.crossed[b, a]])]
        order = np.lexsort([(cables >= 0).sum(axis=1), np.isin(cables, list(avoid)).sum(axis=1)])
        return pairs[order[: 4 * self.fabric.size]].tolist()
