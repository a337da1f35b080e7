"""One group's view of its links: every rank's notes in; rates, probes and orders out.

Notes are a few integers that ride on the count gather. Every rank reads the same ones, so nothing
that only one rank knows decides a route. There is no torch here, and no clock.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from nimble_moe.health.detectors import SlowdownDetector, StragglerDetector
from nimble_moe.health.estimator import RateEstimator
from nimble_moe.health.probes import MOST_PROBES, Probe, Prober
from nimble_moe.health.status import GroupHealth, LateRank, SlowLink
from nimble_moe.health.symptoms import CounterSymptoms
from nimble_moe.planning.costs import Costs
from nimble_moe.planning.fabric import Fabric
from nimble_moe.topology.rates import format_bytes

# A rank's notes. Times are in microseconds, and are those of the oldest call that is not yet heard.
FORCED, READY, EXCHANGE, WAITED, AWAY, CLOCK = range(6)
SYMPTOMS = slice(6, 6 + 2 * len(CounterSymptoms._fields))  # of its NIC, and of its NVLinks
PROBES = slice(SYMPTOMS.stop, SYMPTOMS.stop + MOST_PROBES)
NOTES = PROBES.stop  # part of the handshake: releases that differ in it cannot even say so
CLOCK_TICK = 0.1  # seconds

_PROBE_ROUNDS = 15  # a probe lasts as long as so many launches
_TELLING_ROUNDS = 5  # an exchange that is shorter says nothing of links
_CAUTION = 0.85  # too much on a slow link holds up all; too little costs the others a trifle
_DEAD = 0.001  # the planner needs a rate above 0


class Member(NamedTuple):
    rank: int  # in the job
    host: str
    nic: str  # the device's name, if it is known


class Expected(NamedTuple):
    """What a call's exchange was predicted to take."""

    seconds: float
    epoch: int


class LinkHealthController:
    def __init__(
        self,
        fabric: Fabric,
        costs: Costs,
        members: list[Member],
        health: GroupHealth,
        probe_bytes: int,
    ) -> None:
        self.fabric, self.costs, self.members, self.health = fabric, costs, members, health
        self.shares: dict[str, float] = {}  # of their rates, for the cables that are slow
        self.lossy: set[str] = set()  # those of them that have dropped packets
        self.epoch = 0  # counts the changes in those two
        self._prober = Prober(fabric, _PROBE_ROUNDS * costs.round_seconds, probe_bytes)
        self._estimator, self._slowdown = RateEstimator(self._prober), SlowdownDetector()
        self._stragglers = StragglerDetector(5 * costs.gather_seconds)
        self._rates: dict[Fabric, np.ndarray] = {}
        self._avoided: dict[Fabric, np.ndarray] = {}
        self._symptoms, self._dropping = b"", set[int]()
        self._capped: dict[int, float] = {}
        self._trouble: dict[int, str] = {}
        self._new_trouble = False

    def rates(self, fabric: Fabric) -> np.ndarray | None:
        """Those to plan on, for any model of this group. None while all links are healthy."""
        if self.shares and fabric not in self._rates:
            shares = [self.shares.get(link.cable, 1.0) for link in fabric.links]
            self._rates[fabric] = fabric.rates * shares
        return self._rates.get(fabric)

    def avoided(self, fabric: Fabric) -> np.ndarray | None:
        """A round waits for each lost packet's timeout, so even a few rows are too many there."""
        if self.lossy and fabric not in self._avoided:
            self._avoided[fabric] = np.array([link.cable in self.lossy for link in fabric.links])
        return self._avoided.get(fabric)

    def hear(self, notes: np.ndarray, expected: Expected | None, probes: list[Probe]) -> None:
        """`notes` is [ranks, NOTES], about a call with those probes.

        `expected` is given if every rank has timed the call's exchange.
        """
        symptoms = notes[:, SYMPTOMS]
        if news := (raw := symptoms.T.tobytes()) != self._symptoms:
            self._symptoms = raw
            self._read_symptoms(symptoms.reshape(len(symptoms), 2, -1))
        if expected is not None and expected.epoch == self.epoch:
            exchange = notes[:, EXCHANGE]
            self._hear_exchange(exchange.item(exchange.argmax()) * 1e-6, expected)
        self._hear_arrivals(notes[:, WAITED], notes[:, AWAY])
        if probes:
            seconds, now = notes[:, PROBES] * 1e-6, float(notes[0, CLOCK] * CLOCK_TICK)
            self._estimator.learn(probes, seconds, now, self._capped, self._trouble)
        if probes or news:
            self._conclude()

    def next_probes(self) -> list[Probe]:
        """None while links are healthy and exchanges on time. Ask only when none is unheard."""
        if not self._estimator.undecided and self._slowdown.wants_survey(self._new_trouble):
            self._new_trouble = False
            return self._prober.survey
        return self._estimator.follow_up(self._capped)

    def _hear_exchange(self, seconds: float, expected: Expected) -> None:
        if expected.seconds > _TELLING_ROUNDS * self.costs.round_seconds:
            self._slowdown.saw(seconds / expected.seconds)

    def _hear_arrivals(self, waited: np.ndarray, away: np.ndarray) -> None:
        before = self._stragglers.late
        self._stragglers.saw(waited, away)
        if (late := self._stragglers.late) != before:
            self.health.set_late(late and LateRank(*self.members[late[0]][:2], late[1]))

    def _read_symptoms(self, symptoms: np.ndarray) -> None:
        """[ranks, 2, Signs]. Congestion is normal, so only what stands out is trouble."""
        usual = np.sort(symptoms, axis=0)[(len(symptoms) - 1) // 2].astype(np.int64)
        high = symptoms > np.maximum(
            usual * CounterSymptoms(0, 2, 3, 10), CounterSymptoms(100, 250, 5, 100)
        )
        capped, trouble, self._dropping = dict[int, float](), dict[int, str](), set()
        for rank, device in np.argwhere(high.any(axis=2)).tolist():
            own, cables = (
                CounterSymptoms(*(symptoms * high)[rank, device].tolist()),
                self._cables[rank][device],
            )
            for cable in cables:
                trouble[cable] = _describe(own, self._prober.rates[cables].sum())
            self._dropping.update(cables if own.errors else ())
            if own.shortfall and len(cables) == 1:  # on a mesh, a probe must say which pair
                capped[cables[0]] = max(1 - own.shortfall / 1000, _DEAD)
        known = {*self._trouble, *capped, *self._estimator.shares}
        self._new_trouble = bool(trouble) and (self._new_trouble or bool(trouble.keys() - known))
        self._capped, self._trouble = capped, trouble

    def _conclude(self) -> None:
        cases, names = self._estimator.cases, self._prober.cables
        for cable in self._capped:
            cases.pop(cable, None)
        for cable in self._dropping & cases.keys():
            cases[cable].lossy = True
        lossy = {names[cable] for cable in self._estimator.shares if cases[cable].lossy}
        cautious = {cable: _CAUTION * share for cable, share in self._estimator.shares.items()}
        shares = {names[cable]: share for cable, share in (cautious | self._capped).items()}
        if (shares, lossy) != (self.shares, self.lossy):
            self.shares, self.lossy, self._rates, self._avoided = shares, lossy, {}, {}
            self.epoch += 1
            self._slowdown.rates_changed()
        named = {cable: case.share for cable, case in cases.items() if case.named} | self._capped
        self.health.set_links({names[c]: self.describe(c, share) for c, share in named.items()})

    def describe(self, cable: int, share: float) -> SlowLink:
        names, topology, cases = self._prober.cables, self.fabric.topology, self._estimator.cases
        owner, _, device = names[cable].partition(".")
        host, device = "the network", device if owner.startswith("node") else "a switch"
        for rank, member in enumerate(self.members):
            if owner == f"node{topology.node_of(self.fabric.ranks[rank])}":
                host = member.host
                device = member.nic if member.nic and [cable] == self._cables[rank][0] else device
        equals = cases[cable].companions & cases.keys() - {cable} if cable in cases else ()
        causes = [self._trouble[cable]] if cable in self._trouble else []
        causes += [f"no path tells it from {names[other]}" for other in sorted(equals)]
        rate = float(self._prober.rates[cable])
        return SlowLink(host, device, names[cable], rate, rate * share, "; ".join(causes))

    @cached_property
    def _cables(self) -> list[tuple[list[int], list[int]]]:
        """For each rank: the cable of its NIC, and those of its NVLinks."""
        number = {name: cable for cable, name in enumerate(self._prober.cables)}
        return [
            tuple([number[name] for name in names if name in number] for names in own)  # type: ignore[misc]
            for own in (own_cables(self.fabric, rank) for rank in range(self.fabric.size))
        ]


def own_cables(fabric: Fabric, rank: int) -> tuple[dict[str, float], dict[str, float]]:
    """The cable of a rank's NIC and those of its NVLinks, with their rates."""
    topology, own = fabric.topology, fabric.ranks[rank]
    node = topology.node(topology.node_of(own))
    peers = [peer for peer in topology.ranks_on(topology.node_of(own)) if peer != own]
    nvlinks = [topology.inside(own, peer)[0] for peer in peers if topology.has_nvlink(own, peer)]
    nic = [topology.nic(own, "out")] if node.nics else []
    return {link.cable: link.rate for link in nic}, {link.cable: link.rate for link in nvlinks}


def _describe(symptoms: CounterSymptoms, rate: float) -> str:
    negotiated = format_bytes(rate * (1 - symptoms.shortfall / 1000))
    texts = (
        "its port is down" if symptoms.is_down else f"it has negotiated {negotiated}/s",
        f"other traffic takes {format_bytes(rate * symptoms.others / 1000)}/s",
        f"{symptoms.errors} drops or retransmits a second",
        f"{symptoms.congestion} stalls, pause frames or congestion marks a second",
    )
    return "; ".join(text for text, sign in zip(texts, symptoms, strict=True) if sign)
