"""The planner against the LP, and schedules replayed row by row."""

import os
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest

from nimble_moe import Config, NimbleError, Planner, Topology
from nimble_moe.planning.costs import CPU_COSTS, GPU_COSTS
from nimble_moe.planning.layout import build_layout
from nimble_moe.planning.optimum import optimum
from nimble_moe.planning.pipeline import choose_pipeline
from nimble_moe.planning.schedule import ALL_RANKS, build_byte_schedule
from nimble_moe.planning.scheduler import Scheduler
from nimble_moe.planning.simulator import bound, break_even, line_rate, predict
from nimble_moe.topology.presets import PRESETS
from nimble_moe.workloads.routing import granite, skewed
from nimble_moe.workloads.traffic import hotspot, one_pair, uniform
from tests.support.commands import run

MB = 1_000_000
PAPER, TESTBED = Topology.load("paper"), Topology.load("testbed")
BRIDGED = {"kind": "partial", "bandwidth": "25 GB/s", "pairs": {"gpu0-gpu1": 12, "gpu2-gpu3": 12}}
SMALL_NODE = {"gpus_per_node": 2} | {key: PRESETS["testbed"][key] for key in ("nvlink", "nics")}


def preset(name, **changes):
    """Return a preset topology with some of its keys replaced."""
    return Topology.from_dict(PRESETS[name] | changes)


TOPOLOGIES = [
    PAPER,
    TESTBED,
    Topology.load("paper:1"),
    Topology.load("paper:4"),
    Topology.load("h100"),
    Topology.from_dict(TESTBED.to_dict() | {"links": {"node0.nic1": "2 MB/s"}}),
    Topology.from_dict(TESTBED.to_dict() | {"nics": {"per_node": 2, "bandwidth": "9 MB/s"}}),
    *map(Topology.load, ["dgx1:1", "dgx1", "p4d", "testbed-mesh8", "testbed-rail:4"]),
    *map(Topology.load, ["testbed-leaf-spine", "testbed-dragonfly"]),
    preset("testbed-dragonfly", links={"group0-group1": "1 MB/s", "node2.gpu0-gpu1": "2 MB/s"}),
    preset("paper", nodes=4, network={"kind": "rail_spine", "oversubscription": 3}),
    preset("paper", nvlink={"kind": "none"}, pcie={"bandwidth": "60 GB/s"}),
    preset("paper", nvlink=BRIDGED, pcie={"bandwidth": "60 GB/s"}),
    preset("gb200", nodes=4, nvlink_domains={"nodes_per_domain": 2}),
    preset("gb200", nodes=4, nvlink_domains={"nodes_per_domain": 4, "taper": 2}),
    preset("testbed", nodes=3, odd_nodes={"1": SMALL_NODE, "2": SMALL_NODE}),
]


def workloads(kind, topology, rng):
    """Yield eight sets of arguments for `Planner.plan`, with traffic of one kind."""
    ranks = np.arange(topology.ranks)
    size = len(ranks)
    for case in range(8):
        routing = granite(3 * case, rng.integers(100, 1024, size).tolist())
        if kind == "random":
            kept = rng.random((size, size)) < rng.choice([0.3, 1])
            yield [(rng.lognormal(16, 1, (size, size)) * kept).astype(np.int64)]
        elif kind == "hotspot":
            yield [hotspot(size, 50 * MB, rng.uniform(0.3, 1), rng.integers(size))]
        elif kind == "real":
            yield [routing.copies() * 2048]
        else:
            groupings = (ranks, Planner(topology).fabric.node_of)
            yield [routing.ends(groups, 1, True)[:, :, -1] * 2048 for groups in groupings]


@pytest.mark.parametrize("kind", ["random", "hotspot", "real", "real, sent once"])
def test_the_busiest_link_is_near_the_optimum(kind):
    rng, gaps = np.random.default_rng(0), []
    for topology in TOPOLOGIES:
        planner = Planner(topology)
        for traffic in workloads(kind, topology, rng):
            plan = planner.plan(*traffic)
            gaps.append(plan.seconds / optimum(plan).seconds - 1)
            assert plan.bound * (1 - 1e-6) <= plan.seconds / (1 + gaps[-1])
            assert plan.seconds <= planner.direct(*traffic).seconds
    print(f"{kind}: {np.mean(gaps):.2%} above the LP on average, {max(gaps):.2%} at worst")
    assert min(gaps) > -1e-6 and np.mean(gaps) <= 0.02 and max(gaps) <= 0.05


@pytest.mark.parametrize(("destination", "gain"), [(1, 3), (4, 4)])
def test_the_lp_finds_the_known_limits(destination, gain):
    direct = Planner(TESTBED).direct(one_pair(8, 0, destination, 90 * MB))
    assert direct.seconds / optimum(direct).seconds == pytest.approx(gain)


@pytest.mark.parametrize("topology", TOPOLOGIES, ids=str)
def test_flows_add_up_to_the_traffic_and_to_the_loads(topology):
    (traffic,) = next(workloads("random", topology, np.random.default_rng(1)))
    plan = Planner(topology).plan(traffic)
    delivered, sent = np.diag(traffic.diagonal()), np.zeros_like(traffic)
    for path, amount in plan.flows():
        delivered[path[0], path[-1]] += amount
        sent[path[:-1], path[1:]] += amount
    assert np.array_equal(delivered, traffic)
    assert plan.fabric.loads(sent) == pytest.approx(plan.loads, abs=100)


@pytest.mark.parametrize("topology", TOPOLOGIES, ids=str)
def test_the_fabrics_table_is_the_topologys_links(topology):
    fabric = Planner(topology).fabric
    for a, b in np.ndindex(fabric.size, fabric.size):
        crossed = [fabric.links[link] for link in fabric.crossed[a, b] if link >= 0]
        assert crossed == list(topology.links(a, b))


@pytest.mark.parametrize("kind", ["random", "hotspot"])
def test_bundles_in_large_groups_lose_next_to_nothing(kind):
    topology = preset("testbed", nodes=9, links={"node3.nic1": "2 MB/s"})
    (traffic,) = next(workloads(kind, topology, np.random.default_rng(2)))
    plan = Planner(topology).plan(traffic)
    best = optimum(plan)
    assert len(plan.shares) < len(best.shares) / 2 and plan.seconds <= 1.05 * best.seconds
    delivered = np.diag(traffic.diagonal())
    for path, amount in plan.flows():
        delivered[path[0], path[-1]] += amount
    assert np.array_equal(delivered, traffic)


def test_on_pure_rails_no_hop_changes_rail_between_nodes():
    plan = Planner(Topology.load("testbed-rail")).plan(uniform(8, 100 * MB))
    hops = {hop for path, _ in plan.flows() for hop in pairwise(path)}
    assert all(a // 4 == b // 4 or a % 4 == b % 4 for a, b in hops)
    with pytest.raises(NimbleError, match="rank 0 cannot reach rank 5"):
        Planner(Topology.load("testbed-rail"), [0, 5])


def test_under_pxn_a_round_trip_is_spread_even_if_the_dispatch_alone_is_not():
    traffic = np.zeros((8, 8), int)
    traffic[0, 4:] = 100 * MB
    assert Planner(PAPER).plan(traffic).direct
    assert not Planner(PAPER).plan(traffic.T).direct
    assert not Planner(PAPER.for_round_trips()).plan(traffic).direct


def test_a_dragonfly_detours_through_every_third_group():
    plan = Planner(Topology.load("testbed-dragonfly")).plan(one_pair(8, 0, 2, 90 * MB))
    assert {rank // 2 for path, _ in plan.flows() for rank in path} == {0, 1, 2, 3}
    assert plan.seconds == pytest.approx(90 / 18, rel=0.02)


def test_live_rates_steer_round_a_slow_link():
    planner, traffic = Planner(TESTBED), uniform(8, 100 * MB)
    slow = [link.cable == "node0.nic1" for link in planner.fabric.links]
    rates = planner.fabric.rates / np.where(slow, 4, 1)
    gain = planner.direct(traffic, rates=rates).seconds / planner.plan(traffic, rates=rates).seconds
    assert gain == pytest.approx(3.25, rel=0.02)


def test_too_large_a_group_is_refused_at_once():
    with pytest.raises(NimbleError, match="may have 2048 ranks"):
        Planner(Topology.load("h100:60000"))


def test_plans_are_the_same_bits_on_another_kind_of_cpu():
    code = (
        "import hashlib, numpy as np; from nimble_moe import Planner, Topology\n"
        "traffic = np.random.default_rng(0).integers(1 << 30, size=(20, 16, 16)) ** 2 >> 30\n"
        "planner = Planner(Topology.load('dgx1'))\n"
        "print(hashlib.sha256(np.stack([planner.plan(t).shares for t in traffic])).hexdigest())"
    )
    oldest = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    assert len({run(sys.executable, "-c", code, env=os.environ | cpu) for cpu in ({}, oldest)}) == 1


def test_small_balanced_and_switched_traffic_stays_direct():
    assert Planner(PAPER).plan(one_pair(8, 0, 4, 1000)).flows() == [((0, 4), 1000)]
    assert not Planner(PAPER, config=Config(min_bytes=0)).plan(one_pair(8, 0, 4, 1000)).direct
    assert Planner(PAPER).plan(uniform(8, 100 * MB)).direct
    assert Planner(Topology.load("h100:1")).plan(hotspot(8, 100 * MB, 0.9)).direct
    assert Planner(PAPER).plan(np.zeros((8, 8), int)).flows() == []


def test_hysteresis_keeps_routes_through_noise_but_not_through_change():
    rng, planner = np.random.default_rng(0), Planner(PAPER)
    traffic = one_pair(8, 0, 4, 90 * MB) + uniform(8, 5 * MB)
    first = planner.plan(traffic).shares
    noisy = (traffic * rng.uniform(0.995, 1.005, (8, 8))).astype(np.int64)
    assert np.array_equal(planner.plan(noisy).shares, first)
    assert not np.array_equal(Planner(PAPER).plan(noisy).shares, first)
    assert not np.array_equal(planner.plan(traffic.T).shares, first)


@pytest.mark.parametrize(
    ("routes", "path"), [("source_rail", (1, 5, 6)), ("destination_rail", (1, 2, 6))]
)
def test_fixed_policies(routes, path):
    plan = Planner(PAPER, config=Config(routes=routes)).plan(one_pair(8, 1, 6, MB))
    assert plan.flows() == [(path, MB)]


@pytest.mark.parametrize(
    ("traffic", "message"),
    [
        (np.ones((4, 4), int), "needs"),
        (np.ones((8, 8)), "integers"),
        (-np.eye(8, dtype=int), "neg"),
    ],
)
def test_bad_traffic(traffic, message):
    with pytest.raises(NimbleError, match=message):
        Planner(PAPER).plan(traffic)


@pytest.mark.parametrize("topology", TOPOLOGIES, ids=str)
def test_a_schedule_forwards_only_what_has_arrived_and_delivers_each_row_once(topology):
    units = hotspot(topology.ranks, 300, 0.8) + one_pair(topology.ranks, 1, 2, 5000)
    units += one_pair(topology.ranks, 1, topology.ranks - 1, 5000)
    plan = Planner(topology, config=Config(min_bytes=0)).plan(units)
    pipeline = choose_pipeline(plan, CPU_COSTS, rounds=6)
    hops, for_rank = (
        build_byte_schedule(plan, pipeline, units, rank).hops for rank in (ALL_RANKS, 2)
    )
    columns = ["round", "sender", "receiver", "source", "target", "start", "rows"]
    own_hops = [
        each[(each["sender"] == 2) | (each["receiver"] == 2)][columns] for each in (hops, for_rank)
    ]
    assert own_hops[0].tolist() == own_hops[1].tolist()
    delivered = np.zeros((*units.shape, units.max()), int)
    np.fill_diagonal(units, 0)  # what a rank keeps takes no hop
    for t, sender, receiver, source, target, start, rows, parent in hops.tolist():
        if parent < 0:
            assert sender == source
        else:
            before = hops[parent]
            assert (before["round"], before["receiver"], before["rows"]) == (t - 1, sender, rows)
        delivered[source, target, start : start + rows] += receiver == target
    assert np.array_equal(delivered, np.arange(units.max()) < units[:, :, None])


@pytest.mark.parametrize("topology", TOPOLOGIES, ids=str)
def test_every_rank_counts_the_same_rows_though_it_keeps_only_its_own_hops(topology):
    planner, size = Planner(topology, config=Config(min_bytes=0)), topology.ranks
    units = skewed(0, [900, *[100] * (size - 1)], np.ones(2 * size), top_k=3).copies()
    plan = planner.plan(units * 2048)
    pipeline = choose_pipeline(plan, CPU_COSTS, rounds=6)
    whole = build_byte_schedule(plan, pipeline, units, ALL_RANKS)
    for rank in range(size):
        for_rank = build_byte_schedule(plan, pipeline, units, rank)
        assert np.array_equal(for_rank.rows, whole.rows)
        assert build_layout(for_rank, rank).rounds == build_layout(whole, rank).rounds


def test_fast_links_get_few_rounds_and_small_transfers_none():
    units = one_pair(8, 0, 4, 400_000)
    fast = Scheduler(PAPER, None, Config(), GPU_COSTS)
    slow = Scheduler(TESTBED, None, Config(), CPU_COSTS)
    assert 3 <= fast.schedule_bytes(units, 512).rounds < slow.schedule_bytes(units, 512).rounds
    assert fast.schedule_bytes(units // 100, 512) is None


@pytest.mark.parametrize("workload", [one_pair(8, 0, 4, 50_000), granite(0, [1024] * 8)])
def test_predictions_lie_between_the_bound_and_direct(workload):
    nimble, stock = (predict(TESTBED, CPU_COSTS, each, workload, 2048) for each in (Config(), None))
    assert bound(TESTBED, workload, 2048) < nimble < line_rate(TESTBED, workload, 2048) < stock
    even = break_even(PAPER, GPU_COSTS, Config(), workload)
    for row_bytes, wins in ((even // 2, False), (even * 2, True)):
        nimble, stock = (
            predict(PAPER, GPU_COSTS, c, workload, row_bytes) for c in (Config(), None)
        )
        assert (nimble < stock) == wins


def test_planning_and_the_command_line_do_not_import_torch():
    modules = "nimble_moe.planning.simulator, nimble_moe.cli.bench, nimble_moe.cli.topo"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
