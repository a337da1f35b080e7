"""The closed form against the LP, and what a rank needs to know for it. No ranks are started."""

import numpy as np
import pytest

from nimble_moe import Config, Topology
from nimble_moe.planning.costs import GPU_COSTS
from nimble_moe.planning.optimum import optimum
from nimble_moe.planning.route_names import ONE_HOP, PLANNER, RAILS, ROUTES, SOURCE_RAIL
from nimble_moe.planning.routing_counts import token_traffic
from nimble_moe.planning.schedule import ALL_RANKS
from nimble_moe.planning.scheduler import LinkConditions
from nimble_moe.planning.token_blocks import OTHER_NODES, ROWS, BlockCounts, chunk_edges
from nimble_moe.planning.token_planner import TokenPlanner
from nimble_moe.planning.token_split import (
    EGRESS,
    END_BLOCK,
    FIRST_BLOCK,
    INGRESS,
    SOURCE,
    TARGET,
    split,
)
from nimble_moe.workloads.routing import Routing, balanced
from tests.planning.test_planning import TOPOLOGIES, preset


def traffic_on(topology, routing, conditions=None, **settings):
    planner = TokenPlanner(topology, None, Config(**settings), GPU_COSTS)
    if conditions:
        planner.conditions = conditions
    return token_traffic(planner, routing, 14336)


def ragged(topology, experts=128, top_k=8):
    """Return a routing in which the ranks hold very different numbers of tokens."""
    shares = np.random.default_rng(0).lognormal(0, 1, topology.ranks)
    return balanced(0, np.rint(shares / shares.mean() * 1024).astype(int), experts, top_k)


def busiest_nic(traffic, route):
    nics = [".nic" in link.name for link in traffic.planner.fabric.links]
    return traffic.load(route).link_seconds[0, :, :-1].sum(axis=0)[nics].max() * 14336


@pytest.mark.parametrize("nodes", [2, 4])
@pytest.mark.parametrize("slow", [{}, {"node1.nic3": "12.5 GB/s"}])
def test_the_closed_form_is_near_the_lp(nodes, slow):
    topology = preset("b200", nodes=nodes, links=slow, network={})
    for routing in (ragged(topology), balanced(0, [1024] * topology.ranks, 128, 8)):
        traffic = traffic_on(topology, routing)
        assert busiest_nic(traffic, RAILS) <= 1.08 * optimum(traffic.plan).seconds


def test_the_worked_example_of_the_closed_form():
    """The example is in the docstring of token_split.py."""
    planner = TokenPlanner(Topology.load("testbed"), [0, 1, 4, 5], Config(), GPU_COSTS)
    second_node, blocks = 5, 8  # the targets are four ranks, and then two nodes
    rows = np.zeros((4, planner.targets, blocks), np.int32)
    rows[0, second_node], rows[1, second_node] = 100, 25
    summary = np.zeros((4, 3, 5), np.int32)
    summary[:, ROWS, OTHER_NODES] = rows.sum(axis=(1, 2))
    offsets = blocks * np.arange(4 * planner.targets, dtype=np.int32).reshape(4, -1)
    counts = BlockCounts(rows.cumsum(2, np.int32).ravel(), offsets, summary, blocks)
    shares, edges = planner.rail_pair_shares().shares, chunk_edges(4, blocks, 1)
    pieces = split(planner.rails, counts, edges, ROUTES.index(RAILS), shares, 0.0, ALL_RANKS)
    assert pieces[:, [SOURCE, FIRST_BLOCK, END_BLOCK, EGRESS, INGRESS]].tolist() == [
        [0, 0, 5, 0, 2],
        [1, 0, 8, 1, 3],
        [0, 5, 8, 1, 3],
    ]


def test_even_sources_stay_on_their_rails():
    traffic = traffic_on(Topology.load("h100:8"), balanced(0, [4096] * 64, 256, 8))
    pieces = traffic.pieces(RAILS, 2, ALL_RANKS)
    assert (pieces[:, EGRESS] == pieces[:, SOURCE]).all()
    assert {each.route for each in traffic.candidates(traffic.routes())} == {ONE_HOP, RAILS}


def test_even_sources_that_each_prefer_a_node_are_spread():
    topology = preset("testbed", nodes=5)
    ids = [np.full((512, 1), (rank % 4 + (rank % 4 >= rank // 4)) * 4) for rank in range(20)]
    traffic = traffic_on(topology, Routing(20, ids))
    assert busiest_nic(traffic, SOURCE_RAIL) > 3 * busiest_nic(traffic, RAILS)


def test_a_link_that_drops_packets_gets_no_token():
    def conditions(fabric):
        return LinkConditions(
            avoided=np.array([link.cable == "node1.nic1" for link in fabric.links])
        )

    traffic = traffic_on(Topology.load("testbed"), balanced(0, [512] * 8, 32, 8), conditions)
    fabric = traffic.planner.fabric
    assert not fabric.loads(traffic.load(RAILS).sent)[conditions(fabric).avoided].any()


def test_the_planner_is_a_candidate_where_the_closed_form_is_far_from_the_bound():
    hot_pair = Routing(8, [np.full((4096 * (rank < 2), 1), 2) for rank in range(8)])
    for topology in ("testbed-dragonfly", "testbed"):
        traffic = traffic_on(Topology.load(topology), hot_pair)
        best = traffic.candidates(traffic.routes())[0]
        assert best.route == PLANNER
        assert 1.3 * traffic.predict(best).total < traffic.predict(best._replace(route=RAILS)).total


@pytest.mark.parametrize("topology", TOPOLOGIES, ids=str)
def test_each_rank_finds_its_own_pieces_from_its_nodes_counts(topology):
    traffic = traffic_on(topology, ragged(topology, 2 * topology.ranks, 3))
    planner, counts, size = traffic.planner, traffic.counts, topology.ranks
    for route in planner.routes():
        whole = traffic.pieces(route, 3, ALL_RANKS)
        assigned = np.zeros((size, planner.targets, counts.blocks), int)
        for source, target, first, end in whole[:, [SOURCE, TARGET, FIRST_BLOCK, END_BLOCK]]:
            assigned[source, target, first:end] += 1
        assert assigned.max() == 1
        for rank in range(size) if route != PLANNER else ():
            known = np.zeros(counts.at.shape, bool)
            for source in range(size):
                known[source, planner.lists_needed(source, rank)] = True
            hidden = np.where(known.ravel().repeat(counts.blocks), counts.ends, -99)
            traffic.counts = counts._replace(ends=hidden)
            own, node = traffic.pieces(route, 3, rank), size + planner.fabric.node_of[rank]
            passing_rank = [
                each[
                    (each[:, [SOURCE, TARGET, EGRESS, INGRESS]] == rank).any(1)
                    | (each[:, TARGET] == node)
                ]
                for each in (own, whole)
            ]
            assert np.array_equal(*passing_rank)
        traffic.counts = counts


def test_the_counts_that_a_rank_receives_grow_no_faster_than_the_group():
    for_each_rank = []
    for nodes in (2, 4, 8, 32, 64):
        planner = TokenPlanner(Topology.load(f"h100:{nodes}"), None, Config(), GPU_COSTS)
        lists = sum(len(planner.lists_needed(source, 1)) for source in range(8 * nodes))
        assert lists <= 11 * 8 * nodes
        for_each_rank.append(lists * planner.blocks / nodes)
    assert max(for_each_rank) == for_each_rank[0]
