"""The split that the solver is improving, and the one operation that changes it.

Water filling and multiplicative weights both work by *moves*: a move shifts part of a bundle from
one of its paths to another. `prepare_move` works out the effect on each link, the method picks an
amount, and `apply_move` updates the links' loads, so that they are never summed anew.
"""

from typing import NamedTuple

import numpy as np

from nimble_moe.planning.bundles import (
    BundleTable,
    LinkUsage,
    allocate_link_usage,
    list_link_usage,
)
from nimble_moe.planning.jit import compiled, inner


class PendingMove(NamedTuple):
    """Scratch arrays for the effect of one move on the links."""

    usage: LinkUsage
    touched: np.ndarray  # int32: the links that the move affects
    change: np.ndarray  # [links] float64 bytes, if the whole bundle moved. Zero between moves.


class SolverState(NamedTuple):
    """One step's problem and its current split. The methods update `shares` and `loads`."""

    table: BundleTable
    demand: np.ndarray  # [sources, targets] float64 bytes
    rates: np.ndarray  # [links] float64 bytes a second
    shares: np.ndarray  # [bundles, paths] float64
    loads: np.ndarray  # [links] float64: the bytes that `shares` put on each link
    move: PendingMove


@compiled
def allocate_move(table: BundleTable, num_links: int) -> PendingMove:
    """Allocate a PendingMove that is large enough for any move."""
    usage = allocate_link_usage(table)
    return PendingMove(usage, np.empty(2 * len(usage.link), np.int32), np.zeros(num_links))


@inner
def prepare_move(state: SolverState, bundle: int, old_path: int, new_path: int) -> int:
    """Fill `state.move` for a move between two paths. Return the number of links touched."""
    usage, touched, change = state.move
    num_touched = 0
    for path, sign in ((old_path, -1.0), (new_path, 1.0)):
        for i in range(list_link_usage(state.table, state.demand, bundle, path, usage)):
            link = usage.link[i]
            if change[link] == 0:
                touched[num_touched] = link
                num_touched += 1
            change[link] += sign * usage.amount[i]
    return num_touched


@inner
def apply_move(move: PendingMove, num_touched: int, share: float, loads: np.ndarray) -> None:
    """Update `loads` for moving this share of the bundle, which may be 0, and clear the move."""
    for i in range(num_touched):
        link = move.touched[i]
        loads[link] += share * move.change[link]
        move.change[link] = 0.0


@inner
def peak_seconds(loads: np.ndarray, rates: np.ndarray) -> float:
    """Return the time that the busiest link needs."""
    peak = 0.0
    for link in range(len(loads)):
        peak = max(peak, loads[link] / rates[link])
    return peak
