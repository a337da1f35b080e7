"""The tuner, on a machine whose times are made up."""

import numpy as np

from nimble_moe.group.route_tuner import FEWEST_CALLS_APART, SAMPLES, Shape, Tuning
from nimble_moe.planning.token_costs import Prediction
from nimble_moe.planning.token_planner import Candidate

RAILS_4, RAILS_2, RAILS_8 = (Candidate("rails", chunks) for chunks in (4, 2, 8))
ONE_HOP = Candidate("one hop", 1)
MODEL = {RAILS_4: 1.0, RAILS_2: 1.05, RAILS_8: 1.1, ONE_HOP: 2.0}


class Machine:
    """As on GPUs, times are heard two calls late. Traffic varies threefold from call to call."""

    def __init__(self, measures=True):
        self.tuning, self._unheard = Tuning(Shape("dispatches", 10), measures), []
        self._rng = np.random.default_rng(0)

    def run(self, calls, seconds):
        taken = []
        for _ in range(calls):
            traffic = self._rng.uniform(1, 3)
            if len(self._unheard) == 2:
                self.tuning.record(*self._unheard.pop(0))
            if self.tuning.is_due:
                self.tuning.start(
                    {c: Prediction(traffic * s, traffic * s) for c, s in MODEL.items()}
                )
            taken.append(candidate := self.tuning.candidate)
            noise = self._rng.uniform(1, 1.02)
            self._unheard.append((candidate, seconds[candidate] * noise / MODEL[candidate]))
        return taken


def test_a_model_that_is_right_costs_no_trial_of_a_rival():
    assert set(Machine().run(FEWEST_CALLS_APART, MODEL)) == {RAILS_4}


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
    machine.run(50, MODEL)
    assert machine.run(30, {RAILS_4: 9, RAILS_2: 9, RAILS_8: 9, ONE_HOP: 5})[-1] == ONE_HOP
    assert machine.run(50, MODEL)[-1] == RAILS_4


def test_a_rare_rematch_finds_a_route_that_the_model_underrates():
    taken = Machine().run(2000, MODEL | {ONE_HOP: 0.5})
    assert ONE_HOP not in taken[:FEWEST_CALLS_APART] and taken[-1000:].count(ONE_HOP) > 980


def test_looking_again_costs_under_one_percent():
    taken = Machine().run(20_000, MODEL)
    assert taken.count(ONE_HOP) > SAMPLES and np.mean([MODEL[each] for each in taken]) < 1.01


def test_without_the_guard_the_model_decides():
    taken = Machine(measures=False).run(2000, {RAILS_4: 9, RAILS_2: 9, RAILS_8: 9, ONE_HOP: 1})
    assert set(taken) == {RAILS_4}
