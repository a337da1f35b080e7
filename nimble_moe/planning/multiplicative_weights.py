"""Multiplicative weights: the solver's general method, which works on any fabric.

Each link has a *price* per byte, which rises steeply with its load. Every bundle in turn moves
traffic from its most expensive path to its cheapest, and the prices follow at once. Prices get
steeper as the split settles, until only the busiest links cost anything. By LP duality, any prices
also give a lower bound on the optimum, so the method stops when it is provably close.

At *steepness* s, a link's price is its utilisation to the power 2 ** s, over its rate. Utilisation
is 1 on the busiest link. The power is taken by squaring, which gives the same bits on any CPU.
"""

from typing import NamedTuple

import numpy as np

from nimble_moe.planning.bundles import list_link_usage, path_range
from nimble_moe.planning.jit import inner
from nimble_moe.planning.solver_state import SolverState, apply_move, peak_seconds, prepare_move

TOLERANCE = 1.01  # a split within this factor of the lower bound is good enough
_MIN_STEEPNESS, _MAX_STEEPNESS = 3, 7
# The limits at one steepness: on passes over all bundles, and on the paths that they visit.
_MAX_SWEEPS, _MAX_PATH_VISITS = 8, 60_000
_BALANCED = 1.1  # paths whose costs are within this factor are left alone
# A fixed cost on every link, against a price of 1 on the busiest, so that relays need a real gain.
_TOLL = 1e-3


class _Prices(NamedTuple):
    """The links' prices, and the parameters from which they were computed."""

    per_byte: np.ndarray  # [links] float64
    peak: float  # the seconds that count as a utilisation of 1
    steepness: int


@inner
def balance(state: SolverState, bound: float, scratch: np.ndarray) -> float:
    """Improve the split. Return a lower bound in seconds, which is at least `bound`.

    `scratch` is [links] float64, for the prices.
    """
    loads, rates = state.loads, state.rates
    for steepness in range(_MIN_STEEPNESS, _MAX_STEEPNESS + 1):
        bound = max(bound, _dual_bound(state, _set_prices(loads, rates, scratch, steepness + 2)))
        for _ in range(min(max(_MAX_PATH_VISITS // state.shares.size, 1), _MAX_SWEEPS)):
            if peak_seconds(loads, rates) <= bound * TOLERANCE:
                return bound
            prices = _set_prices(loads, rates, scratch, steepness)
            moved = False
            for bundle in range(len(state.shares)):
                moved |= _balance_bundle(state, prices, bundle)
            if not moved:
                break
    return bound


@inner
def _dual_bound(state: SolverState, prices: _Prices) -> float:
    """Return a lower bound on the seconds of any split.

    A split costs at least as much as putting every bundle on its cheapest path. It costs at most
    as much as keeping every link busy for the split's whole time.
    """
    min_cost = 0.0
    for bundle in range(len(state.table.bundles)):
        cheapest = np.inf
        first, end = path_range(state.table, bundle)
        for path in range(first, end):
            cheapest = min(cheapest, _path_cost(state, prices.per_byte, bundle, path)[0])
        min_cost += cheapest
    cost_per_second = 0.0
    for link in range(len(state.rates)):
        cost_per_second += prices.per_byte[link] * state.rates[link]
    return min_cost / cost_per_second


@inner
def _power(utilisation: float, steepness: int) -> float:
    """Return utilisation ** (2 ** steepness). Tiny values become 0, as subnormals are slow."""
    for _ in range(steepness):
        utilisation = utilisation * utilisation if utilisation > 1e-30 else 0.0
    return utilisation


@inner
def _set_prices(
    loads: np.ndarray, rates: np.ndarray, per_byte: np.ndarray, steepness: int
) -> _Prices:
    """Compute every link's price into `per_byte`."""
    peak = peak_seconds(loads, rates)
    for link in range(len(rates)):
        per_byte[link] = _power(loads[link] / rates[link] / peak, steepness) / rates[link]
    return _Prices(per_byte, peak, steepness)


@inner
def _path_cost(
    state: SolverState, per_byte: np.ndarray, bundle: int, path: int
) -> tuple[float, float]:
    """Return what the whole bundle would pay on this path, in prices and in tolls."""
    usage = state.move.usage
    price = seconds = 0.0
    for i in range(list_link_usage(state.table, state.demand, bundle, path, usage)):
        price += usage.amount[i] * per_byte[usage.link[i]]
        seconds += usage.amount[i] / state.rates[usage.link[i]]
    return price, _TOLL * seconds


@inner
def _balance_bundle(state: SolverState, prices: _Prices, bundle: int) -> bool:
    """Even out the costs of one bundle's paths. Return whether it made any move."""
    shares, loads, rates, move = state.shares, state.loads, state.rates, state.move
    first, end = path_range(state.table, bundle)
    for num_moves in range(2 * (end - first - 1)):
        # Move from the most expensive path in use...
        old_path, old_cost, old_toll = first, 0.0, 0.0
        for path in range(first, end):
            if shares[bundle, path] > 0:
                price, toll = _path_cost(state, prices.per_byte, bundle, path)
                if price + toll > old_cost:
                    old_path, old_cost, old_toll = path, price + toll, toll
        if old_cost <= 2 * old_toll:  # the bundle is on no busy link
            return num_moves > 0

        # ...to the cheapest of all.
        new_path, new_cost, new_toll = old_path, old_cost, old_toll
        for path in range(first, end):
            price, toll = _path_cost(state, prices.per_byte, bundle, path)
            if price + toll < new_cost:
                new_path, new_cost, new_toll = path, price + toll, toll
        if old_cost <= new_cost * _BALANCED:
            return num_moves > 0

        num_touched = prepare_move(state, bundle, old_path, new_path)
        step = _step_size(state, prices, num_touched, new_toll - old_toll, shares[bundle, old_path])
        shares[bundle, old_path] -= step
        shares[bundle, new_path] += step
        apply_move(move, num_touched, step, loads)
        for i in range(num_touched):
            link = move.touched[i]
            utilisation = loads[link] / rates[link] / prices.peak
            prices.per_byte[link] = _power(utilisation, prices.steepness) / rates[link]
    return end - first > 1


@inner
def _step_size(
    state: SolverState, prices: _Prices, num_touched: int, extra_toll: float, max_step: float
) -> float:
    """Return the share for the pending move after which both paths cost about the same."""
    loads, rates, move = state.loads, state.rates, state.move
    saving, curvature = -extra_toll, 0.0
    for i in range(num_touched):
        link = move.touched[i]
        change, price = move.change[link], prices.per_byte[link]
        saving -= change * price
        if loads[link] > 0:
            curvature += change * change * price * (1 << prices.steepness) / loads[link]
    if saving <= 0:
        return 0.0

    # Newton's step overshoots onto a link that is idle now, so halve it until it does not.
    step = saving / curvature if saving < curvature * max_step else max_step
    for _ in range(60):
        saving_after = -extra_toll
        for i in range(num_touched):
            link = move.touched[i]
            utilisation = (loads[link] + step * move.change[link]) / rates[link] / prices.peak
            saving_after -= move.change[link] * _power(utilisation, prices.steepness) / rates[link]
        if saving_after > -0.5 * saving:
            break
        step *= 0.5
    return step
