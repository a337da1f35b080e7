"""Chooses the route of an all-to-all of plain bytes: one hop, or the planner's relays.

The cost model decides for each call whether to relay, and in how many rounds. The route tuner times
the calls that the model would relay, and overrules the model where it has measured better.

Here a candidate's chunks are its rounds, and `Tuning.reference` is the candidate that the cost
model chose when the trial began. That candidate stands for "as many rounds as the model chooses",
since the best number changes with the traffic.
"""

import numpy as np

from nimble_moe.group.context import GroupContext
from nimble_moe.group.route_tuner import CallShape, Tuning, size_class
from nimble_moe.planning.pipeline import MAX_ROUNDS
from nimble_moe.planning.route_names import ONE_HOP, PLANNER
from nimble_moe.planning.scheduler import RouteDecision, Scheduler
from nimble_moe.planning.token_costs import PredictedTimes
from nimble_moe.planning.token_planner import Candidate


def choose_route(
    context: GroupContext, scheduler: Scheduler, units: np.ndarray, unit_bytes: int
) -> RouteDecision:
    """Choose a call's route and schedule it. All ranks must call this, and get the same result.

    Args:
        context: The group context.
        scheduler: The context's scheduler for the call's device.
        units: [sources, destinations] int64: the traffic, in units.
        unit_bytes: The size of a unit.

    Returns:
        The decision, whose schedule is None for one direct round.
    """
    tuning = _tuning_for(context, units, unit_bytes)
    conditions = context.conditions(scheduler)
    is_tuned = (
        context.tuner.runs_trials and context.config.routes == "planned" and not conditions.direct
    )
    candidate = tuning.candidate if is_tuned and not tuning.is_due else None
    if candidate is not None and candidate.route == ONE_HOP:
        conditions = conditions._replace(direct=True)
    model_chooses_rounds = candidate == tuning.reference
    num_rounds = 0 if candidate is None or model_chooses_rounds else candidate.chunks
    decision = scheduler.decide_bytes(units, unit_bytes, conditions, num_rounds)

    if decision.relays and is_tuned and tuning.is_due:
        _start_trial(tuning, scheduler, decision, units, unit_bytes)
    if context.steering:
        # The model may still have sent this call directly. Then its time is not the candidate's.
        took_candidate = candidate is not None and decision.relays == (candidate.route != ONE_HOP)
        context.steering.set_prediction(
            decision.seconds, tuning if took_candidate else None, candidate
        )
    if decision.schedule is None:
        context.tuner.record_choice(ONE_HOP, 1)
    else:
        context.tuner.record_choice(PLANNER, decision.schedule.rounds)
    return decision


def is_on_trial(
    context: GroupContext, decision: RouteDecision, units: np.ndarray, unit_bytes: int
) -> bool:
    """Return whether a call is part of a trial, given `choose_route`'s arguments and its result."""
    candidate = _tuning_for(context, units, unit_bytes).on_trial
    return candidate is not None and (decision.relays or candidate.route == ONE_HOP)


def _tuning_for(context: GroupContext, units: np.ndarray, unit_bytes: int) -> Tuning:
    bytes_per_rank = int(units.sum()) * unit_bytes // len(units)
    return context.tuner.tuning(CallShape("all-to-alls", size_class(bytes_per_rank)))


def _start_trial(
    tuning: Tuning,
    scheduler: Scheduler,
    decision: RouteDecision,
    units: np.ndarray,
    unit_bytes: int,
) -> None:
    """Start a trial of the model's rounds, half and twice as many, one hop and the last winner."""
    assert decision.schedule is not None
    plan, num_rounds = decision.schedule.plan, decision.schedule.rounds
    model_choice = Candidate(PLANNER, num_rounds)
    seconds = {
        model_choice: decision.seconds,
        Candidate(ONE_HOP, 1): decision.direct.seconds + scheduler.costs.round_seconds,
    }
    if tuning.winner is not None and tuning.winner == tuning.reference:
        tuning.winner = model_choice
    winner_rounds = tuning.winner.chunks if tuning.winner else 1
    round_counts = {num_rounds // 2, min(2 * num_rounds, MAX_ROUNDS), winner_rounds}
    for count in round_counts - {0, 1, num_rounds}:  # a relay needs at least two rounds
        alternative = scheduler.schedule_in_rounds(plan, decision.direct, units, unit_bytes, count)
        seconds[Candidate(PLANNER, count)] = (alternative or decision).seconds
    tuning.reference = model_choice
    tuning.no_gain_reason = "relayed routes were measured to be no quicker"
    tuning.start({candidate: PredictedTimes(value, 0.0) for candidate, value in seconds.items()})
