"""The loan planner, and the simulator's use of it."""

import numpy as np
import pytest

from nimble_moe import Config, Topology
from nimble_moe.planning.costs import CPU_COSTS, GPU_COSTS
from nimble_moe.planning.loans import BORROWER, EXPERT, ROWS, SLOT, ExpertShape, LoanPlanner
from nimble_moe.planning.routing_counts import routing_with_loans
from nimble_moe.planning.token_planner import TokenPlanner
from nimble_moe.workloads.models import MODELS
from nimble_moe.workloads.routing import GRANITE_LAYERS, balanced, granite, skewed, zipf

DEEPSEEK_V3 = ExpertShape(7168, 3 * 7168 * 2048, 2)
GRANITE = ExpertShape(1024, 3 * 1024 * 512, 2)


def planner_for(topology, experts, spare=1, shape=GRANITE, costs=CPU_COSTS, ranks=None, **settings):
    tokens = TokenPlanner(Topology.load(topology), ranks, Config(**settings), costs)
    return LoanPlanner(tokens, experts, spare, shape)


@pytest.mark.parametrize(
    ("nodes", "placed", "goal"), [(1, 1.5, 1.05), (2, 1.9, 1.15), (4, 2.7, 1.3)]
)
def test_one_spare_slot_balances_granite(nodes, placed, goal):
    planner, skews = planner_for(f"h100:{nodes}", 32), []
    for layer in range(GRANITE_LAYERS):
        rows = granite(layer, [1024] * 8 * nodes).rows_per_expert()
        before, after = rows.reshape(8 * nodes, -1).sum(1), planner.plan(rows).rows_per_rank
        skews.append([before.max() / before.mean(), after.max() / after.mean()])
    before, after = np.mean(skews, axis=0)
    assert before > placed and after <= goal


def test_the_modules_example():
    rows = np.array([900, 300, 200, 200])
    loans = planner_for("testbed-switch4:1", 4, matmul_tflops=0.006).plan(rows)
    assert loans.table.tolist() == [[0, 2, 0, 450], [2, 3, 0, 200]]
    assert loans.rows_per_rank.tolist() == [450, 300, 450, 400]
    assert planner_for("paper:1", 4).plan(rows).rows_per_rank.max() < 404


@pytest.mark.parametrize("seed", range(40))
def test_loans_stay_in_their_node_and_slots_and_never_cost_time(seed):
    rng = np.random.default_rng(seed)
    ranks = sorted(rng.choice(24, rng.integers(1, 25), replace=False).tolist())
    local, spare = rng.integers(1, 5, 2).tolist()
    experts, tflops = local * len(ranks), 10 ** rng.uniform(-2, 3)
    planner = planner_for("h100:3", experts, spare, ranks=ranks, matmul_tflops=tflops)
    popularity = zipf(seed, experts, rng.choice([0, 1, 3]))
    routing = skewed(seed, rng.integers(0, 300, len(ranks)).tolist(), popularity, min(experts, 3))
    rows = routing.rows_per_expert()
    loans = planner.plan(rows)
    expert, borrower, slot, taken = (loans.table[:, i] for i in (EXPERT, BORROWER, SLOT, ROWS))
    owner, node = expert // local, np.array(ranks) // 8
    assert (node[owner] == node[borrower]).all() and (owner != borrower).all() and (taken > 0).all()
    assert (np.bincount(expert, taken, experts) <= rows).all()
    for rank in range(len(ranks)):
        assert slot[borrower == rank].tolist() == [*range(spare)][: (borrower == rank).sum()]
    assert (loans.seconds < loans.placed_seconds) == bool(len(loans.table))
    assert loans.seconds >= loans.rows_per_rank.max() * planner.costs.per_row
    lent = routing_with_loans(routing, loans, spare)
    assert lent.copies().sum(axis=0).tolist() == loans.rows_per_rank.tolist()


def test_a_loan_must_be_worth_its_weights():
    def num_loans(topology, tokens, shape=DEEPSEEK_V3, **settings):
        rows = granite(3, [tokens] * 16).rows_per_expert()
        return len(planner_for(topology, 32, 1, shape, GPU_COSTS, **settings).plan(rows).table)

    assert num_loans("h100:2", 4096) > 0
    assert num_loans("h100:2", 256) == 0  # too few rows
    assert num_loans("h100:2", 1024, GRANITE) == 0  # small experts, which take too little time
    assert num_loans("testbed-switch:2", 4096) == 0  # slow links
    assert num_loans("h100:2", 4096, matmul_tflops=1e5) == 0  # quick GPUs
    even = balanced(0, [4096] * 16, 32, 8).rows_per_expert()
    assert not len(planner_for("h100:2", 32).plan(even).table)


def test_a_node_lends_only_if_the_layer_would_wait_for_it():
    rows = np.array([700, 100, 100, 100, 800, 800, 800, 800])
    assert not len(planner_for("paper:2", 8).plan(rows).table)
    rows[0] = 1000
    assert planner_for("paper:2", 8).plan(rows).table.tolist() == [[0, 1, 0, 200]]


@pytest.mark.parametrize(
    ("name", "skew", "reached"), [("deepseek-v3", 2, 2), ("mixtral-8x7b", 9, 4)]
)
def test_a_models_skewed_routing_has_the_skew_and_keeps_to_its_groups(name, skew, reached):
    model = MODELS[name]
    routing = model.skewed_routing(0, 8, 512, skew)
    rows = routing.copies().sum(axis=0)
    assert rows.max() / rows.mean() == pytest.approx(reached, rel=0.05)
    groups = np.concatenate(routing.expert_ids) // (model.experts // model.groups[1])
    assert max(len(set(token)) for token in groups.tolist()) <= model.groups[0]
