"""The exact optimum, by linear programming. It is too slow for a step, and judges the planner."""

from typing import Any

import numpy as np

from nimble_moe.planning.bundles import (
    BundleTable,
    allocate_link_usage,
    build_bundles,
    has_relay,
    list_link_usage,
    path_range,
)
from nimble_moe.planning.jit import compiled
from nimble_moe.planning.planner import Plan

MAX_LP_RANKS = 64  # a larger group takes minutes to solve


class LinearProgram:
    """The LP for a plan's traffic, in which each flow is split by itself over all of its paths.

    The variables are the paths' shares and, last, the peak time as a multiple of `plan.seconds`.
    The objective is the peak. No link may need longer than the peak, and each flow's shares add up
    to 1. Building is apart from `solve` so that the solver can be timed alone.

    Args:
        plan: gives the fabric, the traffic and the rates. It must load at least one link.
    """

    def __init__(self, plan: Plan) -> None:
        from scipy.sparse import coo_array  # it is slow to import, and few processes need it

        self.plan = plan
        self._table = build_bundles(plan.fabric, per_node=plan.demand.shape[1] > plan.fabric.size)
        max_paths, num_links = self._table.waypoints.shape[2], len(plan.rates)
        bundle, path, link, amount = _list_all_usage(self._table, plan.demand).T
        link = link.astype(np.int64)
        # Only bundles with traffic get variables. Each has an index into the flattened shares.
        flat_index = (bundle * max_paths + path).astype(np.int64)
        self._share_index, column = np.unique(flat_index, return_inverse=True)
        num_shares = len(self._share_index)

        values = np.append(amount / plan.rates[link] / plan.seconds, -np.ones(num_links))
        rows = np.append(link, np.arange(num_links))
        columns = np.append(column, np.full(num_links, num_shares))
        time_over_peak = coo_array((values, (rows, columns))).tocsr()

        bundles, rows = np.unique(self._share_index // max_paths, return_inverse=True)
        share_sums = coo_array(
            (np.ones(num_shares), (rows, np.arange(num_shares))), (len(bundles), num_shares + 1)
        )
        self._arguments: dict[str, Any] = {
            "c": np.append(np.zeros(num_shares), 1),
            "A_ub": time_over_peak,
            "b_ub": np.zeros(num_links),
            "A_eq": share_sums,
            "b_eq": np.ones(len(bundles)),
        }

    def solve(self) -> Plan:
        """Return the optimal plan, as found by HiGHS.

        Raises:
            ArithmeticError: if HiGHS finds no solution.
        """
        from scipy.optimize import linprog  # it is slow to import, and few processes need it

        result = linprog(**self._arguments, method="highs")
        if not result.success:
            raise ArithmeticError(f"The linear program could not be solved: {result.message}")
        plan, table = self.plan, self._table
        shares = np.zeros((len(table.bundles), table.waypoints.shape[2]))
        shares.flat[self._share_index] = result.x[:-1].clip(0)
        return Plan(plan.fabric, table, plan.demand, shares, False, plan.live_rates)


def optimum(plan: Plan) -> Plan:
    """Return the best split of a plan's traffic. Its `seconds` is the LP bound."""
    return LinearProgram(plan).solve() if plan.seconds else plan


@compiled
def _list_all_usage(table: BundleTable, demand: np.ndarray) -> np.ndarray:
    """Return rows of (bundle, path, link, bytes), without paths that repeat the direct one."""
    usage = allocate_link_usage(table)
    rows = []
    for bundle in range(len(table.bundles)):
        first, end = path_range(table, bundle)
        for path in range(first, end):
            count = list_link_usage(table, demand, bundle, path, usage)
            if path == first or first > 0 or has_relay(usage, count):
                for i in range(count):
                    rows.append((float(bundle), float(path), float(usage.link[i]), usage.amount[i]))
    return np.array(rows)
