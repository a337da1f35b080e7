"""The exact optimum, by linear programming. Too slow for a step, it judges the planner."""

import numpy as np
from scipy.optimize import linprog
from scipy.sparse import coo_array, hstack

from nimble_moe.planning.planner import Plan


def optimum(plan: Plan) -> Plan:
    """The best split of the same traffic over the same routes. Its `seconds` is the LP bound."""
    if plan.seconds == 0:
        return plan
    routes, rates = plan.routes, plan.fabric.rates
    count = len(plan.shares)
    route_of_use = np.repeat(np.arange(count), np.diff(routes.first_use))
    seconds = plan.demand.ravel()[routes.use_flow] / rates[routes.use_link] / plan.seconds
    flows, flow_of = np.unique(routes.flow_of, return_inverse=True)

    # The unknowns are the shares, then the peak. No link is above it, and each flow is whole.
    busy = coo_array((seconds, (routes.use_link, route_of_use)), shape=(len(rates), count))
    whole = coo_array((np.ones(count), (flow_of, np.arange(count))), shape=(len(flows), count + 1))
    result = linprog(
        np.append(np.zeros(count), 1),
        A_ub=hstack([busy, coo_array(-np.ones((len(rates), 1)))]),
        b_ub=np.zeros(len(rates)),
        A_eq=whole,
        b_eq=np.ones(len(flows)),
        method="highs",
    )
    if not result.success:
        raise ArithmeticError(f"The LP did not solve: {result.message}")
    return Plan(plan.fabric, routes, plan.demand, result.x[:count].clip(0), direct=False)
