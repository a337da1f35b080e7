"""Finds the split that minimises the busiest link's time, by the cheapest method that gets there.

1. The cuts give a lower bound on the time of any split.
2. If a simple split is near the bound, it is kept.
3. Otherwise water filling tries to reach the bound.
4. Where that fails, multiplicative weights take over.
"""

import numpy as np

from nimble_moe.planning.bundles import BundleTable, add_loads, link_loads
from nimble_moe.planning.cuts import Cuts, cut_bound
from nimble_moe.planning.jit import compiled
from nimble_moe.planning.multiplicative_weights import TOLERANCE, balance
from nimble_moe.planning.solver_state import SolverState, allocate_move, peak_seconds
from nimble_moe.planning.water_filling import water_fill

__all__ = ["NEW", "link_loads", "solve"]

# Which split `solve` chose: one of the three simple splits, or a newly computed one.
DIRECT_SPLIT, SOURCE_RAIL_SPLIT, PREVIOUS_SPLIT, NEW = range(4)


@compiled
def solve(
    routes: BundleTable,
    cuts: Cuts,
    simple: tuple[np.ndarray, np.ndarray, np.ndarray],
    demand: np.ndarray,
    rates: np.ndarray,
    min_bytes: int,
    hysteresis: float,
) -> tuple[int, np.ndarray, float]:
    """Split one step's traffic over paths.

    The first simple split that is within `hysteresis` of the best wins, because shorter paths fill
    their pipeline sooner, and an unchanged split does not flap.

    Args:
        routes: the group's bundles and their paths, as in `Plan.routes`.
        cuts: the group's cuts.
        simple: three splits, each [bundles, paths] float64: all direct, all on the source's rail,
            and the previous step's.
        demand: [sources, targets] float64 bytes.
        rates: [links] float64 bytes a second.
        min_bytes: traffic stays direct if that puts no more than these bytes on any link.
        hysteresis: the fraction by which a simple split may be slower than the best.

    Returns:
        The winner's index in `simple`, or NEW; its shares; and a lower bound on the seconds of
        any split.
    """
    move = allocate_move(routes, len(rates))
    loads, peaks = np.zeros((len(simple), len(rates))), np.zeros(len(simple))
    bound = cut_bound(cuts, demand, rates, np.zeros((3, 2, len(demand))))
    for i in range(len(simple)):
        add_loads(routes, simple[i], demand, move.usage, loads[i])
        peaks[i] = peak_seconds(loads[i], rates)
        is_small = i == DIRECT_SPLIT and peak_seconds(loads[i], np.ones(len(rates))) <= min_bytes
        if is_small or peaks[i] <= bound * (1 + hysteresis):
            return i, simple[i], bound

    best, best_loads, best_peak = simple[DIRECT_SPLIT], loads[DIRECT_SPLIT], np.inf
    for i in (SOURCE_RAIL_SPLIT, DIRECT_SPLIT):
        shares = simple[i].copy()
        peak = water_fill(SolverState(routes, demand, rates, shares, loads[i], move), bound * 1.001)
        if peak < best_peak:
            best, best_loads, best_peak = shares, loads[i], peak
        if best_peak <= bound * TOLERANCE:
            break

    if best_peak > bound * TOLERANCE:
        shares = best.copy()
        state = SolverState(routes, demand, rates, shares, best_loads, move)
        bound = balance(state, bound, np.empty(len(rates)))
        peak = peak_seconds(best_loads, rates)
        if peak < best_peak:
            best, best_peak = shares, peak

    # The cuts' bound may have been out of reach, so compare the simple splits with the best found.
    good_enough = max(best_peak, min(best_peak * (1 + hysteresis), bound * (1 + 2 * hysteresis)))
    for i in range(len(simple)):
        if peaks[i] <= good_enough:
            return i, simple[i], bound
    return NEW, best, bound
