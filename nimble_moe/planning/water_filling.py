"""Filling up to a target: the quick method, for when the best time is known from a cut.

Traffic leaves a link that would finish late, for the way with the most room, and only as much as
must. So few flows are relayed, and in few parts. It cannot make room by moving a second flow, and
then `weights` takes over.
"""

import numpy as np

from nimble_moe.planning.jit import inner
from nimble_moe.planning.moves import Move, consider, finish, peak_of
from nimble_moe.planning.routes import END_WAY, FIRST_WAY, Routes, list_uses

_PASSES = 3
_SLACK = 1.002  # what is not worth a move


@inner
def fill(
    routes: Routes, demand: np.ndarray, rates: np.ndarray, target: float, shares: np.ndarray,
    loads: np.ndarray, move: Move,
) -> float:  # fmt: skip
    """Change `shares` and their `loads` towards `target` seconds. Returns the time reached."""
    peak = peak_of(loads, rates)
    for _ in range(_PASSES):
        for bundle in range(len(shares)):
            first, end = routes.bundles[bundle, FIRST_WAY], routes.bundles[bundle, END_WAY]
            for old in range(first, end):
                for _ in range(end - first - 1):
                    if shares[bundle, old] == 0 or not _relieve(
                        routes, demand, rates, target, shares, loads, move, bundle, old
                    ):
                        break
        before, peak = peak, peak_of(loads, rates)
        if peak <= target * _SLACK or peak * _SLACK > before:
            break
    return peak


@inner
def _relieve(
    routes: Routes, demand: np.ndarray, rates: np.ndarray, target: float, shares: np.ndarray,
    loads: np.ndarray, move: Move, bundle: int, old: int,
) -> bool:  # fmt: skip
    """Make one move off the way `old`, if it is late and another has room."""
    late = False
    for use in range(list_uses(routes, demand, bundle, old, move.uses)):
        link = move.uses.link[use]
        late |= loads[link] > target * _SLACK * rates[link]
    if not late:
        return False
    held, best, most, step = shares[bundle, old], old, 1e-4, 0.0
    for new in range(routes.bundles[bundle, FIRST_WAY], routes.bundles[bundle, END_WAY]):
        if new == old:
            continue
        count, needed, room = consider(routes, demand, bundle, old, new, move), 0.0, held
        for i in range(count):
            link = move.touched[i]
            change, spare = move.change[link], target * rates[link] - loads[link]
            if change > 0:
                room = min(room, spare / change)
            elif change < 0 and loads[link] > target * _SLACK * rates[link]:
                needed = max(needed, spare / change)
            move.change[link] = 0.0
        if needed > 0 and room > most:
            best, most, step = new, room, min(needed, room)
            if room >= min(needed, held):
                break
    if best != old:
        finish(move, consider(routes, demand, bundle, old, best, move), step, loads)
        shares[bundle, old] -= step
        shares[bundle, best] += step
    return best != old
