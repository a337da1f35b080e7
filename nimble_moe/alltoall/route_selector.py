"""Picks the route of one all-to-all of plain bytes, with the cost model and the group's tuner."""

import numpy as np

from nimble_moe.group.context import GroupContext
from nimble_moe.group.route_tuner import Shape, Tuning, size_class
from nimble_moe.planning.pipeline import MOST_ROUNDS
from nimble_moe.planning.scheduler import RouteDecision, Scheduler
from nimble_moe.planning.token_costs import Prediction
from nimble_moe.planning.token_planner import Candidate
from nimble_moe.planning.token_split import ONE_HOP, PLANNER


def choose_route(
    context: GroupContext, scheduler: Scheduler, units: np.ndarray, unit: int
) -> RouteDecision:
    """The cost model decides whether to relay, unless the tuner has measured better."""
    size = size_class(int(units.sum()) * unit // len(units))
    tuning, conditions = (
        context.tuner.tuning(Shape("all-to-alls", size)),
        context.conditions(scheduler),
    )
    tuned = context.tuner.measures and context.config.routes == "planned" and not conditions.direct
    candidate = tuning.candidate if tuned and not tuning.is_due else None
    if candidate is not None and candidate.route == ONE_HOP:
        conditions = conditions._replace(direct=True)
    rounds = 0 if candidate is None or candidate == tuning.reference else candidate.chunks
    decision = scheduler.decide_bytes(units, unit, conditions, rounds)
    schedule = decision.schedule
    if schedule is not None and tuned and tuning.is_due:
        _start_trial(tuning, scheduler, decision, units, unit)
    if context.steering:
        took_it = candidate is not None and decision.relays == (candidate.route != ONE_HOP)
        context.steering.expect(decision.seconds, tuning if took_it else None, candidate)
    context.tuner.chose(*((ONE_HOP, 1) if schedule is None else (PLANNER, schedule.rounds)))
    return decision


def _start_trial(
    tuning: Tuning, scheduler: Scheduler, decision: RouteDecision, units: np.ndarray, unit: int
) -> None:
    """The candidates are the cost model's rounds, half and twice as many, and one hop."""
    assert decision.schedule is not None
    plan, rounds, direct = decision.schedule.plan, decision.schedule.rounds, decision.direct
    last, own = tuning.winner, Candidate(PLANNER, rounds)
    seconds = {
        own: decision.seconds,
        Candidate(ONE_HOP, 1): direct.seconds + scheduler.costs.round_seconds,
    }
    if last is not None and last == tuning.reference:
        last = tuning.winner = own
    others = {rounds // 2, min(2 * rounds, MOST_ROUNDS), last.chunks if last else 1}
    for count in others - {0, 1, rounds}:
        other = scheduler.in_rounds(plan, direct, units, unit, count)
        seconds[Candidate(PLANNER, count)] = (other or decision).seconds
    tuning.reference, tuning.no_gain = own, "relayed routes were measured to be no quicker"
    tuning.start({each: Prediction(value, 0.0) for each, value in seconds.items()})
