"""The split that makes the busiest link least busy, by the cheapest means that gets there.

A cut gives the least time that any split can need. If a simple split is near that, it stands.
Otherwise filling tries to reach it, and where that fails, multiplicative weights take over.
"""

import numpy as np

from nimble_moe.planning.cuts import Cuts, cut_bound
from nimble_moe.planning.jit import compiled
from nimble_moe.planning.moves import make_move, peak_of
from nimble_moe.planning.multiplicative_weights import TOLERANCE, balance
from nimble_moe.planning.routes import Routes, add_loads, link_loads
from nimble_moe.planning.water_filling import fill

__all__ = ["NEW", "link_loads", "solve"]

NEW = 3  # after the three simple splits


@compiled
def solve(
    routes: Routes,
    cuts: Cuts,
    simple: tuple[np.ndarray, np.ndarray, np.ndarray],
    demand: np.ndarray,
    rates: np.ndarray,
    min_bytes: int,
    hysteresis: float,
) -> tuple[int, np.ndarray, float]:
    """Which split won, its shares, and a lower bound on the time of any.

    `simple` are the shares of direct routes, of the source's rail, and of the last step. The first
    that is within `hysteresis` of the best wins: simpler routes fill their pipeline sooner, and
    unchanged ones do not flap.
    """
    move = make_move(routes, len(rates))
    loads, peaks = np.zeros((NEW, len(rates))), np.zeros(NEW)
    bound = cut_bound(cuts, demand, rates, np.zeros((3, 2, len(demand))))
    for i in range(NEW):
        add_loads(routes, simple[i], demand, move.uses, loads[i])
        peaks[i] = peak_of(loads[i], rates)
        small = i == 0 and peak_of(loads[0], np.ones(len(rates))) <= min_bytes
        if small or peaks[i] <= bound * (1 + hysteresis):
            return i, simple[i], bound

    best, best_loads, least = simple[0], loads[0], np.inf
    for i in (1, 0):
        shares = simple[i].copy()
        peak = fill(routes, demand, rates, bound * 1.001, shares, loads[i], move)
        if peak < least:
            best, best_loads, least = shares, loads[i], peak
        if least <= bound * TOLERANCE:
            break
    else:
        shares, prices = best.copy(), np.empty(len(rates))
        bound = balance(routes, demand, rates, bound, shares, best_loads, move, prices)
        peak = peak_of(best_loads, rates)
        if peak < least:
            best, least = shares, peak
    for i in range(NEW):
        if peaks[i] <= max(least, min(least * (1 + hysteresis), bound * (1 + 2 * hysteresis))):
            return i, simple[i], bound
    return NEW, best, bound
