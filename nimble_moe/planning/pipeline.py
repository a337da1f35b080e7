"""Picks the number of rounds for an all-to-all of plain bytes, and the size of each chunk.

A hop that depends on another needs a later round. So a relayed flow travels in chunks, and one
chunk's network hop overlaps the next chunk's NVLink hop. More rounds shorten the time in which the
pipeline fills and drains, but each costs a launch. Small first and last chunks shorten it too, at
no cost, so the search also tries a few rates at which chunks grow towards the middle.

A path's *lead* is its number of hops before the main hop (0 or 1), and its *tail* is the number
after it (0 to 2). A path is *open* in a round if its main hop can happen then: that excludes the
first `lead` rounds and the last `tail`.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numba import int64

from nimble_moe.planning.bundles import (
    END_PATH,
    MAIN_STAGE,
    NUM_STAGES,
    BundleTable,
    LinkUsage,
    allocate_link_usage,
    list_link_usage,
)
from nimble_moe.planning.costs import Costs
from nimble_moe.planning.jit import compiled, inner
from nimble_moe.planning.planner import Plan

MAX_ROUNDS = 1024
_GROWTH_RATES = (1.0, 1.5, 2.0, 3.0)  # a chunk's size over that of its outer neighbour
_MAX_CHUNK_RATIO = 48.0  # the largest chunk's size over the smallest's
_NUM_LEADS, _NUM_TAILS = 2, 3  # how many values a path's lead and tail can have
_NUM_HOP_KINDS = _NUM_LEADS * _NUM_TAILS * NUM_STAGES


@dataclass(frozen=True, eq=False)
class Pipeline:
    """How much of each flow takes its main hop in each round."""

    weights: np.ndarray  # [rounds] float64: the relative size of each round's chunk
    lead: int  # the longest lead of any path in use
    tail: int  # the longest tail of any path in use
    seconds: float  # the predicted time on the links, plus each round's overhead

    @property
    def rounds(self) -> int:
        """The number of rounds."""
        return len(self.weights)

    @cached_property
    def largest_chunk(self) -> float:
        """The largest share of a relayed flow that one round carries."""
        middle = self.weights[self.lead : self.rounds - self.tail].tolist()
        return max(middle) / math.fsum(middle)


class _Traffic(NamedTuple):
    """The arrays of a Plan, for compiled code."""

    table: BundleTable
    shares: np.ndarray
    demand: np.ndarray
    rates: np.ndarray


class _Limits(NamedTuple):
    """What the search for a pipeline must respect."""

    round_overhead: float  # the seconds that each round adds
    forced_rounds: int  # 0 leaves the number of rounds free
    largest_chunk: float


class _LinkProfile(NamedTuple):
    """A plan's time on the links, from which any pipeline's time follows quickly."""

    seconds: np.ndarray  # [links, lead, tail, stage] float64
    bottlenecks: np.ndarray  # int64: the few links that can decide a round's time
    lead: int  # as in Pipeline
    tail: int


def choose_pipeline(
    plan: Plan, costs: Costs, rounds: int = 0, largest_chunk: float = 1.0
) -> Pipeline:
    """Find the pipeline that the cost model predicts to be quickest.

    Args:
        plan: the split to carry out.
        costs: gives the overhead of a round.
        rounds: a fixed number of rounds, or 0 to search. It is raised if the longest path or
            `largest_chunk` needs more.
        largest_chunk: the largest share of a relayed flow that one round may carry.

    Returns:
        The pipeline, with its predicted time.
    """
    overhead = costs.round_overhead(plan.demand.size)
    traffic = plan.routes, plan.shares, plan.demand, plan.rates
    return Pipeline(*_choose_pipeline(*traffic, overhead, rounds, largest_chunk))


@compiled
def _choose_pipeline(
    table: BundleTable,
    shares: np.ndarray,
    demand: np.ndarray,
    rates: np.ndarray,
    round_overhead: float,
    forced_rounds: int,
    largest_chunk: float,
) -> tuple[np.ndarray, int, int, float]:
    """Return the fields of the best Pipeline."""
    # These cost nothing to build here, and microseconds in Python.
    traffic = _Traffic(table, shares, demand, rates)
    limits = _Limits(round_overhead, forced_rounds, largest_chunk)
    usage = allocate_link_usage(table)
    open_weight = np.ones((_NUM_LEADS, _NUM_TAILS))
    scratch = np.empty((2, MAX_ROUNDS))
    link_seconds = np.zeros((max(len(rates), 1), _NUM_LEADS, _NUM_TAILS, NUM_STAGES))
    lead, tail = _add_link_seconds(traffic, open_weight, usage, link_seconds)
    profile = _LinkProfile(link_seconds, _find_bottlenecks(link_seconds), lead, tail)
    rounds, growth, seconds = _search(profile, limits, np.empty(MAX_ROUNDS), open_weight, scratch)
    weights = np.empty(rounds)
    _set_weights(weights, lead, tail, growth)
    if lead + tail > 0:  # predict again, now that it is known how much more the short paths carry
        _sum_open_weights(weights, open_weight)
        link_seconds = np.zeros(link_seconds.shape)
        _add_link_seconds(traffic, open_weight, usage, link_seconds)
        profile = _LinkProfile(link_seconds, _find_bottlenecks(link_seconds), lead, tail)
        seconds = _predict(profile, weights, open_weight, scratch) + rounds * round_overhead
    return weights, lead, tail, seconds


@inner
def _search(
    profile: _LinkProfile,
    limits: _Limits,
    weight_buffer: np.ndarray,
    open_weight: np.ndarray,
    scratch: np.ndarray,
) -> tuple[int, float, float]:
    """For each growth rate, add rounds until they stop helping.

    Returns the best number of rounds, its growth rate and its seconds. The three arrays are
    scratch space, and are overwritten.
    """
    lead, tail = profile.lead, profile.tail
    best_rounds, best_growth, best_seconds = 1, 1.0, np.inf
    for growth in _GROWTH_RATES:
        rounds = max(limits.forced_rounds, lead + tail + 1)
        previous_seconds = np.inf
        while True:
            weights = weight_buffer[:rounds]
            _set_weights(weights, lead, tail, growth)
            total = largest = 0.0
            for t in range(lead, rounds - tail):
                total += weights[t]
                largest = max(largest, weights[t])
            if largest <= limits.largest_chunk * total or rounds >= MAX_ROUNDS:
                seconds = _predict(profile, weights, open_weight, scratch)
                seconds += rounds * limits.round_overhead
                if seconds < best_seconds:
                    best_rounds, best_growth, best_seconds = rounds, growth, seconds
                if limits.forced_rounds or seconds >= previous_seconds or rounds >= MAX_ROUNDS:
                    break
                previous_seconds = seconds
            rounds = min(rounds + 1 + rounds // 6, MAX_ROUNDS)
        if limits.forced_rounds or lead + tail == 0:
            break
    return best_rounds, best_growth, best_seconds


@inner
def _set_weights(weights: np.ndarray, lead: int, tail: int, growth: float) -> None:
    """Make chunks grow from the first round if there is a lead, and from the last if a tail."""
    rounds = len(weights)
    for t in range(rounds):
        weights[t] = 1.0
        for _ in range(min(t if lead else rounds, rounds - 1 - t if tail else rounds)):
            if weights[t] * growth > _MAX_CHUNK_RATIO:
                break
            weights[t] *= growth


@inner
def _sum_open_weights(weights: np.ndarray, open_weight: np.ndarray) -> None:
    """Set `open_weight[lead, tail]` to the weight of the rounds in which such a path is open."""
    for lead in range(_NUM_LEADS):
        for tail in range(_NUM_TAILS):
            open_weight[lead, tail] = 0.0
            for t in range(lead, len(weights) - tail):
                open_weight[lead, tail] += weights[t]


@inner
def _predict(
    profile: _LinkProfile, weights: np.ndarray, open_weight: np.ndarray, scratch: np.ndarray
) -> float:
    """Return a pipeline's seconds on the links. Each round lasts as long as its busiest link.

    `open_weight` and `scratch` [2, MAX_ROUNDS] are overwritten.
    """
    rounds = len(weights)
    round_seconds, link_seconds = scratch[0], scratch[1]
    # With constants as bounds, LLVM would unroll the loops and take far longer to compile them.
    _, num_leads, num_tails, num_stages = profile.seconds.shape
    _sum_open_weights(weights, open_weight)
    for t in range(rounds):
        round_seconds[t] = link_seconds[t] = 0.0
    for link in profile.bottlenecks:
        for lead in range(num_leads):
            for tail in range(num_tails):
                for stage in range(num_stages):
                    seconds = profile.seconds[link, lead, tail, stage]
                    if seconds > 0:
                        # Slices let LLVM vectorise the loop, as no index in it can be negative.
                        chunks = weights[lead : rounds - tail]
                        hop_rounds = link_seconds[lead + stage - MAIN_STAGE :]
                        per_weight = seconds / open_weight[lead, tail]
                        for i in range(len(chunks)):
                            hop_rounds[i] += per_weight * chunks[i]
        for t in range(rounds):
            round_seconds[t] = max(round_seconds[t], link_seconds[t])
            link_seconds[t] = 0.0
    total = 0.0
    for t in range(rounds):
        total += round_seconds[t]
    return total


@inner
def _add_link_seconds(
    traffic: _Traffic, open_weight: np.ndarray, usage: LinkUsage, seconds: np.ndarray
) -> tuple[int, int]:
    """Fill `seconds[link, lead, tail, stage]`. Return the longest lead and tail in use.

    A path that is open in more rounds carries more than its share, in proportion to `open_weight`.
    """
    table, shares, demand, rates = traffic
    max_lead = max_tail = 0
    for bundle in range(len(shares)):
        num_paths = int64(table.bundles[bundle, END_PATH])
        total_weight, is_split = 0.0, True
        for path in range(num_paths):
            is_split &= shares[bundle, path] < 1
            if is_split and shares[bundle, path] > 0:
                count = list_link_usage(table, demand, bundle, path, usage)
                total_weight += shares[bundle, path] * open_weight[_lead_and_tail(usage, count)]
        for path in range(num_paths):
            if shares[bundle, path] > 0:
                count = list_link_usage(table, demand, bundle, path, usage)
                lead, tail = _lead_and_tail(usage, count)
                max_lead, max_tail = max(max_lead, lead), max(max_tail, tail)
                share = 1.0
                if is_split:
                    share = shares[bundle, path] * open_weight[lead, tail] / total_weight
                for i in range(count):
                    link, stage = usage.link[i], usage.stage[i]
                    seconds[link, lead, tail, stage] += share * usage.amount[i] / rates[link]
    return max_lead, max_tail


@inner
def _lead_and_tail(usage: LinkUsage, count: int) -> tuple[int, int]:
    lead = tail = 0
    for i in range(count):
        lead = max(lead, MAIN_STAGE - usage.stage[i])
        tail = max(tail, usage.stage[i] - MAIN_STAGE)
    return lead, tail


@compiled
def _find_bottlenecks(link_seconds: np.ndarray) -> np.ndarray:
    """Return the busiest link overall, and then the busiest for each kind of hop in use."""
    seconds = link_seconds.reshape(len(link_seconds), _NUM_HOP_KINDS)
    links, longest = np.zeros(1 + _NUM_HOP_KINDS, np.int64), np.zeros(1 + _NUM_HOP_KINDS)
    for link in range(len(seconds)):
        total = 0.0
        for kind in range(seconds.shape[1]):
            total += seconds[link, kind]
            if seconds[link, kind] > longest[1 + kind]:
                links[1 + kind], longest[1 + kind] = link, seconds[link, kind]
        if total > longest[0]:
            links[0], longest[0] = link, total
    count = 1
    for i in range(1, len(links)):
        if longest[i] > 0:
            links[count] = links[i]
            count += 1
    return links[:count]
