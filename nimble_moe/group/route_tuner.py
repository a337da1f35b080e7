"""Times the likely routes and chunk counts on the user's machine, and keeps the quickest.

The cost model proposes candidates. In a *trial*, its favourite takes a few calls, and then each
rival that might be quicker takes a few. Traffic differs from call to call, so a call counts as its
measured time over its predicted one. Times reach the tuner through the count gather, as the slowest
rank's, so every rank holds the same state and makes the same choice. Tokens and the drop-in
all-to-all both use it.
"""

from collections.abc import Hashable
from statistics import median
from typing import Any, NamedTuple

from nimble_moe.group.log_once import LogOnce
from nimble_moe.planning.token_costs import Prediction
from nimble_moe.planning.token_planner import Candidate
from nimble_moe.planning.token_split import ONE_HOP, ROUTES
from nimble_moe.telemetry.group_stats import GroupStats
from nimble_moe.topology.rates import format_bytes

SAMPLES = 3  # for each candidate. Their median forgives the call in which NCCL first connects.
FEWEST_CALLS_APART, _MOST_CALLS_APART = 200, 10_000  # of two trials that nothing prompted
_SHARE_OF_TIME = 0.005  # that those may lose
_MARGIN = 1.03  # by which a rival must be quicker
_CLOSE = 1.15  # another route is timed even if it is predicted to be so much slower
_TOO_QUICK = 0.5  # of the predicted time: the topology does not describe these links
_DRIFT, _DRIFTING_CALLS = 1.5, 5  # so many calls in a row, so far off the winner's usual time
_OUTRANKED_REVIEWS = 3


class Shape(NamedTuple):
    """Calls that share a winner."""

    calls: str  # "dispatches" or "all-to-alls"
    size: int  # from `size_class`
    details: Hashable = None

    def __str__(self) -> str:
        low, high = format_bytes(4**self.size), format_bytes(4 ** (self.size + 1))
        return f"{self.calls} of {low} to {high} a rank"


def size_class(bytes_per_rank: int) -> int:
    return (max(bytes_per_rank, 1).bit_length() - 1) // 2


class Tuning:
    """The trials of one shape."""

    def __init__(self, shape: Shape, measures: bool) -> None:
        self.shape, self._measures = shape, measures
        self.winner: Candidate | None = None
        self.on_trial: Candidate | None = None
        self.predicted: dict[Candidate, Prediction] = {}  # for one recent call
        self.reference: Any = None  # the caller's, about that call
        self.no_gain = ""  # the caller's: why one hop would gain nothing over the stock path
        self._ratios: dict[Candidate, list[float]] = {}
        self._calls_left, self._calls_since, self._patience = 0, 0, 8
        self._drifting = self._outranked = 0
        self._try_every_route = False

    @property
    def is_due(self) -> bool:
        """Whether `start` should be called."""
        return self.on_trial is None and self._calls_left <= 0

    @property
    def candidate(self) -> Candidate | None:
        """The one for the next call."""
        return self.on_trial or self.winner

    @property
    def favourite(self) -> Candidate:
        """The cost model's."""
        return min(self.predicted, key=lambda each: self.predicted[each].total)

    def start(self, predicted: dict[Candidate, Prediction]) -> None:
        """Begin a trial of these candidates, among which is the last winner if there is one."""
        self.predicted, self._calls_left = predicted, _MOST_CALLS_APART
        if not self._measures:
            self.winner = self.favourite
            return
        self.on_trial = self.winner or self.favourite
        self._ratios = {self.on_trial: []}

    def review(self, predicted: dict[Candidate, Prediction]) -> None:
        """Take newer predictions between trials. If the traffic has changed, a trial follows."""
        self.predicted = predicted
        if not self._measures or self.winner is None:
            self.winner = self.favourite
            return
        usual = {each.route: median(ratios) for each, ratios in self._ratios.items()}
        ours = usual[self.winner.route] = median(self._ratios[self.winner])
        least = min(usual.get(c.route, ours) * each.total for c, each in predicted.items())
        outranked = _CLOSE * least < ours * predicted[self.winner].total
        self._outranked = self._outranked + 1 if outranked else 0
        if self._outranked >= _OUTRANKED_REVIEWS:
            self._hasten()

    def record(self, candidate: Candidate, ratio: float) -> bool:
        """Take one call's measured time over its predicted one. Says whether a trial has ended."""
        if self.on_trial is None:
            if self._measures and candidate == self.winner:
                usual = median(self._ratios[candidate])
                self._drifting = (
                    0 if usual / _DRIFT < ratio < usual * _DRIFT else self._drifting + 1
                )
                self.skipped(1)
                if self._drifting >= _DRIFTING_CALLS:
                    self._hasten()
            return False
        if candidate != self.on_trial:
            return False
        self._ratios[candidate].append(ratio)
        if len(self._ratios[candidate]) < SAMPLES:
            return False
        self.on_trial = self._next_rival()
        if self.on_trial is None:
            self._conclude()
        else:
            self._ratios[self.on_trial] = []
        return self.on_trial is None

    def skipped(self, calls: int) -> None:
        """Calls that were not timed bring the next trial nearer too."""
        self._calls_left, self._calls_since = self._calls_left - calls, self._calls_since + calls

    def seconds(self) -> dict[Candidate, float]:
        """The last trial's times one way, scaled to the same traffic. The winner is first."""
        timed = sorted(self._ratios, key=lambda each: (each != self.winner, self._score(each)))
        return {each: median(self._ratios[each]) * self.predicted[each].there for each in timed}

    def _score(self, candidate: Candidate) -> float:
        return median(self._ratios[candidate]) * self.predicted[candidate].total

    def _leader(self) -> Candidate:
        first, best = next(iter(self._ratios)), min(self._ratios, key=self._score)
        return best if _MARGIN * self._score(best) < self._score(first) else first

    def _next_rival(self) -> Candidate | None:
        """Each likely route gets its turn, and then the leading route's other chunk counts."""
        leader, routes = self._leader(), {each.route for each in self._ratios}
        ratio, score = median(self._ratios[leader]), self._score(leader)
        # The model takes links at their full rate, so it seldom predicts too long a time.
        least = {c: min(ratio, 1) * each.total for c, each in self.predicted.items()}
        untimed = sorted(least.keys() - self._ratios.keys(), key=lambda each: (least[each], each))
        regardless = self._try_every_route or ratio < _TOO_QUICK
        for each in untimed:
            if each.route not in routes and (regardless or least[each] < _CLOSE * score):
                return each
        quicker = [
            each
            for each in untimed
            if each.route == leader.route
            and _MARGIN * least[each] < score
            and not self._is_past_a_slower_count(each)
        ]
        if ratio > 1:  # what the model leaves out is mostly paid for each round
            quicker.sort(key=lambda each: each.chunks)
        return next(iter(quicker), None)

    def _is_past_a_slower_count(self, rival: Candidate) -> bool:
        """A route's time falls with its chunks and then rises, so such a rival cannot win."""
        timed = [each for each in self._ratios if each.route == rival.route]
        low, high = sorted((min(timed, key=self._score).chunks, rival.chunks))
        return any(low < each.chunks < high for each in timed)

    def _conclude(self) -> None:
        self.winner = self._leader()
        score, by_route = self._score(self.winner), dict[str, float]()
        for each in sorted(self.predicted, key=lambda each: -self.predicted[each].total):
            by_route[each.route] = self.predicted[each].total
        by_route |= {each.route: self._score(each) for each in self._ratios}
        lost = SAMPLES * sum(max(seconds / score - 1, 0) for seconds in by_route.values())
        apart = min(max(lost / _SHARE_OF_TIME, FEWEST_CALLS_APART), _MOST_CALLS_APART)
        self._calls_left, self._calls_since, self._try_every_route = int(apart), 0, True
        self._drifting = self._outranked = 0

    def _hasten(self) -> None:
        """Hold a trial now. Each doubles the wait for the next, so noise cannot keep them going."""
        if self._calls_left > 0 and self._calls_since >= self._patience:
            self._calls_left, self._try_every_route = 0, False
            self._patience = min(2 * self._patience, _MOST_CALLS_APART)


class RouteTuner:
    """One group's tunings. Unless it `measures`, the cost model's favourite always wins."""

    def __init__(self, measures: bool, stats: GroupStats, log_once: LogOnce) -> None:
        self.measures, self._stats, self._log_once = measures, stats, log_once
        self._tunings: dict[Shape, Tuning] = {}

    def tuning(self, shape: Shape) -> Tuning:
        if shape not in self._tunings:
            self._tunings[shape] = Tuning(shape, self.measures)
        return self._tunings[shape]

    def start(self, tuning: Tuning, predicted: dict[Candidate, Prediction]) -> None:
        """`Tuning.start`. Without trials, that settles the winner at once."""
        tuning.start(predicted)
        if not self.measures:
            self._note_no_gain(tuning)

    def reset(self) -> None:
        """Forget all winners, since the links' rates have changed."""
        self._tunings = {}

    def skipped(self, calls: int) -> None:
        for tuning in self._tunings.values():
            tuning.skipped(calls)

    def record(
        self, tuning: Tuning, candidate: Candidate, predicted: float, measured: float
    ) -> None:
        """Take one call's seconds."""
        if tuning.record(candidate, measured / predicted):
            self._report(tuning)

    def chose(self, route: str, chunks: int) -> None:
        """Enter a call's route in the metrics."""
        self._stats.route = ROUTES.index(route), chunks

    def _report(self, tuning: Tuning) -> None:
        seconds = tuning.seconds()
        winner = next(iter(seconds))
        self._stats.route_seconds = {each.route: seconds[each] for each in reversed(seconds)}
        self._stats.health.fell_back = winner.route == ONE_HOP != tuning.favourite.route
        times = "; ".join(f"{each}, {1e3 * value:.2f} ms" for each, value in seconds.items())
        self._log_once.warn_once(
            f"{tuning.shape} take the route '{winner.route}'. Measured: {times}.",
            about=f"{tuning.shape} by {winner.route}",
        )
        self._note_no_gain(tuning)

    def _note_no_gain(self, tuning: Tuning) -> None:
        if tuning.winner is not None and tuning.winner.route == ONE_HOP and tuning.no_gain:
            self._log_once.cannot_gain(tuning.shape.calls, tuning.no_gain)
