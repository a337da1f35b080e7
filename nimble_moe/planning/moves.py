"""What both of the solver's methods do: move a share of a bundle from one way to another."""

from typing import NamedTuple

import numpy as np

from nimble_moe.planning.jit import compiled, inner
from nimble_moe.planning.routes import Routes, Uses, list_uses, make_uses


class Move(NamedTuple):
    """Room to work one out: the links that it touches, and what it adds to each."""

    uses: Uses
    touched: np.ndarray
    change: np.ndarray  # [links] bytes, if the whole bundle moved. Zero between moves.


@compiled
def make_move(routes: Routes, links: int) -> Move:
    uses = make_uses(routes)
    return Move(uses, np.empty(2 * len(uses.link), np.int32), np.zeros(links))


@inner
def consider(
    routes: Routes, demand: np.ndarray, bundle: int, old: int, new: int, move: Move
) -> int:
    """Fill in `move`. Returns the number of links touched, for `finish`."""
    uses, count = move.uses, 0
    for way, sign in ((old, -1.0), (new, 1.0)):
        for use in range(list_uses(routes, demand, bundle, way, uses)):
            link = uses.link[use]
            if move.change[link] == 0:
                move.touched[count] = link
                count += 1
            move.change[link] += sign * uses.amount[use]
    return count


@inner
def finish(move: Move, count: int, share: float, loads: np.ndarray) -> None:
    """Make the move for that share, which may be none."""
    for i in range(count):
        link = move.touched[i]
        loads[link] += share * move.change[link]
        move.change[link] = 0.0


@inner
def peak_of(loads: np.ndarray, rates: np.ndarray) -> float:
    """The time that the busiest link needs."""
    peak = 0.0
    for link in range(len(loads)):
        peak = max(peak, loads[link] / rates[link])
    return peak
