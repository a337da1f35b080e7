"""Times the likely routes and chunk counts on the user's machine, and keeps the quickest.

The cost model proposes *candidates*: a route with a number of chunks. In a *trial*, the model's
favourite takes a few of the job's calls, and then so does each other candidate that might be
quicker. Traffic differs from call to call, so a call is scored by its *ratio*: its measured time
divided by its predicted time.

Times reach the tuner through the count gather, as the slowest rank's time. So every rank holds the
same state and makes the same choice. Dispatches and the drop-in all-to-all both use this tuner.
"""

from collections.abc import Hashable
from statistics import median
from typing import Any, NamedTuple

from nimble_moe.group.log_once import LogOnce
from nimble_moe.planning.route_names import ONE_HOP, ROUTES
from nimble_moe.planning.token_costs import PredictedTimes
from nimble_moe.planning.token_planner import Candidate
from nimble_moe.telemetry.group_stats import GroupStats
from nimble_moe.topology.rates import format_bytes

# Within a trial.
CALLS_PER_CANDIDATE = 3  # their median ignores the slow call in which NCCL first connects
_WIN_MARGIN = 1.03  # a candidate must be quicker by this factor to replace the first one timed
_CLOSE_ENOUGH = 1.15  # another route is timed unless it is predicted to be slower by this factor
_IMPLAUSIBLE_RATIO = 0.5  # a lower ratio means that the topology does not describe these links

# Between trials.
MIN_CALLS_BETWEEN_TRIALS = 200
_MAX_CALLS_BETWEEN_TRIALS = 10_000
_TRIAL_TIME_SHARE = 0.005  # of the time, which routine trials may lose on slower routes

# A trial comes early if the winner's ratio is off its usual value by _DRIFT_FACTOR in _DRIFT_CALLS
# calls in a row, or if _LOST_REVIEWS reviews in a row predict that another candidate is quicker.
_DRIFT_FACTOR = 1.5
_DRIFT_CALLS = 5
_LOST_REVIEWS = 3


class CallShape(NamedTuple):
    """A class of calls that are alike enough to share a winner.

    Attributes:
        kind: "dispatches" or "all-to-alls".
        size: The calls' `size_class`.
        details: Whatever else must be equal, such as the width of a row.
    """

    kind: str
    size: int
    details: Hashable = None

    def __str__(self) -> str:
        low, high = format_bytes(4**self.size), format_bytes(4 ** (self.size + 1))
        return f"{self.kind} of {low} to {high} a rank"


def size_class(bytes_per_rank: int) -> int:
    """Return log4 of a call's bytes for each rank, rounded down. A class spans a factor of four."""
    return (max(bytes_per_rank, 1).bit_length() - 1) // 2


class Tuning:
    """The trials and the winner for one shape of call.

    For each call, the caller uses `start` if a trial `is_due`, and then takes `candidate`.

    Args:
        shape: The calls that it tunes.
        runs_trials: If False, nothing is timed, and the cost model's favourite always wins.

    Attributes:
        winner: The winner of the last trial, or None before the first has ended.
        on_trial: The candidate that is being timed, or None between trials.
        predicted: Each candidate's predicted time for one recent call.
        reference: Set and read only by the caller, to describe that call.
        no_gain_reason: Set by the caller: why one hop would be no quicker than the stock path, or
            "". It is logged if one hop wins.
    """

    def __init__(self, shape: CallShape, runs_trials: bool) -> None:
        self.shape = shape
        self.winner: Candidate | None = None
        self.on_trial: Candidate | None = None
        self.predicted: dict[Candidate, PredictedTimes] = {}
        self.reference: Any = None
        self.no_gain_reason = ""
        self._runs_trials = runs_trials
        self._ratios: dict[Candidate, list[float]] = {}  # of the last trial, in the order timed
        self._try_every_route = False  # as routine trials do, whatever the predictions say
        self._calls_until_trial = 0
        self._calls_since_trial = 0
        self._min_calls_before_early_trial = 8
        self._num_drifting_calls = 0
        self._num_lost_reviews = 0

    @property
    def is_due(self) -> bool:
        """Whether a trial should be started."""
        return self.on_trial is None and self._calls_until_trial <= 0

    @property
    def candidate(self) -> Candidate | None:
        """The candidate that the next call should take, or None before the first trial."""
        return self.on_trial or self.winner

    @property
    def favourite(self) -> Candidate:
        """The candidate that the cost model predicts to be the quickest."""
        return min(self.predicted, key=lambda candidate: self.predicted[candidate].total)

    def start(self, predicted: dict[Candidate, PredictedTimes]) -> None:
        """Begin a trial.

        Args:
            predicted: The candidates and their predicted times. They must include `winner`.
        """
        self.predicted = predicted
        self._calls_until_trial = _MAX_CALLS_BETWEEN_TRIALS
        if not self._runs_trials:
            self.winner = self.favourite
            return
        self.on_trial = self.winner or self.favourite
        self._ratios = {self.on_trial: []}

    def review(self, predicted: dict[Candidate, PredictedTimes]) -> None:
        """Take new predictions between trials. If they keep favouring another, a trial comes early.

        Args:
            predicted: The candidates and their predicted times. They must include `winner`.
        """
        self.predicted = predicted
        if not self._runs_trials or self.winner is None:
            self.winner = self.favourite
            return
        # Each prediction is corrected by its route's ratio, or by the winner's if it has none.
        winner_ratio = median(self._ratios[self.winner])
        route_ratios = {timed.route: median(ratios) for timed, ratios in self._ratios.items()}
        route_ratios[self.winner.route] = winner_ratio
        best_seconds = min(
            route_ratios.get(candidate.route, winner_ratio) * prediction.total
            for candidate, prediction in predicted.items()
        )
        is_lost = _CLOSE_ENOUGH * best_seconds < winner_ratio * predicted[self.winner].total
        self._num_lost_reviews = self._num_lost_reviews + 1 if is_lost else 0
        if self._num_lost_reviews >= _LOST_REVIEWS:
            self._request_early_trial()

    def record(self, candidate: Candidate, ratio: float) -> bool:
        """Take one call's result.

        Args:
            candidate: The candidate that the call took. Times arrive a call or two late, so it may
                no longer be the current one.
            ratio: The call's measured time divided by its predicted time.

        Returns:
            Whether this result ended a trial.
        """
        if self.on_trial is None:
            if self._runs_trials and candidate == self.winner:
                self._watch_for_drift(candidate, ratio)
            return False
        if candidate != self.on_trial:
            return False
        self._ratios[candidate].append(ratio)
        if len(self._ratios[candidate]) < CALLS_PER_CANDIDATE:
            return False
        self.on_trial = self._next_candidate()
        if self.on_trial is None:
            self._end_trial()
            return True
        self._ratios[self.on_trial] = []
        return False

    def count_calls(self, num_calls: int) -> None:
        """Bring the next trial nearer by that number of calls."""
        self._calls_until_trial -= num_calls
        self._calls_since_trial += num_calls

    def measured_seconds(self) -> dict[Candidate, float]:
        """Return the last trial's one-way times, scaled to the same traffic, the winner's first."""
        ranked = sorted(self._ratios, key=lambda timed: (timed != self.winner, self._score(timed)))
        return {
            timed: median(self._ratios[timed]) * self.predicted[timed].dispatch_seconds
            for timed in ranked
        }

    def _score(self, candidate: Candidate) -> float:
        """Return a timed candidate's seconds for a round trip of the predicted call's traffic."""
        return median(self._ratios[candidate]) * self.predicted[candidate].total

    def _leader(self) -> Candidate:
        """Return the candidate that was timed first, unless another is clearly quicker."""
        first = next(iter(self._ratios))
        best = min(self._ratios, key=self._score)
        return best if _WIN_MARGIN * self._score(best) < self._score(first) else first

    def _next_candidate(self) -> Candidate | None:
        """Pick what to time next: each likely route, and then the leader's other chunk counts."""
        leader = self._leader()
        leader_ratio = median(self._ratios[leader])
        leader_seconds = self._score(leader)
        # The model assumes that links deliver their full rate, so it seldom predicts too long a
        # time. A prediction is therefore a lower bound, unless the leader has beaten its own.
        at_best = {
            candidate: min(leader_ratio, 1) * prediction.total
            for candidate, prediction in self.predicted.items()
        }
        untimed = sorted(
            at_best.keys() - self._ratios.keys(),
            key=lambda candidate: (at_best[candidate], candidate),
        )

        timed_routes = {timed.route for timed in self._ratios}
        try_every_route = self._try_every_route or leader_ratio < _IMPLAUSIBLE_RATIO
        for candidate in untimed:
            is_close = at_best[candidate] < _CLOSE_ENOUGH * leader_seconds
            if candidate.route not in timed_routes and (try_every_route or is_close):
                return candidate

        other_chunk_counts = [
            candidate
            for candidate in untimed
            if candidate.route == leader.route
            and _WIN_MARGIN * at_best[candidate] < leader_seconds
            and not self._lies_beyond_a_slower_chunk_count(candidate)
        ]
        if leader_ratio > 1:  # costs that the model misses are mostly per round, so try fewer first
            other_chunk_counts.sort(key=lambda candidate: candidate.chunks)
        return other_chunk_counts[0] if other_chunk_counts else None

    def _lies_beyond_a_slower_chunk_count(self, candidate: Candidate) -> bool:
        """Return whether a slower chunk count lies between the candidate's and the best so far.

        With more chunks a route's time first falls and then rises, so such a candidate cannot win.
        """
        same_route = [timed for timed in self._ratios if timed.route == candidate.route]
        best = min(same_route, key=self._score)
        low, high = sorted((best.chunks, candidate.chunks))
        return any(low < timed.chunks < high for timed in same_route)

    def _end_trial(self) -> None:
        """Declare the winner, and schedule a routine trial late enough that it costs little."""
        self.winner = self._leader()
        winner_seconds = self._score(self.winner)
        # Each route's time: as measured if it was timed, and otherwise its best prediction.
        slowest_first = sorted(self.predicted.items(), key=lambda item: -item[1].total)
        route_seconds = {candidate.route: cost.total for candidate, cost in slowest_first}
        route_seconds |= {timed.route: self._score(timed) for timed in self._ratios}
        # What a trial of every route would lose, in units of one call by the winner.
        calls_lost = CALLS_PER_CANDIDATE * sum(
            max(seconds / winner_seconds - 1, 0) for seconds in route_seconds.values()
        )
        interval = max(calls_lost / _TRIAL_TIME_SHARE, MIN_CALLS_BETWEEN_TRIALS)
        self._calls_until_trial = int(min(interval, _MAX_CALLS_BETWEEN_TRIALS))
        self._calls_since_trial = 0
        self._try_every_route = True
        self._num_drifting_calls = 0
        self._num_lost_reviews = 0

    def _watch_for_drift(self, winner: Candidate, ratio: float) -> None:
        """Count a call between trials, and ask for a trial if the winner's times have changed."""
        usual = median(self._ratios[winner])
        is_usual = usual / _DRIFT_FACTOR < ratio < usual * _DRIFT_FACTOR
        self._num_drifting_calls = 0 if is_usual else self._num_drifting_calls + 1
        self.count_calls(1)
        if self._num_drifting_calls >= _DRIFT_CALLS:
            self._request_early_trial()

    def _request_early_trial(self) -> None:
        """Make a trial due now, unless the last one was too recent.

        Each early trial doubles the wait before the next, so noise cannot keep trials going.
        """
        min_calls = self._min_calls_before_early_trial
        if self._calls_until_trial > 0 and self._calls_since_trial >= min_calls:
            self._calls_until_trial = 0
            self._try_every_route = False
            self._min_calls_before_early_trial = min(2 * min_calls, _MAX_CALLS_BETWEEN_TRIALS)


class RouteTuner:
    """Holds a group's Tuning for each shape of call, and logs and reports their results.

    Args:
        runs_trials: If False, nothing is timed, and the cost model's favourite always wins.
        stats: Gets the chosen routes and their measured times.
        log_once: Logs the winners.
    """

    def __init__(self, runs_trials: bool, stats: GroupStats, log_once: LogOnce) -> None:
        self.runs_trials = runs_trials
        self._stats = stats
        self._log_once = log_once
        self._tunings: dict[CallShape, Tuning] = {}

    def tuning(self, shape: CallShape) -> Tuning:
        """Return the tuning for a shape of call. A new one is due for its first trial."""
        if shape not in self._tunings:
            self._tunings[shape] = Tuning(shape, self.runs_trials)
        return self._tunings[shape]

    def start(self, tuning: Tuning, predicted: dict[Candidate, PredictedTimes]) -> None:
        """Call `Tuning.start`. Without trials that settles the winner, so warn now of no gain."""
        tuning.start(predicted)
        if not self.runs_trials:
            self._warn_if_no_gain(tuning)

    def record(
        self, tuning: Tuning, candidate: Candidate, predicted: float, measured: float
    ) -> None:
        """Take one call's predicted and measured seconds, and report a trial that they end."""
        if tuning.record(candidate, measured / predicted):
            self._report_trial(tuning)

    def count_untimed_calls(self, num_calls: int) -> None:
        """Bring all next trials nearer, for calls that will not gather and so cannot be timed."""
        for tuning in self._tunings.values():
            tuning.count_calls(num_calls)

    def reset(self) -> None:
        """Drop all winners, because the links' rates have changed."""
        self._tunings = {}

    def record_choice(self, route: str, chunks: int) -> None:
        """Put the route and the number of chunks that a call took into the metrics."""
        self._stats.route = ROUTES.index(route), chunks

    def _report_trial(self, tuning: Tuning) -> None:
        seconds = tuning.measured_seconds()
        winner = next(iter(seconds))
        # In reverse, so that the best time of each route overwrites its other times.
        self._stats.route_seconds = {timed.route: seconds[timed] for timed in reversed(seconds)}
        self._stats.health.fell_back = winner.route == ONE_HOP and tuning.favourite.route != ONE_HOP
        listed = "; ".join(f"{timed}, {1e3 * value:.2f} ms" for timed, value in seconds.items())
        self._log_once.warn_once(
            f"{tuning.shape} take the route '{winner.route}'. Measured: {listed}.",
            about=f"{tuning.shape} by {winner.route}",
        )
        self._warn_if_no_gain(tuning)

    def _warn_if_no_gain(self, tuning: Tuning) -> None:
        if tuning.winner is not None and tuning.winner.route == ONE_HOP and tuning.no_gain_reason:
            self._log_once.warn_no_gain(tuning.shape.kind, tuning.no_gain_reason)
