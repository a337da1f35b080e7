"""Picks the number of rounds for an all-to-all of plain bytes, and the size of each chunk.

A hop that depends on another needs a later round, so a relayed flow travels in chunks, and one
chunk's network hop overlaps the next one's NVLink hop. More rounds shorten the time in which the
pipeline fills and drains, but each costs a launch. So do chunks that start small and end small,
and those are free: the model tries a few rates of growth.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nimble_moe.planning.costs import Costs
from nimble_moe.planning.jit import compiled, inner
from nimble_moe.planning.planner import Plan
from nimble_moe.planning.routes import (
    END_WAY,
    STAGES,
    Routes,
    Uses,
    list_uses,
    make_uses,
)

MOST_ROUNDS = 1024
_GROWTH = (1.0, 1.5, 2.0, 3.0)
_LARGEST_TO_SMALLEST = 48.0  # of chunks


@dataclass(frozen=True, eq=False)
class Pipeline:
    """How much of each flow takes its main hop in each round.

    A route with no hop before or after its main one also uses the first and last rounds.
    """

    weights: np.ndarray  # [rounds]
    lead: int  # 1 if any route in use has a hop before its main one
    tail: int  # the most hops that any has after it
    seconds: float  # predicted: links and launches

    @property
    def rounds(self) -> int:
        return len(self.weights)

    @cached_property
    def largest_chunk(self) -> float:
        """The most of a relayed flow that one round carries, as a share."""
        middle = self.weights[self.lead : self.rounds - self.tail].tolist()
        return max(middle) / math.fsum(middle)


def choose_pipeline(
    plan: Plan, costs: Costs, rounds: int = 0, largest_chunk: float = 1.0
) -> Pipeline:
    """The quickest pipeline with no chunk above `largest_chunk`, or the one of `rounds` rounds."""
    weights, lead, tail, seconds = _search(
        plan.routes,
        plan.shares,
        plan.demand,
        plan.rates,
        costs.added_by_a_round(plan.demand.size),
        rounds,
        largest_chunk,
    )
    return Pipeline(weights, lead, tail, seconds)


@inner
def _ramp(weights: np.ndarray, lead: int, tail: int, growth: float) -> None:
    rounds = len(weights)
    for t in range(rounds):
        weights[t] = 1.0
        for _ in range(min(t if lead else rounds, rounds - 1 - t if tail else rounds)):
            if weights[t] * growth > _LARGEST_TO_SMALLEST:
                break
            weights[t] *= growth


@inner
def _sum_open(weights: np.ndarray, totals: np.ndarray) -> None:
    """totals[b, a]: the weight of the rounds that leave room for b hops before, and a after."""
    for before in range(2):
        for after in range(3):
            totals[before, after] = 0.0
            for t in range(before, len(weights) - after):
                totals[before, after] += weights[t]


@inner
def _reach(uses: Uses, count: int) -> tuple[int, int]:
    """The hops before and after the main one."""
    before = after = 0
    for use in range(count):
        before, after = max(before, 1 - uses.stage[use]), max(after, uses.stage[use] - 1)
    return before, after


@inner
def _profile(
    routes: Routes, shares: np.ndarray, demand: np.ndarray, rates: np.ndarray, uses: Uses,
    totals: np.ndarray, busy: np.ndarray,
) -> tuple[int, int]:  # fmt: skip
    """Add up seconds in busy[link, before, after, stage]. Returns the most hops before and after.

    A way that is open for more rounds takes more than its share, in proportion to `totals`.
    """
    lead = tail = 0
    for bundle in range(len(shares)):
        whole, split = 0.0, True
        for way in range(routes.bundles[bundle, END_WAY]):
            split &= shares[bundle, way] < 1
            if split and shares[bundle, way] > 0:
                count = list_uses(routes, demand, bundle, way, uses)
                whole += shares[bundle, way] * totals[_reach(uses, count)]
        for way in range(routes.bundles[bundle, END_WAY]):
            if shares[bundle, way] > 0:
                count = list_uses(routes, demand, bundle, way, uses)
                before, after = _reach(uses, count)
                lead, tail = max(lead, before), max(tail, after)
                share = shares[bundle, way] * totals[before, after] / whole if split else 1.0
                for use in range(count):
                    link = uses.link[use]
                    seconds = share * uses.amount[use] / rates[link]
                    busy[link, before, after, uses.stage[use]] += seconds
    return lead, tail


@compiled
def _pick_busiest(busy: np.ndarray) -> np.ndarray:
    """The links that can decide a round: the busiest in all, and with each kind of hop."""
    cells = busy.reshape(len(busy), 6 * STAGES)
    picked, most = np.zeros(1 + 6 * STAGES, np.int64), np.zeros(1 + 6 * STAGES)
    for link in range(len(busy)):
        total = 0.0
        for cell in range(cells.shape[1]):
            total += cells[link, cell]
            if cells[link, cell] > most[1 + cell]:
                picked[1 + cell], most[1 + cell] = link, cells[link, cell]
        if total > most[0]:
            picked[0], most[0] = link, total
    count = 1
    for cell in range(1, len(picked)):
        if most[cell] > 0:
            picked[count] = picked[cell]
            count += 1
    return picked[:count]


@inner
def _predict(
    busy: np.ndarray,
    picked: np.ndarray,
    weights: np.ndarray,
    totals: np.ndarray,
    longest: np.ndarray,
) -> float:
    """Each round lasts as long as its busiest link. `longest` is room for [2, rounds]."""
    rounds = len(weights)
    _sum_open(weights, totals)
    for i, link in enumerate(picked):
        for t in range(rounds):
            longest[0, t], longest[1, t] = longest[0, t] if i else 0.0, 0.0
        for kind in range(6):
            before, after = kind // 3, kind % 3
            for stage in range(STAGES):
                seconds = busy[link, before, after, stage] / totals[before, after]
                if seconds > 0:
                    for t in range(before, rounds - after):
                        longest[1, t + stage - 1] += seconds * weights[t]
        for t in range(rounds):
            longest[0, t] = max(longest[0, t], longest[1, t])
    seconds = 0.0
    for t in range(rounds):
        seconds += longest[0, t]
    return seconds


@compiled
def _search(
    routes: Routes,
    shares: np.ndarray,
    demand: np.ndarray,
    rates: np.ndarray,
    round_seconds: float,
    forced: int,
    largest_chunk: float,
) -> tuple[np.ndarray, int, int, float]:
    uses, totals = make_uses(routes), np.ones((2, 3))
    busy = np.zeros((max(len(rates), 1), 2, 3, STAGES))
    room, longest = np.empty(MOST_ROUNDS), np.empty((2, MOST_ROUNDS))
    lead, tail = _profile(routes, shares, demand, rates, uses, totals, busy)
    picked = _pick_busiest(busy)

    best_rounds, best_growth, least = 1, 1.0, np.inf
    for growth in _GROWTH:
        rounds, previous = max(forced, lead + tail + 1), np.inf
        while True:
            weights = room[:rounds]
            _ramp(weights, lead, tail, growth)
            middle = largest = 0.0
            for t in range(lead, rounds - tail):
                middle, largest = middle + weights[t], max(largest, weights[t])
            if largest <= largest_chunk * middle or rounds >= MOST_ROUNDS:
                seconds = _predict(busy, picked, weights, totals, longest)
                seconds += rounds * round_seconds
                if seconds < least:
                    best_rounds, best_growth, least = rounds, growth, seconds
                if forced or seconds >= previous or rounds >= MOST_ROUNDS:
                    break
                previous = seconds
            rounds = min(rounds + 1 + rounds // 6, MOST_ROUNDS)
        if forced or lead + tail == 0:
            break

    weights = np.empty(best_rounds)
    _ramp(weights, lead, tail, best_growth)
    if lead + tail > 0:  # again, now that it is known which ways take more
        _sum_open(weights, totals)
        busy = np.zeros(busy.shape)
        _profile(routes, shares, demand, rates, uses, totals, busy)
        picked = _pick_busiest(busy)
        least = _predict(busy, picked, weights, totals, longest)
        least += best_rounds * round_seconds
    return weights, lead, tail, least
