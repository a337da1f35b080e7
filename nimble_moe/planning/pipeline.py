"""The cost model, and the pipeline of rounds that it picks.

A hop that depends on another needs a later round, so a relayed flow travels in chunks, and one
chunk's network hop overlaps the next one's NVLink hop. More rounds shorten the time in which the
pipeline fills and drains, but each costs a launch. So do chunks that start small and end small,
and those are free: the model tries a few rates of growth.
"""

from dataclasses import dataclass

import numpy as np

from nimble_moe.planning.jit import compiled
from nimble_moe.planning.planner import Plan
from nimble_moe.planning.routes import Routes

MOST_ROUNDS = 1024
_GROWTH = (1.0, 1.5, 2.0, 3.0)
_LARGEST_TO_SMALLEST = 12.0


@dataclass(frozen=True)
class Costs:
    """What an exchange costs besides the time on its links."""

    round_seconds: float  # one kernel launch and one collective
    copy_rate: float  # bytes a second into or out of the round buffers
    gather_seconds: float  # the count gather and its host sync

    def plan_seconds(self, uses: int) -> float:
        """The host's time to plan and schedule over routes with this many uses of links."""
        return 400e-6 + 0.2e-6 * uses


# Assumed, not measured: typical launch times, and 80% of an H100's memory bandwidth for a copy.
GPU_COSTS = Costs(round_seconds=50e-6, copy_rate=1.3e12, gather_seconds=100e-6)
# Eight gloo ranks that share two cores.
CPU_COSTS = Costs(round_seconds=2e-3, copy_rate=1e9, gather_seconds=2e-3)


@dataclass(frozen=True, eq=False)
class Pipeline:
    """How much of each flow takes its main hop in each round.

    In `waves`, all routes keep to the same rounds, so that a token's copies travel together.
    Otherwise a route with no hop before or after its main one also uses the first and last rounds.
    """

    weights: np.ndarray  # [rounds]
    lead: int  # 1 if any route in use has a hop before its main one
    tail: int  # 1 if any has a hop after it
    waves: bool
    seconds: float  # predicted: links and launches

    @property
    def rounds(self) -> int:
        return len(self.weights)

    @property
    def largest_chunk(self) -> float:
        """The most of a relayed flow that one round carries, as a share."""
        middle = self.weights[self.lead : self.rounds - self.tail]
        return float(middle.max() / np.cumsum(middle)[-1])


def choose_pipeline(
    plan: Plan, costs: Costs, waves: bool, rounds: int = 0, largest_chunk: float = 1.0
) -> Pipeline:
    """The quickest pipeline with no chunk above `largest_chunk`, or the one of `rounds` rounds."""
    weights, lead, tail, seconds = _search(
        plan.routes,
        plan.shares,
        plan.demand.ravel(),
        plan.fabric.rates,
        costs.round_seconds,
        waves,
        rounds,
        largest_chunk,
    )
    return Pipeline(weights, lead, tail, waves, seconds)


@compiled
def _ramp(rounds: int, lead: int, tail: int, growth: float) -> np.ndarray:
    weights = np.ones(rounds)
    for t in range(rounds):
        steps = min(t if lead else rounds, rounds - 1 - t if tail else rounds)
        for _ in range(steps):
            if weights[t] * growth > _LARGEST_TO_SMALLEST:
                break
            weights[t] *= growth
    return weights


@compiled
def _search(
    routes: Routes,
    shares: np.ndarray,
    demand: np.ndarray,
    rates: np.ndarray,
    round_seconds: float,
    waves: bool,
    forced: int,
    largest_chunk: float,
) -> tuple[np.ndarray, int, int, float]:
    first_route, before, after = routes.first_route, routes.before, routes.after
    first_use, use_link = routes.first_use, routes.use_link
    use_flow, use_stage = routes.use_flow, routes.use_stage
    lead = tail = 0
    for flow in range(len(demand)):
        for route in range(first_route[flow], first_route[flow + 1]):
            if shares[route] * demand[flow] > 0:
                lead, tail = max(lead, before[route]), max(tail, after[route])

    def predict(weights: np.ndarray, middle: float) -> float:
        """Each round lasts as long as its busiest link."""
        last = len(weights) - 1
        # By whether the route sits out the first round, the last round, and by the use's stage.
        busy = np.zeros((2, 2, 3, len(rates)))
        for flow in range(len(demand)):
            if demand[flow] == 0:
                continue
            total = middle
            for route in range(first_route[flow], first_route[flow + 1]):
                if not waves:
                    total += shares[route] * (lead - before[route]) * weights[0]
                    total += shares[route] * (tail - after[route]) * weights[last]
            for route in range(first_route[flow], first_route[flow + 1]):
                if shares[route] > 0:
                    late, early = (lead, tail) if waves else (before[route], after[route])
                    for use in range(first_use[route], first_use[route + 1]):
                        amount = shares[route] * demand[use_flow[use]] / total
                        busy[late, early, use_stage[use] + 1, use_link[use]] += amount
        seconds = 0.0
        for t in range(last + 1):
            longest = 0.0
            for link in range(len(rates)):
                amount = 0.0
                for stage in range(3):
                    main = t + 1 - stage
                    for late in range(2):
                        for early in range(2):
                            if late <= main <= last - early:
                                amount += busy[late, early, stage, link] * weights[main]
                longest = max(longest, amount / rates[link])
            seconds += longest + round_seconds
        return seconds

    best, least = np.ones(1), np.inf
    for growth in _GROWTH:
        rounds, previous = max(forced, lead + tail + 1), np.inf
        while True:
            weights = _ramp(rounds, lead, tail, growth)
            middle = largest = 0.0
            for t in range(lead, rounds - tail):
                middle, largest = middle + weights[t], max(largest, weights[t])
            if largest <= largest_chunk * middle or rounds >= MOST_ROUNDS:
                seconds = predict(weights, middle)
                if seconds < least:
                    best, least = weights, seconds
                if forced or seconds >= previous or rounds >= MOST_ROUNDS:
                    break
                previous = seconds
            rounds = min(rounds + 1 + rounds // 6, MOST_ROUNDS)
        if forced or lead + tail == 0:
            break
    return best, lead, tail, least
