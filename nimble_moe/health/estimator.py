"""Estimates each cable's share of its nominal rate from the times of probes.

A probe times a whole path, which may cross several cables. If a path runs below 70% of the speed of
comparable paths, each of its cables is *tracked*, and is probed again between other pairs of ranks:

- One quick probe ends the tracking.
- Two slow probes in a row *confirm* that the cable is slow, and traffic moves off it.
- After four slow probes that span two seconds, the cable is *reported* in logs and metrics. It then
  takes two quick probes in a row to end the tracking.

Paths are compared with other paths of the same kind, and not with their nominal rates. No library
reaches a nominal rate, and the job's own collectives slow all paths alike.

Cables are indices into `Prober.cables` throughout.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from statistics import median_high

import numpy as np

from nimble_moe.health.probes import MAX_PROBES, PathTiming, Probe, Prober

_SLOW_THRESHOLD = 0.7  # of the speed of comparable paths
_SLOW_PROBES_TO_CONFIRM = 2
_SLOW_PROBES_TO_REPORT = 4
_MIN_SECONDS_TO_REPORT = 2.0  # a burst of other traffic is over sooner
_QUICK_PROBES_TO_RECOVER = 2
_MAX_PROBE_INTERVAL = 16  # calls between two probes of a slow cable
_MAX_REFERENCE_PROBES = 3  # probes of healthy paths that run beside the follow-up probes
_SHARE_TOLERANCE = 1.25  # shares within this factor of each other count as equal
# If even the good paths of a kind run below this fraction of their nominal rate, the topology does
# not describe the real links, and those paths are not judged.
_MIN_PLAUSIBLE_EFFICIENCY = 0.1


@dataclass
class TrackedCable:
    """What is known about one cable that has been on a slow path.

    Attributes:
        path_kind: The kind of the first slow path, as `Prober.path_kind` gives it.
        first_slow_at: The time of that probe, in seconds on the link reports' clock.
        common_cables: The cables that were on every slow path with this one, itself included.
        recent_shares: What it delivered in its last three slow probes.
        share: The estimate. Once the cable is confirmed, this changes only when the median of
            `recent_shares` leaves the tolerance, so that noise does not change routes.
        num_slow_probes: How many probes have found it slow.
        num_quick_probes: How many probes have found it quick since the last slow one.
        calls_until_probe: A countdown. The next probe is due when it falls below 0.
        is_reported: Whether logs and metrics name it.
        is_lossy: Whether it has dropped packets. Timeouts then set the time of a probe, so a
            smaller probe would save nothing.
    """

    path_kind: int
    first_slow_at: float
    common_cables: set[int]
    recent_shares: list[float] = field(default_factory=list)
    share: float = 1.0
    num_slow_probes: int = 0
    num_quick_probes: int = 0
    calls_until_probe: int = 0
    is_reported: bool = False
    is_lossy: bool = False

    @property
    def is_confirmed(self) -> bool:
        """Whether enough probes were slow for traffic to move off the cable."""
        return self.num_slow_probes >= _SLOW_PROBES_TO_CONFIRM

    def record_slow_probe(self, share: float, now: float) -> None:
        """Update the estimate from a probe that delivered `share`, and schedule the next probe."""
        is_recovering = self.is_confirmed and share > 2 * self.share
        self.recent_shares = [share] if is_recovering else [*self.recent_shares[-2:], share]
        typical = median_high(self.recent_shares)
        is_close = self.share / _SHARE_TOLERANCE < typical < self.share * _SHARE_TOLERANCE
        if not (self.is_confirmed and is_close):
            self.share = typical
        self.num_slow_probes += 1
        self.num_quick_probes = 0

        # The interval doubles with each slow probe after the cable is confirmed.
        doublings = min(max(self.num_slow_probes - _SLOW_PROBES_TO_CONFIRM, 0), 8)
        interval = 1 if is_recovering else min(2**doublings, _MAX_PROBE_INTERVAL)
        self.calls_until_probe = interval - 1

        has_lasted = now - self.first_slow_at >= _MIN_SECONDS_TO_REPORT
        if has_lasted and self.num_slow_probes >= _SLOW_PROBES_TO_REPORT:
            self.is_reported = True


class RateEstimator:
    """Tracks the cables that may be slow, and chooses the probes that will settle it.

    All ranks give it the same times, and so hold the same state.

    Args:
        prober: Builds and evaluates the probes of the group's fabric.

    Attributes:
        tracked: The state of each cable that is slow or may be slow.
    """

    def __init__(self, prober: Prober) -> None:
        self.prober = prober
        self.tracked: dict[int, TrackedCable] = {}
        # For each kind of path, the fraction of the nominal rate that a healthy path reaches.
        self._efficiency: dict[int, float] = {}
        self._rotation = 0  # varies the pairs of ranks from one follow-up to the next
        self._being_probed: set[int] = set()  # the cables that the last follow-up was aimed at

    @property
    def shares(self) -> dict[int, float]:
        """The estimated share of each cable that is confirmed to be slow."""
        return {cable: state.share for cable, state in self.tracked.items() if state.is_confirmed}

    @property
    def has_unconfirmed_cables(self) -> bool:
        """Whether some cable has been slow only once, so that its next probe will decide."""
        return any(not state.is_confirmed for state in self.tracked.values())

    def indistinguishable_from(self, cable: int) -> set[int]:
        """The other tracked cables that were on every slow path with `cable`."""
        if cable not in self.tracked:
            return set()
        return (self.tracked[cable].common_cables & self.tracked.keys()) - {cable}

    def follow_up_probes(self, capped: Collection[int] = ()) -> list[Probe]:
        """Advance the tracked cables' countdowns by one call, and build the probes that are due.

        Args:
            capped: Cables that counters show to be slow. Probes avoid them where they can.

        Returns:
            A probe through each cable that is due, then a few probes of healthy paths to compare
            them with. Empty if no cable is due.
        """
        tracked = self.tracked
        for state in tracked.values():
            state.calls_until_probe -= 1
        due = sorted(
            (state.calls_until_probe, cable)
            for cable, state in tracked.items()
            if state.calls_until_probe < 0
        )
        if not due:
            return []

        cables = [cable for _, cable in due[: MAX_PROBES - _MAX_REFERENCE_PROBES]]
        self._being_probed = set(cables)
        self._rotation += 1
        prober = self.prober
        avoid = {*tracked, *capped}
        rounds = [prober.pairs_through(cable, avoid - {cable}, self._rotation) for cable in cables]
        kinds = {tracked[cable].path_kind for cable in cables if not tracked[cable].is_reported}
        for kind in sorted(kinds)[:_MAX_REFERENCE_PROBES]:
            rounds.append(prober.reference_pair(kind, avoid, self._rotation))

        # A full-size probe of a slow cable would take long. One that is sized for twice the
        # estimated share stays short, and can still show a recovery.
        assumed_shares = {
            cable: min(2 * state.share, 1)
            for cable, state in tracked.items()
            if state.is_confirmed and not state.is_lossy
        }
        return [prober.build_probe(pairs, assumed_shares) for pairs in rounds if pairs]

    def record_probes(
        self,
        probes: list[Probe],
        seconds: np.ndarray,
        now: float,
        capped: Collection[int],
        with_symptoms: Collection[int],
    ) -> None:
        """Update the tracked cables from the times of one call's probes.

        Args:
            probes: The probes that ran.
            seconds: float64 [ranks, at least len(probes)]: each rank's time for each probe.
            now: The time in seconds, on a clock that all ranks share.
            capped: Cables that counters show to be slow. Paths that cross one are ignored.
            with_symptoms: Cables with unusual counters. Where probes cannot separate two cables,
                the one with symptoms is taken to be the slow one.
        """
        timings = [
            timing
            for i, probe in enumerate(probes)
            for timing in self.prober.evaluate(probe, seconds[:, i])
            if timing.shares.keys().isdisjoint(capped)
        ]
        self._update_efficiency(timings)
        timings = self._relative_to_healthy_paths(timings)
        best_shares: dict[int, float] = {}
        for timing in timings:
            for cable, share in timing.shares.items():
                best_shares[cable] = max(share, best_shares.get(cable, 0))

        slow_cables = self._track_cables_of_slow_paths(timings, best_shares, now)
        for cable in sorted(best_shares.keys() & self.tracked.keys()):
            if cable in slow_cables:
                self.tracked[cable].record_slow_probe(best_shares[cable], now)
            else:
                self._record_quick_probe(cable, best_shares[cable])
        for cable in self._being_probed - best_shares.keys():  # no path through it can be judged
            self.tracked.pop(cable, None)
        self._being_probed = set()
        self._untrack_cables_explained_by_others(with_symptoms)

    def _update_efficiency(self, timings: list[PathTiming]) -> None:
        """Take the upper quartile of the paths without a tracked cable as healthy, kind by kind."""
        speeds_by_kind: dict[int, list[float]] = {}
        for timing in timings:
            if timing.shares.keys().isdisjoint(self.tracked):
                speeds_by_kind.setdefault(timing.kind, []).append(timing.speed)
        for kind, speeds in speeds_by_kind.items():
            self._efficiency[kind] = min(sorted(speeds)[3 * len(speeds) // 4], 1)

    def _relative_to_healthy_paths(self, timings: list[PathTiming]) -> list[PathTiming]:
        """Rescale the timings, so that a healthy path has a speed of 1."""
        rescaled = []
        for timing in timings:
            efficiency = self._efficiency.get(timing.kind, 1)
            if efficiency >= _MIN_PLAUSIBLE_EFFICIENCY:
                shares = {cable: share / efficiency for cable, share in timing.shares.items()}
                rescaled.append(PathTiming(timing.kind, timing.speed / efficiency, shares))
        return rescaled

    def _track_cables_of_slow_paths(
        self, timings: list[PathTiming], best_shares: dict[int, float], now: float
    ) -> set[int]:
        """Track and return the cables that may be the cause of a slow path."""
        already_tracked = set(self.tracked)
        confirmed = self.shares.keys()
        slow_cables = set()
        for timing in timings:
            if timing.speed >= _SLOW_THRESHOLD:
                continue
            path = timing.shares.keys()
            # A cable that was slow before explains the path, so the path's other cables are spared.
            candidates = (path & confirmed) or (path & already_tracked) or path
            for cable in candidates:
                # A cable that did better on another path is not what limits this path.
                limit = min(_SLOW_THRESHOLD, timing.shares[cable] * _SHARE_TOLERANCE)
                if best_shares[cable] < limit:
                    if cable not in self.tracked:
                        self.tracked[cable] = TrackedCable(timing.kind, now, set(path))
                    self.tracked[cable].common_cables.intersection_update(path)
                    slow_cables.add(cable)
        return slow_cables

    def _record_quick_probe(self, cable: int, share: float) -> None:
        """Handle a tracked cable that delivered `share`, and that slowed down none of its paths."""
        state = self.tracked[cable]
        if state.is_confirmed and share < min(_SLOW_THRESHOLD, state.share * _SHARE_TOLERANCE):
            # The path's other cables are too narrow to show whether this one has recovered.
            state.calls_until_probe = _MAX_PROBE_INTERVAL
            return
        state.num_quick_probes += 1
        state.calls_until_probe = 0
        if not state.is_reported or state.num_quick_probes >= _QUICK_PROBES_TO_RECOVER:
            del self.tracked[cable]

    def _untrack_cables_explained_by_others(self, with_symptoms: Collection[int]) -> None:
        """Untrack each confirmed cable that was only ever slow on paths with a likelier cause.

        Cables that are equally likely to be the cause all stay tracked.
        """

        def is_likelier_cause(other: int, cable: int) -> bool:
            if cable not in self.tracked[other].common_cables:  # `other` was slow without it
                return True
            if (other in with_symptoms) != (cable in with_symptoms):
                return other in with_symptoms
            # On a shared path, the bottleneck is the cable that runs closest to its nominal rate.
            return self.tracked[other].share > self.tracked[cable].share * _SHARE_TOLERANCE

        for cable in sorted(self.shares):
            others = self.indistinguishable_from(cable) & self.shares.keys()
            if any(is_likelier_cause(other, cable) for other in others):
                del self.tracked[cable]
