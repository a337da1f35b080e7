"""Multiplicative weights: the split that makes the busiest link least busy.

Each link has a price that grows exponentially as it fills. Starting from direct routes, every flow
in turn moves traffic from dear routes to its cheapest, and prices follow at once. They get steeper
as the split settles, until only the busiest links cost anything. Prices also prove a lower bound
on the optimum, so the solver stops when it is provably close, which balanced traffic is at once.
"""

import numpy as np

from nimble_moe.planning.jit import compiled
from nimble_moe.planning.routes import Routes

_TOLERANCE = 0.01
_STEEPEST = 7  # prices end at the power 2 ** 7 of a link's load
_SWEEPS = 8  # most passes over the flows at one steepness
_EVEN = 1.1  # routes whose costs are this close are left alone
_RELAY_TOLL = 1e-3  # against a price of 1 on the busiest link: relay only for a real gain


@compiled
def link_loads(routes: Routes, shares: np.ndarray, demand: np.ndarray, links: int) -> np.ndarray:
    """Bytes on each link when each route has its share of its flow."""
    first_use, use_link, use_flow = routes.first_use, routes.use_link, routes.use_flow
    loads = np.zeros(links)
    for route in range(len(shares)):
        if shares[route] > 0:
            for use in range(first_use[route], first_use[route + 1]):
                loads[use_link[use]] += shares[route] * demand[use_flow[use]]
    return loads


@compiled
def _price(busy: float, steepness: int) -> float:
    """busy ** 2 ** steepness, where the busiest link is about 1."""
    for _ in range(steepness):
        busy *= busy
    return busy


@compiled
def balance(routes: Routes, start: np.ndarray, demand: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """Each route's share of its flow, improved from the shares `start`."""
    first_route, first_use, use_link = routes.first_route, routes.first_use, routes.use_link
    before, after, use_flow = routes.before, routes.after, routes.use_flow
    shares = start.copy()
    seconds = np.empty(len(use_link))  # what a use adds to its link, at a share of 1
    for use in range(len(use_link)):
        seconds[use] = demand[use_flow[use]] / rates[use_link[use]]
    busy = link_loads(routes, shares, demand, len(rates))
    for link in range(len(rates)):
        busy[link] /= rates[link]
    price, change = np.zeros(len(rates)), np.zeros(len(rates))
    touched = np.empty(len(rates), np.int64)

    def cost(route: int) -> float:
        total = 0.0
        for use in range(first_use[route], first_use[route + 1]):
            total += seconds[use] * price[use_link[use]]
        return total

    def set_prices(steepness: int) -> float:
        peak = 0.0
        for link in range(len(rates)):
            peak = max(peak, busy[link])
        for link in range(len(rates)):
            price[link] = _price(busy[link] / peak, steepness)
        return peak

    def lower_bound() -> float:
        """No split costs less than the cheapest routes, nor more than its peak on every link."""
        cheapest = 0.0
        for flow in range(len(demand)):
            if demand[flow] > 0 and first_route[flow] < first_route[flow + 1]:
                least = np.inf
                for route in range(first_route[flow], first_route[flow + 1]):
                    least = min(least, cost(route))
                cheapest += least
        total = 0.0
        for link in range(len(rates)):
            total += price[link]
        return cheapest / total

    def shift(dear: int, cheap: int, toll: float, peak: float, steepness: int) -> None:
        """Move a share from one route to the other, until they cost about the same."""
        count = 0
        for route, sign in ((dear, -1.0), (cheap, 1.0)):
            for use in range(first_use[route], first_use[route + 1]):
                link = use_link[use]
                if change[link] == 0 and seconds[use] > 0:
                    touched[count] = link
                    count += 1
                change[link] += sign * seconds[use]
        saving, curvature = -toll, 0.0
        for i in range(count):
            link = touched[i]
            saving -= change[link] * price[link]
            if busy[link] > 0:
                curvature += change[link] ** 2 * price[link] * (1 << steepness) / busy[link]
        step = 0.0
        if saving > 0:
            # Newton's step overshoots onto a link that is idle now, so halve it until it does not.
            step = saving / curvature if saving < curvature * shares[dear] else shares[dear]
            for _ in range(60):
                left = -toll
                for i in range(count):
                    link = touched[i]
                    then = (busy[link] + step * change[link]) / peak
                    left -= change[link] * _price(then, steepness)
                if left > -0.5 * saving:
                    break
                step *= 0.5
        shares[dear] -= step
        shares[cheap] += step
        for i in range(count):
            link = touched[i]
            busy[link] += step * change[link]
            price[link] = _price(busy[link] / peak, steepness)
            change[link] = 0.0

    def settle(flow: int, peak: float, steepness: int) -> bool:
        """Even out the costs of one flow's routes. Says whether anything moved."""
        first, end = first_route[flow], first_route[flow + 1]
        toll = _RELAY_TOLL * seconds[first_use[first]]
        if shares[first] == 1 and cost(first) <= toll:
            return False
        moves = 0
        while moves < 2 * (end - first):
            cheap, least, dear, most = first, np.inf, first, 0.0
            for route in range(first, end):
                here = cost(route) + toll * (before[route] + after[route])
                if here < least:
                    cheap, least = route, here
                if here > most and shares[route] > 0:
                    dear, most = route, here
            if most <= least * _EVEN:
                break
            relays = before[cheap] + after[cheap] - before[dear] - after[dear]
            shift(dear, cheap, toll * relays, peak, steepness)
            moves += 1
        return moves > 0

    bound = 0.0
    for steepness in range(2, _STEEPEST + 1):
        peak = set_prices(max(steepness, 4))
        bound = max(bound, lower_bound())
        if peak <= bound * (1 + _TOLERANCE):
            break
        for _ in range(_SWEEPS):
            peak, moved = set_prices(steepness), False
            for flow in range(len(demand)):
                if demand[flow] > 0 and first_route[flow + 1] - first_route[flow] > 1:
                    moved |= settle(flow, peak, steepness)
            if not moved:
                break
    return shares
