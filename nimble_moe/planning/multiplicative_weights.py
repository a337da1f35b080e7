"""Multiplicative weights: the method for any fabric.

Each link has a price that grows exponentially as it fills. Every bundle in turn moves traffic from
dear ways to its cheapest, and prices follow at once. They get steeper as the split settles, until
only the busiest links cost anything. Prices also prove a lower bound on the optimum, so it stops
when it is provably close.
"""

import numpy as np

from nimble_moe.planning.jit import inner
from nimble_moe.planning.moves import Move, consider, finish, peak_of
from nimble_moe.planning.routes import END_WAY, FIRST_WAY, Routes, list_uses

TOLERANCE = 1.01
_STEEPEST = 7  # prices end at the power 2 ** 7 of a link's load
_SWEEPS, _WORK = 8, 60_000  # at one steepness: the most passes, and the ways that they may visit
_EVEN = 1.1  # ways whose costs are this close are left alone
_TOLL = 1e-3  # on every link, against a price of 1 on the busiest: relay only for a real gain


@inner
def balance(
    routes: Routes, demand: np.ndarray, rates: np.ndarray, bound: float, shares: np.ndarray,
    loads: np.ndarray, move: Move, prices: np.ndarray,
) -> float:  # fmt: skip
    """Improve `shares` and their `loads`. Returns a lower bound, at least the one given."""
    for steepness in range(3, _STEEPEST + 1):
        bound = max(bound, price_bound(routes, demand, rates, loads, move, prices, steepness + 2))
        for _ in range(min(max(_WORK // shares.size, 1), _SWEEPS)):
            if peak_of(loads, rates) <= bound * TOLERANCE:
                return bound
            peak, moved = _set_prices(loads, rates, prices, steepness), False
            for bundle in range(len(shares)):
                moved |= _settle(
                    routes, demand, rates, shares, loads, move, prices, bundle, peak, steepness
                )
            if not moved:
                break
    return bound


@inner
def price_bound(
    routes: Routes, demand: np.ndarray, rates: np.ndarray, loads: np.ndarray, move: Move,
    prices: np.ndarray, steepness: int,
) -> float:  # fmt: skip
    """No split costs less than the cheapest ways, nor more than its peak on every link."""
    _set_prices(loads, rates, prices, steepness)
    cheapest = total = 0.0
    for bundle in range(len(routes.bundles)):
        least = np.inf
        for way in range(routes.bundles[bundle, FIRST_WAY], routes.bundles[bundle, END_WAY]):
            least = min(least, _costs(routes, demand, rates, move, prices, bundle, way)[0])
        cheapest += least
    for link in range(len(rates)):
        total += prices[link] * rates[link]
    return cheapest / total


@inner
def _price(busy: float, steepness: int) -> float:
    """busy ** 2 ** steepness, where the busiest link is about 1."""
    for _ in range(steepness):
        busy = busy * busy if busy > 1e-30 else 0.0  # tinier numbers are slow to work with
    return busy


@inner
def _set_prices(loads: np.ndarray, rates: np.ndarray, prices: np.ndarray, steepness: int) -> float:
    """For a byte. Returns the peak that they are measured against."""
    peak = peak_of(loads, rates)
    for link in range(len(rates)):
        prices[link] = _price(loads[link] / rates[link] / peak, steepness) / rates[link]
    return peak


@inner
def _costs(
    routes: Routes, demand: np.ndarray, rates: np.ndarray, move: Move, prices: np.ndarray,
    bundle: int, way: int,
) -> tuple[float, float]:  # fmt: skip
    """What the whole bundle would pay on this way: in prices, and in tolls."""
    uses, cost, seconds = move.uses, 0.0, 0.0
    for use in range(list_uses(routes, demand, bundle, way, uses)):
        cost += uses.amount[use] * prices[uses.link[use]]
        seconds += uses.amount[use] / rates[uses.link[use]]
    return cost, _TOLL * seconds


@inner
def _settle(
    routes: Routes, demand: np.ndarray, rates: np.ndarray, shares: np.ndarray, loads: np.ndarray,
    move: Move, prices: np.ndarray, bundle: int, peak: float, steepness: int,
) -> bool:  # fmt: skip
    """Even out the costs of one bundle's ways. Says whether anything moved."""
    first, end = routes.bundles[bundle, FIRST_WAY], routes.bundles[bundle, END_WAY]
    for moves in range(2 * (end - first - 1)):
        dear, most, dear_toll = first, 0.0, 0.0
        for way in range(first, end):
            if shares[bundle, way] > 0:
                cost, toll = _costs(routes, demand, rates, move, prices, bundle, way)
                if cost + toll > most:
                    dear, most, dear_toll = way, cost + toll, toll
        if most <= 2 * dear_toll:  # it is on no busy link
            return moves > 0
        cheap, least, cheap_toll = dear, most, dear_toll
        for way in range(first, end):
            cost, toll = _costs(routes, demand, rates, move, prices, bundle, way)
            if cost + toll < least:
                cheap, least, cheap_toll = way, cost + toll, toll
        if most <= least * _EVEN:
            return moves > 0
        count = consider(routes, demand, bundle, dear, cheap, move)
        toll, held = cheap_toll - dear_toll, shares[bundle, dear]
        step = _step(rates, loads, move, count, prices, toll, held, peak, steepness)
        shares[bundle, dear] -= step
        shares[bundle, cheap] += step
        finish(move, count, step, loads)
        for link in move.touched[:count]:
            prices[link] = _price(loads[link] / rates[link] / peak, steepness) / rates[link]
    return end - first > 1


@inner
def _step(
    rates: np.ndarray, loads: np.ndarray, move: Move, count: int, prices: np.ndarray, toll: float,
    held: float, peak: float, steepness: int,
) -> float:  # fmt: skip
    """The share to move, after which the two ways cost about the same."""
    saving, curvature = -toll, 0.0
    for link in move.touched[:count]:
        saving -= move.change[link] * prices[link]
        if loads[link] > 0:
            curvature += move.change[link] ** 2 * prices[link] * (1 << steepness) / loads[link]
    if saving <= 0:
        return 0.0
    # Newton's step overshoots onto a link that is idle now, so halve it until it does not.
    step = saving / curvature if saving < curvature * held else held
    for _ in range(60):
        left = -toll
        for link in move.touched[:count]:
            then = (loads[link] + step * move.change[link]) / rates[link] / peak
            left -= move.change[link] * _price(then, steepness) / rates[link]
        if left > -0.5 * saving:
            break
        step *= 0.5
    return step
