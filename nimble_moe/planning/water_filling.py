"""Water filling: the solver's quick method, for when a cut gives the best possible time.

A link is *overloaded* if it needs longer than the target time. Traffic moves off such a link to
the path with the most spare capacity, and only as much as necessary. So few flows are relayed, and
each in few parts. The method cannot free capacity by moving a second flow out of the way. Where
that is needed, multiplicative_weights.py takes over.
"""

from nimble_moe.planning.bundles import list_link_usage, path_range
from nimble_moe.planning.jit import inner
from nimble_moe.planning.solver_state import SolverState, apply_move, peak_seconds, prepare_move

_MAX_PASSES = 3
_SLACK = 1.002  # a time within this factor of another is not worth improving
_MIN_SHARE = 1e-4  # a path must have capacity for more than this share of a bundle


@inner
def water_fill(state: SolverState, target: float) -> float:
    """Improve the split towards `target` seconds. Return the seconds that it then needs."""
    peak = peak_seconds(state.loads, state.rates)
    for _ in range(_MAX_PASSES):
        for bundle in range(len(state.shares)):
            first, end = path_range(state.table, bundle)
            for path in range(first, end):
                for _ in range(end - first - 1):
                    if state.shares[bundle, path] == 0 or not _offload(state, target, bundle, path):
                        break
        previous = peak
        peak = peak_seconds(state.loads, state.rates)
        if peak <= target * _SLACK or peak * _SLACK > previous:
            break
    return peak


@inner
def _offload(state: SolverState, target: float, bundle: int, old_path: int) -> bool:
    """Make one move off a path if it is overloaded and another has capacity. Say if it did."""
    loads, rates, move = state.loads, state.rates, state.move
    overloaded = False
    for i in range(list_link_usage(state.table, state.demand, bundle, old_path, move.usage)):
        link = move.usage.link[i]
        overloaded |= loads[link] > target * _SLACK * rates[link]
    if not overloaded:
        return False

    held = state.shares[bundle, old_path]
    best_path, best_capacity, step = old_path, _MIN_SHARE, 0.0
    first, end = path_range(state.table, bundle)
    for new_path in range(first, end):
        if new_path == old_path:
            continue
        # Both are shares of the bundle: what must leave the old path, and what the new can take.
        needed, capacity = 0.0, held
        for i in range(prepare_move(state, bundle, old_path, new_path)):
            link = move.touched[i]
            change = move.change[link]
            spare = target * rates[link] - loads[link]
            if change > 0:
                capacity = min(capacity, spare / change)
            elif change < 0 and loads[link] > target * _SLACK * rates[link]:
                needed = max(needed, spare / change)
            move.change[link] = 0.0
        if needed > 0 and capacity > best_capacity:
            best_path, best_capacity, step = new_path, capacity, min(needed, capacity)
            if capacity >= min(needed, held):
                break
    if best_path == old_path:
        return False

    apply_move(move, prepare_move(state, bundle, old_path, best_path), step, loads)
    state.shares[bundle, old_path] -= step
    state.shares[bundle, best_path] += step
    return True
