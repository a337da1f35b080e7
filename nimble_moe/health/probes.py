"""Chooses which pairs of ranks to time, so that a slow cable can be singled out.

NCCL times a round only as a whole. So in a probe each rank exchanges bytes with at most one peer,
and the rank's time is then the time of one path. The network is probed one rail at a time. A pair
sends in both directions at once, so results are for cables and not for single links.

This module only builds probes and evaluates their times. `group/steering.py` runs them.
"""

from collections.abc import Collection, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nimble_moe.planning.fabric import Fabric

MAX_PROBES = 20  # in one call, since a link report has room for this many times
_MIN_PROBE_BYTES = 4096

Pair = tuple[int, int]  # two ranks of the group


class Probe(NamedTuple):
    """One timed round, in which the two ranks of each pair send bytes to each other.

    Attributes:
        pairs: Ranks of the group. No rank is in two pairs.
        bytes: For each pair, how many bytes go in each direction.
    """

    pairs: list[Pair]
    bytes: list[int]


class PathTiming(NamedTuple):
    """What a probe measured between one pair of ranks.

    Attributes:
        kind: See `Prober.path_kind`.
        speed: The time at nominal rates over the measured time. 1 is full speed.
        shares: For each cable on the path, the fraction of its nominal rate that it delivered.
    """

    kind: int
    speed: float
    shares: dict[int, float]


class Prober:
    """Builds probes for one group, and evaluates their times. Nothing here communicates.

    Args:
        fabric: The group's links.
        seconds: How long a probe should take on healthy links.
        max_bytes: The most that a rank sends in one probe, even if the probe is then shorter.

    Attributes:
        cables: The names of the fabric's cables, sorted. A cable's number is its index here.
        rates: float64 [cables]: their nominal rates in bytes a second.
    """

    def __init__(self, fabric: Fabric, seconds: float, max_bytes: int) -> None:
        self.fabric = fabric
        self.seconds = seconds
        self.max_bytes = max_bytes
        names, cable_of_link = np.unique([link.cable for link in fabric.links], return_inverse=True)
        self.cables: list[str] = names.tolist()
        self.rates = np.zeros(len(names))
        self.rates[cable_of_link] = fabric.rates
        # The fabric pads each path's links with -1, which selects the extra entry of these two.
        self._cable_of_link = np.append(cable_of_link, -1).astype(np.int32)
        self._is_network_link = np.array([link.network for link in fabric.links] + [False])

    @cached_property
    def full_scan(self) -> list[Probe]:
        """Probes that cross every cable at least once, as far as MAX_PROBES probes can."""
        crosses_network = self._crosses_network
        rail_of = self.fabric.rail_of
        uncovered = np.append(np.ones(len(self.cables)), 0)
        rounds = []
        for rail in np.unique(rail_of):
            both_on_rail = np.outer(rail_of == rail, rail_of == rail)
            rounds.append(self._pair_up(crosses_network & both_on_rail, uncovered))
        if any(not name.startswith("node") for name in self.cables):
            # One rail cannot saturate a cable between switches, so all rails send at once.
            half = self.fabric.size // 2
            rounds.append([(a, a + half) for a in range(half) if crosses_network[a, a + half]])
        for allowed in (~crosses_network, crosses_network):
            while len(rounds) < 2 * MAX_PROBES and (pairs := self._pair_up(allowed, uncovered)):
                rounds.append(pairs)
        return [self.build_probe(pairs, {}) for pairs in rounds if pairs][:MAX_PROBES]

    def pairs_through(self, cable: int, avoid: Collection[int], rotation: int) -> list[Pair]:
        """Choose enough disjoint pairs to saturate one cable.

        Args:
            cable: The cable that every pair's path must cross.
            avoid: Cables that the paths should cross as seldom as possible.
            rotation: Another value picks other pairs among those that are equally good.
        """
        links = np.flatnonzero(self._cable_of_link == cable)
        crosses_cable = np.isin(self.fabric.crossed, links).any(axis=2)
        pairs = []
        used_ranks: set[int] = set()
        total_rate = 0.0
        for a, b in self._best_pairs(np.triu(crosses_cable | crosses_cable.T), avoid, rotation):
            if not {a, b} & used_ranks:
                pairs.append((a, b))
                used_ranks |= {a, b}
                total_rate += self.fabric.rates[self._links_between(a, b)].min()
            if total_rate >= self.rates[cable]:
                break
        return pairs

    def reference_pair(self, kind: int, avoid: Collection[int], rotation: int) -> list[Pair]:
        """Choose a pair that shows the speed of a healthy path.

        Args:
            kind: The kind of path, as `path_kind` gives it.
            avoid: Cables that the path must not cross.
            rotation: Another value starts the search at another pair.

        Returns:
            One of the pairs of `full_scan`, or no pair if none fits.
        """
        pairs = [pair for probe in self.full_scan for pair in probe.pairs]
        for a, b in pairs[rotation % len(pairs) :] + pairs:
            if self.path_kind(a, b) != kind:
                continue
            if set(avoid).isdisjoint(self._cable_of_link[self._links_between(a, b)]):
                return [(a, b)]
        return []

    def build_probe(self, pairs: list[Pair], assumed_shares: dict[int, float]) -> Probe:
        """Size each pair's message so that the probe takes `self.seconds`.

        Args:
            pairs: Disjoint pairs of ranks.
            assumed_shares: The share of each cable that is not expected to run at its nominal rate.
        """
        paths = [self._links_between(a, b) for a, b in pairs]
        paths_on_link = np.bincount(np.concatenate(paths))
        sizes = []
        for path in paths:
            cables = self._cable_of_link[path].tolist()
            shares = [assumed_shares.get(cable, 1.0) for cable in cables]
            rate = (self.fabric.rates[path] * shares / paths_on_link[path]).min()
            sizes.append(min(max(int(rate * self.seconds), _MIN_PROBE_BYTES), self.max_bytes))
        return Probe(pairs, sizes)

    def evaluate(self, probe: Probe, seconds: np.ndarray) -> Iterator[PathTiming]:
        """Work out what each path of a probe delivered.

        A pair's time is that of its slower rank, since either may be the one that waits for a slow
        direction.

        Args:
            probe: A probe that has run.
            seconds: float64 [ranks]: each rank's time for it.

        Yields:
            One timing for each pair, in the probe's order.
        """
        paths = [self._links_between(a, b) for a, b in probe.pairs]
        pair_seconds = [max(seconds[a], seconds[b]) for a, b in probe.pairs]
        # For each link: the time that all its bytes need at its nominal rate, and the time taken.
        nominal_seconds = np.zeros(len(self.fabric.links))
        measured_seconds = np.zeros(len(self.fabric.links))
        for path, size, time in zip(paths, probe.bytes, pair_seconds, strict=True):
            nominal_seconds[path] += size / self.fabric.rates[path]
            measured_seconds[path] = np.maximum(measured_seconds[path], time)
        for pair, path, time in zip(probe.pairs, paths, pair_seconds, strict=True):
            cables = self._cable_of_link[path].tolist()
            shares = (nominal_seconds[path] / measured_seconds[path]).tolist()
            speed = float(nominal_seconds[path].max() / time)
            yield PathTiming(self.path_kind(*pair), speed, dict(zip(cables, shares, strict=True)))

    def path_kind(self, a: int, b: int) -> int:
        """Classify the path between two ranks. Healthy paths of one kind are equally efficient.

        The kind is 0 for a path over the network. Inside a node it is the number of links on the
        path, which separates NVLink from PCIe.
        """
        return 0 if self._crosses_network[a, b] else len(self._links_between(a, b))

    @cached_property
    def _crosses_network(self) -> np.ndarray:
        """bool [ranks, ranks]: whether the direct path between two ranks uses the network."""
        return np.asarray(self._is_network_link[self.fabric.crossed].any(axis=2))

    def _links_between(self, a: int, b: int) -> np.ndarray:
        """The links of the direct paths from `a` to `b` and from `b` to `a`."""
        links = self.fabric.crossed[[a, b], [b, a]].ravel()
        return links[links >= 0]

    def _pair_up(self, allowed: np.ndarray, uncovered: np.ndarray) -> list[Pair]:
        """Greedily choose disjoint pairs that cross many cables which no earlier pair crossed.

        Args:
            allowed: bool [ranks, ranks]: the pairs to choose from.
            uncovered: [cables + 1]: 1 for each cable that no pair has crossed yet. The cables of
                the chosen pairs are set to 0.
        """
        pairs = []
        is_free = allowed.sum(axis=1) > 0
        for a in np.flatnonzero(is_free).tolist():
            if not is_free[a]:
                continue
            num_uncovered = uncovered[self._cable_of_link[self.fabric.crossed[a]]].sum(axis=1)
            gains = np.where(allowed[a] & is_free, num_uncovered, 0)
            b = int(gains.argmax())
            if gains[b]:
                pairs.append((a, b))
                is_free[[a, b]] = False
                uncovered[self._cable_of_link[self._links_between(a, b)]] = 0
        return pairs

    def _best_pairs(
        self, allowed: np.ndarray, avoid: Collection[int], rotation: int
    ) -> list[list[int]]:
        """The best of the `allowed` pairs, by fewest cables in `avoid` and then by shortest path.

        `rotation` changes the order of pairs that tie.
        """
        pairs = np.roll(np.argwhere(allowed), rotation, axis=0)
        a, b = pairs.T
        links = np.hstack([self.fabric.crossed[a, b], self.fabric.crossed[b, a]])
        cables = self._cable_of_link[links]
        path_lengths = (cables >= 0).sum(axis=1)
        num_avoided = np.isin(cables, list(avoid)).sum(axis=1)
        order = np.lexsort([path_lengths, num_avoided])
        return pairs[order[: 4 * self.fabric.size]].tolist()
