"""The exact optimum, by linear programming. Too slow for a step, it judges the planner."""

from typing import Any

import numpy as np
from scipy.sparse import coo_array

from nimble_moe.planning.jit import compiled
from nimble_moe.planning.planner import Plan
from nimble_moe.planning.routes import (
    END_WAY,
    FIRST_WAY,
    Routes,
    build_routes,
    list_uses,
    make_uses,
)

MOST_RANKS = 64  # beyond which it takes minutes


class Program:
    """The LP for a plan's traffic, with each flow split on its own over all of its paths."""

    def __init__(self, plan: Plan) -> None:
        self.plan, per_node = plan, plan.demand.shape[1] > plan.fabric.size
        self.routes = build_routes(plan.fabric, per_node)
        bundle, way, link, amount = _all_uses(self.routes, plan.demand).T
        link, links = link.astype(np.int64), len(plan.rates)
        pairs = (bundle * self.routes.ways.shape[2] + way).astype(np.int64)
        self.columns, column = np.unique(pairs, return_inverse=True)
        bundles, row = np.unique(self.columns // self.routes.ways.shape[2], return_inverse=True)
        # The unknowns are the shares, then the peak. No link is above it, and each flow is whole.
        count, seconds = len(self.columns), amount / plan.rates[link] / plan.seconds
        places = np.append(link, np.arange(links)), np.append(column, np.full(links, count))
        self.arguments: dict[str, Any] = {
            "c": np.append(np.zeros(count), 1),
            "A_ub": coo_array((np.append(seconds, -np.ones(links)), places)).tocsr(),
            "b_ub": np.zeros(links),
            "A_eq": coo_array((np.ones(count), (row, np.arange(count))), (len(bundles), count + 1)),
            "b_eq": np.ones(len(bundles)),
        }

    def solve(self) -> Plan:
        from scipy.optimize import linprog  # it is slow to import, and few processes solve

        result = linprog(**self.arguments, method="highs")
        if not result.success:
            raise ArithmeticError(f"The LP did not solve: {result.message}")
        shares = np.zeros((len(self.routes.bundles), self.routes.ways.shape[2]))
        shares.flat[self.columns] = result.x[:-1].clip(0)
        plan = self.plan
        return Plan(plan.fabric, self.routes, plan.demand, shares, False, plan.live_rates)


def optimum(plan: Plan) -> Plan:
    """The best split of the same traffic. Its `seconds` is the LP bound."""
    return Program(plan).solve() if plan.seconds else plan


@compiled
def _all_uses(routes: Routes, demand: np.ndarray) -> np.ndarray:
    """Rows of bundle, way, link and bytes. A way that only repeats the direct one is left out."""
    uses, rows = make_uses(routes), []
    for bundle in range(len(routes.bundles)):
        first = routes.bundles[bundle, FIRST_WAY]
        for way in range(first, routes.bundles[bundle, END_WAY]):
            count = list_uses(routes, demand, bundle, way, uses)
            if way == first or first > 0 or (uses.stage[:count] != 1).any():
                for use in range(count):
                    rows.append((1.0 * bundle, 1.0 * way, 1.0 * uses.link[use], uses.amount[use]))
    return np.array(rows)
