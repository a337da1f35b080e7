"""Selects each dispatch's route and number of chunks, and which calls gather all counts.

The group's RouteTuner times candidates in trials, and keeps a winner for each shape of call. This
module gives it the cost model's predictions. Those need all counts, which an ordinary call does
not gather. A call's shape is known only after its gather, so a shape that needs all counts requests
them for the next calls, and takes a fallback route until it gets them.

Every decision depends only on numbers that all ranks have, so all ranks select alike.
"""

from typing import NamedTuple

from nimble_moe.group.route_tuner import CallShape, RouteTuner, Tuning, size_class
from nimble_moe.planning.route_names import ONE_HOP, PLANNER, RAILS, SOURCE_RAIL, WINDOWS
from nimble_moe.planning.token_costs import PredictedTimes
from nimble_moe.planning.token_memory import TokenVolume
from nimble_moe.planning.token_planner import Candidate, TokenPlanner, TokenTraffic

# One call in each period gathers all counts. The period is odd, so that it falls on each of a
# model's layers in turn.
_MIN_PERIOD = 127
# If one hop still sends this share of the stock path's rows, there are few duplicates to remove.
_FEW_DUPLICATES = 0.9


class Selection(NamedTuple):
    """The route that one call takes."""

    candidate: Candidate
    chunks: int  # the candidate's chunks, or more if the memory budget requires that
    tuning: Tuning  # the tuner's state for this call's shape
    routes: list[str]  # all routes that the call was allowed to take
    is_comparable: bool  # the call's duration is a fair sample of the candidate's speed


class RouteSelector:
    """Selects the routes of all layers that share a DispatchContext. It does not communicate."""

    def __init__(self, planner: TokenPlanner, tuner: RouteTuner) -> None:
        self._planner = planner
        self._tuner = tuner
        self._period = max(planner.fabric.size | 1, _MIN_PERIOD)
        self._num_calls = 0
        self._gather_all_until = 0  # calls with a lower number gather all counts
        # For each shape: whether its last call requested all counts, and for how many calls.
        self._requests: dict[CallShape, tuple[bool, int]] = {}
        self._last_candidate = Candidate(ONE_HOP, 1)
        self._num_previews = 0
        self._previews: dict[CallShape, Candidate] = {}

    @property
    def wants_all_counts(self) -> bool:
        """Whether the next call must gather all counts: on request, and once in each period."""
        if self._planner.config.routes == "planner":  # the setting allows no fallback route
            return True
        return self._num_calls % self._period == 0 or self._num_calls < self._gather_all_until

    def select(self, traffic: TokenTraffic, has_all_counts: bool) -> Selection:
        """Select the route of a call whose counts have been gathered, and start a trial if due."""
        tuning, routes = self._tuning_for(traffic)
        starts_trial = tuning.is_due and has_all_counts
        if starts_trial:
            self._tuner.start(tuning, self._predict_candidates(traffic, tuning, routes))
        self._num_calls += 1
        candidate = tuning.candidate
        needs_all_counts = candidate is None or candidate.route == PLANNER
        self._update_request(tuning, needs_all_counts, has_all_counts)
        is_comparable = not starts_trial  # ranking the candidates has delayed such a call
        if candidate is None or (needs_all_counts and not has_all_counts):
            candidate = self._fallback(routes)
            is_comparable = False
        self._last_candidate = candidate
        chunks = max(candidate.chunks, traffic.min_chunks(candidate.route))
        return Selection(candidate, chunks, tuning, routes, is_comparable)

    def preview(self, traffic: TokenTraffic) -> Selection:
        """Return the cost model's choice for a call that is only observed. It needs all counts."""
        tuning, routes = self._tuning_for(traffic)
        self._num_previews += 1
        if tuning.shape not in self._previews or self._num_previews % self._period == 0:
            self._previews[tuning.shape] = traffic.candidates(routes)[0]
        candidate = self._previews[tuning.shape]
        if candidate.route == PLANNER:
            # Each plan depends on the last one, so all ranks must plan, and not just those that
            # go on to take a snapshot.
            traffic.load(PLANNER)
        return Selection(candidate, candidate.chunks, tuning, routes, is_comparable=False)

    def predict_seconds(
        self, selection: Selection, traffic: TokenTraffic, has_all_counts: bool
    ) -> float:
        """Predict the duration of a comparable dispatch. Call it once the rows are on their way.

        Once in each period, it also renews the tuner's predictions for all candidates.
        """
        candidate, tuning = selection.candidate, selection.tuning
        if not has_all_counts:  # scale the last prediction by the change in traffic
            rows = _bottleneck_rows(traffic.volume, candidate.route)
            reference_rows = _bottleneck_rows(tuning.reference, candidate.route)
            host_seconds = self._planner.costs.round_seconds * candidate.chunks
            link_seconds = max(tuning.predicted[candidate].dispatch_seconds - host_seconds, 0)
            return host_seconds + link_seconds * rows / reference_rows
        is_periodic_call = self._num_calls % self._period == 1  # `select` has counted this call
        if is_periodic_call and tuning.on_trial is None:
            tuning.review(self._predict_candidates(traffic, tuning, selection.routes))
        return traffic.predict(candidate).dispatch_seconds

    def _update_request(self, tuning: Tuning, needs_all_counts: bool, has_all_counts: bool) -> None:
        """Request all counts for this shape's next call, if that call will need them.

        Calls of other shapes may come first. So if a request ran out before it reached the shape,
        the next request covers twice as many calls.
        """
        had_requested, num_calls = self._requests.get(tuning.shape, (False, 1))
        if had_requested and not has_all_counts:
            num_calls = min(2 * num_calls, self._period)
        is_requesting = needs_all_counts or tuning.is_due
        self._requests[tuning.shape] = is_requesting, num_calls
        if is_requesting:
            self._gather_all_until = max(self._gather_all_until, self._num_calls + num_calls)

    def _tuning_for(self, traffic: TokenTraffic) -> tuple[Tuning, list[str]]:
        """Return the tuner's state for a call's shape, and the routes that the call may take."""
        routes, row_bytes = traffic.routes(), traffic.row_bytes
        bytes_per_rank = traffic.volume.copies * row_bytes.token // self._planner.fabric.size
        shape = CallShape("dispatches", size_class(bytes_per_rank), (row_bytes, *routes))
        return self._tuner.tuning(shape), routes

    def _predict_candidates(
        self, traffic: TokenTraffic, tuning: Tuning, routes: list[str]
    ) -> dict[Candidate, PredictedTimes]:
        """Predict all candidates and the last winner, and make this call the tuning's reference."""
        candidates = traffic.candidates(routes) + ([tuning.winner] if tuning.winner else [])
        tuning.reference = traffic.volume
        tuning.no_gain_reason = ""
        num_ranks = self._planner.fabric.size
        if ONE_HOP in routes and self._planner.config.routes == "planned" and num_ranks > 1:
            stock_rows = traffic.volume.copies * (1 - 1 / num_ranks)
            if traffic.load(ONE_HOP).sent.sum() >= _FEW_DUPLICATES * stock_rows:
                tuning.no_gain_reason = (
                    "there are few duplicate rows to remove, and no relay is quicker"
                )
        return {each: traffic.predict(each) for each in candidates}

    def _fallback(self, routes: list[str]) -> Candidate:
        """Choose a candidate that needs no more than the counts of an ordinary call."""
        last = self._last_candidate
        if last.route in routes and last.route != PLANNER:
            return last
        route = next((each for each in (RAILS, SOURCE_RAIL) if each in routes), routes[0])
        return Candidate(route, last.chunks if len(routes) > 1 else 1)


def _bottleneck_rows(volume: TokenVolume, route: str) -> int:
    """Return the rows of the busiest node or GPU, to which a route's time is about proportional."""
    if route in (RAILS, SOURCE_RAIL, PLANNER, WINDOWS) and volume.max_to_node:
        return max(volume.max_from_node, volume.max_to_node)
    return max(volume.max_from_gpu, volume.max_to_gpu, 1)
