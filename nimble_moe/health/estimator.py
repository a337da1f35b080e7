"""From probes to the share of its rate that each cable delivers.

A slow path makes a suspect of each cable on it. A suspect is then probed with other partners: one
quick probe clears it, two slow ones move traffic off it, and four that span some seconds name it.
Paths are judged against others of their kind, since no library reaches a link's nominal rate and
the job's own collectives slow all alike.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from statistics import median_high

import numpy as np

from nimble_moe.health.probes import MOST_PROBES, Probe, Prober, Timed

SLOW = 0.7  # of what like paths deliver
_TO_STEER, _TO_NAME, _TO_RECOVER = 2, 4, 2  # probes in a row
_NAMED_AFTER_SECONDS = 2.0  # a burst of other traffic is over sooner
_LONGEST_WAIT = 16  # calls between probes of a slow cable
_SAME = 1.25  # shares within this factor are taken to be equal
_CREDIBLE = 0.1  # where the best path is slower than this, the topology is not of these links


@dataclass
class Case:
    kind: int
    opened: float
    companions: set[int]  # the cables that were on every slow path with this one
    readings: list[float] = field(default_factory=list)  # the last few slow ones
    share: float = 1.0  # changes only when they have moved well away from it
    strikes: int = 0
    passes: int = 0
    wait: int = 0
    named: bool = False
    lossy: bool = False  # then timeouts set a probe's time, and a smaller one saves nothing

    @property
    def convicted(self) -> bool:
        return self.strikes >= _TO_STEER

    def strike(self, share: float, now: float) -> None:
        recovering = self.convicted and share > 2 * self.share
        self.readings = [share] if recovering else [*self.readings[-2:], share]
        typical = median_high(self.readings)
        if not self.convicted or not self.share / _SAME < typical < self.share * _SAME:
            self.share = typical
        self.strikes, self.passes = self.strikes + 1, 0
        self.wait = (
            0 if recovering else min(2 ** min(max(self.strikes - 2, 0), 8), _LONGEST_WAIT) - 1
        )
        self.named |= self.strikes >= _TO_NAME and now - self.opened >= _NAMED_AFTER_SECONDS


class RateEstimator:
    """All ranks feed it the same integers, and so hold the same cases."""

    def __init__(self, prober: Prober) -> None:
        self.prober = prober
        self.cases: dict[int, Case] = {}
        self._efficiency: dict[int, float] = {}
        self._turn, self._asked = 0, set[int]()

    @property
    def shares(self) -> dict[int, float]:
        """Of the cables that traffic should move off."""
        return {cable: case.share for cable, case in self.cases.items() if case.convicted}

    @property
    def undecided(self) -> bool:
        return any(not case.convicted for case in self.cases.values())

    def follow_up(self, capped: Collection[int] = ()) -> list[Probe]:
        """The probes that are due. Ask once for each call."""
        for case in self.cases.values():
            case.wait -= 1
        due = sorted((case.wait, cable) for cable, case in self.cases.items() if case.wait < 0)
        if not due:
            return []
        self._turn += 1
        cables, prober = [cable for _, cable in due[: MOST_PROBES - 3]], self.prober
        avoid, self._asked = {*self.cases, *capped}, set(cables)
        rounds = [prober.through(cable, avoid - {cable}, self._turn) for cable in cables]
        for kind in sorted({self.cases[c].kind for c in cables if not self.cases[c].named})[:3]:
            rounds.append(prober.control(kind, avoid, self._turn))
        trickle = {
            cable: min(2 * case.share, 1)
            for cable, case in self.cases.items()
            if case.convicted and not case.lossy
        }
        return [prober.sized(pairs, trickle) for pairs in rounds if pairs]

    def learn(
        self, probes: list[Probe], seconds: np.ndarray, now: float, capped: Collection[int],
        troubled: Collection[int],
    ) -> None:  # fmt: skip
        """`seconds` is [ranks, probes]. Counters say which cables are `capped` or `troubled`."""
        read = self.prober.read
        timed = [each for i, probe in enumerate(probes) for each in read(probe, seconds[:, i])]
        timed = self._normalised([each for each in timed if each.shares.keys().isdisjoint(capped)])
        best: dict[int, float] = {}
        for each in timed:
            best |= {cable: max(share, best.get(cable, 0)) for cable, share in each.shares.items()}

        known, convicted, struck = set(self.cases), self.shares.keys(), set()
        for each in (each for each in timed if each.pace < SLOW):
            path = each.shares.keys()
            for cable in path & convicted or path & known or path:
                if best[cable] < min(SLOW, each.shares[cable] * _SAME):  # never seen to do better
                    self.cases.setdefault(cable, Case(each.kind, now, set(path))).companions &= path
                    struck.add(cable)
        for cable in sorted(best.keys() & self.cases.keys()):
            case = self.cases[cable]
            if cable in struck:
                case.strike(best[cable], now)
            elif best[cable] >= min(SLOW, case.share * _SAME) or not case.convicted:
                case.passes, case.wait = case.passes + 1, 0
                if not case.named or case.passes >= _TO_RECOVER:
                    del self.cases[cable]
            else:  # its path was quick, but too narrow to show more
                case.wait = _LONGEST_WAIT
        for cable in self._asked - best.keys():  # no path to it can be judged
            self.cases.pop(cable, None)
        self._asked = set()
        self._drop_bystanders(troubled)

    def _normalised(self, timed: list[Timed]) -> list[Timed]:
        paces: dict[int, list[float]] = {}
        for each in timed:
            if each.shares.keys().isdisjoint(self.cases):
                paces.setdefault(each.kind, []).append(each.pace)
        for kind, listed in paces.items():
            self._efficiency[kind] = min(sorted(listed)[3 * len(listed) // 4], 1)
        return [
            Timed(kind, pace / usual, {cable: share / usual for cable, share in shares.items()})
            for kind, pace, shares in timed
            if (usual := self._efficiency.get(kind, 1)) >= _CREDIBLE
        ]

    def _drop_bystanders(self, troubled: Collection[int]) -> None:
        """Clear a cable that was slow only beside a likelier one. Equals share the blame."""

        def likelier(other: int, cable: int) -> bool:
            if cable not in self.cases[other].companions:
                return True
            if (other in troubled) != (cable in troubled):
                return other in troubled
            return self.cases[other].share > self.cases[cable].share * _SAME

        for cable in sorted(self.shares):
            rivals = self.cases[cable].companions & self.shares.keys() - {cable}
            if any(likelier(other, cable) for other in rivals):
                del self.cases[cable]
