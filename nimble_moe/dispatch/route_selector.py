"""Picks each dispatch's route and number of chunks, and says which calls gather all counts.

It moves only on numbers that every rank of the group has, so all ranks pick alike.
"""

from typing import NamedTuple

from nimble_moe.group.route_tuner import RouteTuner, Shape, Tuning, size_class
from nimble_moe.planning.token_costs import Prediction
from nimble_moe.planning.token_memory import TokenVolume
from nimble_moe.planning.token_planner import Candidate, TokenPlanner, TokenTraffic
from nimble_moe.planning.token_split import ONE_HOP, PLANNER, RAILS, SOURCE_RAIL, WINDOWS

# Calls between two that gather all counts. It is odd, so that a model's layers take turns.
FEWEST_CALLS_APART = 127
_FEW_DUPLICATES = 0.9  # of the stock path's rows


class Selection(NamedTuple):
    candidate: Candidate
    chunks: int  # more than the candidate's, if memory needs that
    tuning: Tuning
    routes: list[str]
    comparable: bool  # its time says how quick the candidate is


class RouteSelector:
    """One for all layers of a group."""

    def __init__(self, planner: TokenPlanner, tuner: RouteTuner) -> None:
        self.planner, self._tuner = planner, tuner
        self._period = max(planner.fabric.size | 1, FEWEST_CALLS_APART)
        self._calls = self._wanted_until = 0
        self._requests: dict[
            Shape, tuple[bool, int]
        ] = {}  # whether a shape asked, and for how long
        self._last = Candidate(ONE_HOP, 1)
        self._observed, self._previews = 0, dict[Shape, Candidate]()

    @property
    def wants_all_counts(self) -> bool:
        """For the next call. The first of a trial does, and one in each period for the metrics."""
        if self.planner.config.routes == "planner":  # no other route may stand in
            return True
        return self._calls % self._period == 0 or self._calls < self._wanted_until

    def select(self, traffic: TokenTraffic, has_all_counts: bool) -> Selection:
        tuning, routes = self._tuning(traffic)
        starts = tuning.is_due and has_all_counts
        if starts:
            self._tuner.start(tuning, self._predict_all(traffic, tuning, routes))
        candidate, self._calls = tuning.candidate, self._calls + 1
        needs_all = candidate is None or candidate.route == PLANNER
        self._ask_for_all_counts(tuning, needs_all, has_all_counts)
        comparable = not starts  # ranking the candidates has held this call up
        if candidate is None or (needs_all and not has_all_counts):
            candidate, comparable = self._stand_in(routes), False
        self._last = candidate
        chunks = max(candidate.chunks, traffic.fewest_chunks(candidate.route))
        return Selection(candidate, chunks, tuning, routes, comparable)

    def preview(self, traffic: TokenTraffic) -> Selection:
        """The cost model's choice for a dispatch that is only observed, from all of its counts."""
        tuning, routes = self._tuning(traffic)
        self._observed += 1
        if tuning.shape not in self._previews or self._observed % self._period == 0:
            self._previews[tuning.shape] = traffic.candidates(routes)[0]
        candidate = self._previews[tuning.shape]
        if candidate.route == PLANNER:
            traffic.load(PLANNER)  # the planner has a memory, so all ranks plan, and not only some
        return Selection(candidate, candidate.chunks, tuning, routes, False)

    def predict(self, selection: Selection, traffic: TokenTraffic, has_all_counts: bool) -> float:
        """The seconds of a comparable dispatch. Call it when the rows are on their way."""
        candidate, _, tuning, routes, _ = selection
        if not has_all_counts:
            now, then = (
                _work(each, candidate.route) for each in (traffic.volume, tuning.reference)
            )
            host = self.planner.costs.round_seconds * candidate.chunks
            return host + max(tuning.predicted[candidate].there - host, 0) * now / then
        if self._calls % self._period == 1 and tuning.on_trial is None:
            tuning.review(self._predict_all(traffic, tuning, routes))
        return traffic.predict(candidate).there

    def _ask_for_all_counts(self, tuning: Tuning, needed: bool, had_them: bool) -> None:
        """For a shape's next call. Other shapes' calls may come first, so ask for enough calls."""
        asked, calls = self._requests.get(tuning.shape, (False, 1))
        if asked and not had_them:
            calls = min(2 * calls, self._period)
        asks = needed or tuning.is_due
        self._requests[tuning.shape] = asks, calls
        if asks:
            self._wanted_until = max(self._wanted_until, self._calls + calls)

    def _tuning(self, traffic: TokenTraffic) -> tuple[Tuning, list[str]]:
        routes, row_bytes = traffic.routes(), traffic.row_bytes
        size = size_class(traffic.volume.copies * row_bytes[1] // self.planner.fabric.size)
        return self._tuner.tuning(Shape("dispatches", size, (row_bytes, *routes))), routes

    def _predict_all(
        self, traffic: TokenTraffic, tuning: Tuning, routes: list[str]
    ) -> dict[Candidate, Prediction]:
        candidates = traffic.candidates(routes) + ([tuning.winner] if tuning.winner else [])
        tuning.reference, tuning.no_gain = traffic.volume, ""
        config = self.planner.config
        if ONE_HOP in routes and config.routes == "planned" and self.planner.fabric.size > 1:
            stock = traffic.volume.copies * (1 - 1 / self.planner.fabric.size)
            if traffic.load(ONE_HOP).sent.sum() >= _FEW_DUPLICATES * stock:
                tuning.no_gain = "there are few duplicate rows to remove, and no relay is quicker"
        return {each: traffic.predict(each) for each in candidates}

    def _stand_in(self, routes: list[str]) -> Candidate:
        """For a call whose own candidate needs counts that it did not gather."""
        if self._last.route in routes and self._last.route != PLANNER:
            return self._last
        route = next((each for each in (RAILS, SOURCE_RAIL) if each in routes), routes[0])
        return Candidate(route, self._last.chunks if len(routes) > 1 else 1)


def _work(volume: TokenVolume, route: str) -> int:
    """Rows to which the time of a route is about proportional."""
    if route in (RAILS, SOURCE_RAIL, PLANNER, WINDOWS) and volume.to_node:
        return max(volume.from_node, volume.to_node)
    return max(volume.from_gpu, volume.to_gpu, 1)
