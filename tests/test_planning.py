"""The planner against the LP, and schedules replayed row by row."""

import subprocess
import sys

import numpy as np
import pytest

from nimble_moe import Config, NimbleError, Planner, Topology
from nimble_moe.planning.optimum import optimum
from nimble_moe.planning.pipeline import CPU_COSTS, GPU_COSTS
from nimble_moe.planning.scheduler import Scheduler
from nimble_moe.planning.simulator import bound, break_even, line_rate, predict
from nimble_moe.workloads.routing import granite
from nimble_moe.workloads.traffic import hotspot, one_pair, uniform

MB = 1_000_000
PAPER, TESTBED = Topology.load("paper"), Topology.load("testbed")
TOPOLOGIES = [
    PAPER,
    TESTBED,
    Topology.load("paper:1"),
    Topology.load("paper:4"),
    Topology.load("h100"),
    Topology.from_dict(TESTBED.to_dict() | {"links": {"node0.nic1": "2 MB/s"}}),
    Topology.from_dict(TESTBED.to_dict() | {"nics": {"per_node": 2, "bandwidth": "9 MB/s"}}),
]


def workloads(kind, topology, rng):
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
            groupings = (ranks, ranks // topology.gpus_per_node)
            yield [routing.ends(groups, 1, True)[:, :, -1] * 2048 for groups in groupings]


@pytest.mark.parametrize("kind", ["random", "hotspot", "real", "real, sent once"])
def test_the_busiest_link_is_near_the_optimum(kind):
    rng, gaps = np.random.default_rng(0), []
    for topology in TOPOLOGIES:
        planner = Planner(topology)
        for traffic in workloads(kind, topology, rng):
            plan = planner.plan(*traffic)
            gaps.append(plan.seconds / optimum(plan).seconds - 1)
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
    config = Config(rounds=6, min_bytes=0)
    hops = Scheduler(topology, None, config, CPU_COSTS).for_bytes(units, 512).hops
    delivered = np.zeros((*units.shape, units.max()), int)
    for t, sender, receiver, source, target, start, rows, parent in hops.tolist():
        if parent < 0:
            assert sender == source
        else:
            before = hops[parent]
            assert (before["round"], before["receiver"], before["rows"]) == (t - 1, sender, rows)
        delivered[source, target, start : start + rows] += receiver == target
    assert np.array_equal(delivered, np.arange(units.max()) < units[:, :, None])


def test_fast_links_get_few_rounds_and_small_transfers_none():
    units = one_pair(8, 0, 4, 400_000)
    fast = Scheduler(PAPER, None, Config(), GPU_COSTS)
    slow = Scheduler(TESTBED, None, Config(), CPU_COSTS)
    assert 3 <= fast.for_bytes(units, 512).rounds < slow.for_bytes(units, 512).rounds
    assert fast.for_bytes(units // 100, 512) is None


@pytest.mark.parametrize("workload", [one_pair(8, 0, 4, 50_000), granite(0, [1024] * 8)])
def test_predictions_lie_between_the_bound_and_direct(workload):
    ours, stock = (predict(TESTBED, CPU_COSTS, each, workload, 2048) for each in (Config(), None))
    assert bound(TESTBED, workload, 2048) < ours < line_rate(TESTBED, workload, 2048) < stock
    even = break_even(PAPER, GPU_COSTS, Config(), workload)
    for row_bytes, wins in ((even // 2, False), (even * 2, True)):
        ours, stock = (predict(PAPER, GPU_COSTS, c, workload, row_bytes) for c in (Config(), None))
        assert (ours < stock) == wins


def test_planning_and_the_command_line_do_not_import_torch():
    modules = "nimble_moe.planning.simulator, nimble_moe.cli.bench, nimble_moe.cli.testbed"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
