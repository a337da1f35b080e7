"""The route tuner, on a simulated machine whose times are made up."""

import numpy as np

from nimble_moe.group.route_tuner import (
    CALLS_PER_CANDIDATE,
    MIN_CALLS_BETWEEN_TRIALS,
    CallShape,
    Tuning,
)
from nimble_moe.planning.token_costs import PredictedTimes
from nimble_moe.planning.token_planner import Candidate

RAILS_4, RAILS_2, RAILS_8 = (Candidate("rails", chunks) for chunks in (4, 2, 8))
ONE_HOP = Candidate("one hop", 1)
PREDICTED = {RAILS_4: 1.0, RAILS_2: 1.05, RAILS_8: 1.1, ONE_HOP: 2.0}


class Machine:
    """As on GPUs, times arrive two calls late. Traffic varies threefold from call to call."""

    def __init__(self, runs_trials=True):
        self.tuning, self._pending = Tuning(CallShape("dispatches", 10), runs_trials), []
        self._rng = np.random.default_rng(0)

    def run(self, calls, seconds):
        """Return the candidate that each call took. `seconds` has the candidates' true times."""
        taken = []
        for _ in range(calls):
            traffic = self._rng.uniform(1, 3)
            if len(self._pending) == 2:
                self.tuning.record(*self._pending.pop(0))
            if self.tuning.is_due:
                self.tuning.start(
                    {c: PredictedTimes(traffic * s, traffic * s) for c, s in PREDICTED.items()}
                )
            taken.append(candidate := self.tuning.candidate)
            noise = self._rng.uniform(1, 1.02)
            self._pending.append((candidate, seconds[candidate] * noise / PREDICTED[candidate]))
        return taken


def test_a_model_that_is_right_costs_no_trial_of_another_candidate():
    assert set(Machine().run(MIN_CALLS_BETWEEN_TRIALS, PREDICTED)) == {RAILS_4}


def test_it_finds_one_hop_where_nvlink_is_slower_than_described():
    taken = Machine().run(200, {RAILS_4: 9, RAILS_2: 9, RAILS_8: 9, ONE_HOP: 5})
    assert set(taken[10:]) == {ONE_HOP}


def test_it_finds_fewer_chunks_where_rounds_cost_more_than_assumed():
    taken = Machine().run(200, {RAILS_4: 1.5, RAILS_2: 1.3, RAILS_8: 1.9, ONE_HOP: 2.2})
    assert set(taken[6:]) == {RAILS_2} and not {ONE_HOP, RAILS_8} & set(taken)


def test_it_finds_more_chunks_where_half_as_many_are_slower():
    taken = Machine().run(200, {RAILS_4: 1.5, RAILS_2: 1.9, RAILS_8: 1.3, ONE_HOP: 2.2})
    assert set(taken[20:]) == {RAILS_8}


def test_it_follows_a_machine_that_changes():
    machine = Machine()
    machine.run(50, PREDICTED)
    assert machine.run(30, {RAILS_4: 9, RAILS_2: 9, RAILS_8: 9, ONE_HOP: 5})[-1] == ONE_HOP
    assert machine.run(50, PREDICTED)[-1] == RAILS_4


def test_a_routine_trial_finds_a_route_that_the_model_underrates():
    taken = Machine().run(2000, PREDICTED | {ONE_HOP: 0.5})
    assert ONE_HOP not in taken[:MIN_CALLS_BETWEEN_TRIALS] and taken[-1000:].count(ONE_HOP) > 980


def test_routine_trials_cost_under_one_percent():
    taken = Machine().run(20_000, PREDICTED)
    assert (
        taken.count(ONE_HOP) > CALLS_PER_CANDIDATE
        and np.mean([PREDICTED[each] for each in taken]) < 1.01
    )


def test_without_trials_the_model_decides():
    taken = Machine(runs_trials=False).run(2000, {RAILS_4: 9, RAILS_2: 9, RAILS_8: 9, ONE_HOP: 1})
    assert set(taken) == {RAILS_4}
