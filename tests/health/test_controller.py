"""The link health controller on simulated links, where any fabric and any fault is cheap."""

from collections import deque

import numpy as np
import pytest

from nimble_moe import Config, Topology
from nimble_moe.health import link_report
from nimble_moe.health.controller import ExchangePrediction, LinkHealthController, RankInfo
from nimble_moe.health.link_report import LINK_REPORT_LENGTH
from nimble_moe.health.status import GroupHealth
from nimble_moe.health.symptoms import CounterSymptoms
from nimble_moe.planning.costs import GPU_COSTS
from nimble_moe.planning.planner import Planner
from nimble_moe.planning.scheduler import LinkConditions, Scheduler

LEAF_SPINE = {"kind": "leaf_spine", "nodes_per_group": 2, "oversubscription": 2}
DRAGONFLY = {"kind": "dragonfly", "nodes_per_group": 2, "bandwidth": "100 GB/s"}


def cluster(nodes, gpus, wiring="mesh", nics=None, **network):
    nvlink = {"kind": wiring, "bandwidth": "120 GB/s" if wiring == "mesh" else "200 GB/s"}
    nics = {"per_node": nics or gpus, "bandwidth": "400 Gb/s"}
    document = {"nodes": nodes, "gpus_per_node": gpus, "nvlink": nvlink, "nics": nics}
    return Topology.from_dict(document | {"network": network})


class SimulatedGroup:
    """A controller with simulated ranks, as on GPUs.

    Times are reported two calls late, and links reach 80% of their rates at best. A test slows
    cables down through `shares`, and sets `symptoms`, `gather_us` and `compute_us` directly.
    """

    def __init__(self, topology, inside=False, whole_rounds=False):
        self.planner = Planner(topology, config=Config(min_bytes=0))
        self.fabric = self.planner.fabric
        self.size = topology.ranks
        self.whole_rounds = whole_rounds
        members = [RankInfo(r, f"host{topology.node_of(r)}", f"mlx5_{r}") for r in range(self.size)]
        self.health = GroupHealth(is_logging_rank=True)
        self.controller = LinkHealthController(
            self.fabric, GPU_COSTS, members, self.health, 32 << 20
        )
        self.shares = {}
        self.rng = np.random.default_rng(0)
        self.pending = deque()  # the reports, prediction and probes of the last two calls
        self.symptoms = np.zeros((self.size, 2, 4), int)
        self.gather_us, self.compute_us = np.full(self.size, 100), np.full(self.size, 50_000)
        near = self.fabric.node_of[:, None] == self.fabric.node_of
        self.traffic = (1 << 26) * np.where(near, 1, not inside)
        self.calls = self.probes = 0
        self.reported = set()

    def rates(self):
        shares = [self.shares.get(link.cable, 1) for link in self.fabric.links]
        return 0.8 * self.fabric.rates * shares

    def time_probe(self, probe):
        sent = np.zeros((self.size, self.size))
        for (a, b), size in zip(probe.pairs, probe.bytes, strict=True):
            sent[a, b] = sent[b, a] = size
        busy = np.append(self.fabric.loads(sent) / self.rates(), 0)
        seconds = (busy[self.fabric.crossed].max(axis=2) * (sent > 0)).max(axis=1)
        seconds = np.full(self.size, seconds.max()) if self.whole_rounds else seconds
        return 20e-6 + seconds * self.rng.uniform(1, 1.1, self.size)

    def step(self):
        self.calls += 1
        if len(self.pending) == 2:
            reports, expected, probes = self.pending.popleft()
            reports[:, link_report.REPORT_CLOCK] = self.calls * 5
            reports[:, link_report.REPORT_SYMPTOMS] = self.symptoms.reshape(self.size, -1)
            self.controller.process_reports(reports, expected, probes)
        is_probing = any(probes for _, _, probes in self.pending)
        probes = [] if is_probing else self.controller.next_probes()
        plan = self.planner.plan(self.traffic, rates=self.controller.rates(self.fabric))
        seconds = (plan.loads / self.rates()).max()
        reports = np.zeros((self.size, LINK_REPORT_LENGTH), np.int64)
        reports[:, link_report.REPORT_EXCHANGE_US] = seconds * 1e6
        reports[:, link_report.REPORT_GATHER_US] = self.gather_us
        reports[:, link_report.REPORT_COMPUTE_US] = self.compute_us
        for i, probe in enumerate(probes):
            reports[:, link_report.REPORT_PROBE_US.start + i] = self.time_probe(probe) * 1e6
        expected = ExchangePrediction(plan.seconds, self.controller.epoch)
        self.pending.append((reports, expected, probes))
        self.probes += len(probes)
        self.reported |= self.health.links.keys()
        return seconds

    def run(self, calls):
        return [self.step() for _ in range(calls)][-1]


FAULTS = {
    "a NIC": (cluster(2, 4), ["node1.nic2"], {}),
    "rounds that end together": (cluster(2, 4), ["node0.nic1"], {"whole_rounds": True}),
    "two NICs": (cluster(3, 4), ["node0.nic1", "node2.nic3"], {}),
    "a shared NIC": (cluster(2, 8, "switch", nics=4), ["node0.nic3"], {}),
    "PXN": (cluster(4, 8, "switch", pxn=True), ["node3.nic5"], {}),
    "an NVLink": (cluster(2, 4), ["node0.gpu1-gpu3"], {"inside": True}),
    "an NVSwitch port": (cluster(2, 8, "switch"), ["node1.gpu6"], {"inside": True}),
    "an uplink": (cluster(6, 2, **LEAF_SPINE), ["leaf1"], {}),
    "a global link": (cluster(8, 2, **DRAGONFLY), ["group0-group2"], {}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_slow_link_alone_is_reported_and_avoided_until_it_recovers(fault, caplog):
    topology, cables, how = FAULTS[fault]
    group = SimulatedGroup(topology, **how)
    healthy = group.run(10)
    assert group.probes == 0
    group.shares = dict.fromkeys(cables, 0.25)
    steered = group.run(30)
    assert group.reported == set(cables) == set(group.health.links)
    assert all(link.share == pytest.approx(0.25, 0.2) for link in group.health.links.values())
    assert steered < 1.2 * group.planner.plan(group.traffic, rates=group.rates()).seconds
    group.shares = {}
    assert group.run(30) == pytest.approx(healthy, 0.03)
    assert (group.health.links, group.controller.shares) == ({}, {})
    assert caplog.text.count("degraded") == caplog.text.count("recovered") == len(cables)


def test_a_link_that_drops_packets_gets_no_row_until_it_recovers():
    group = SimulatedGroup(cluster(2, 4))
    scheduler = Scheduler(group.fabric.topology, None, Config(min_bytes=0), GPU_COSTS)
    nic = [link.cable == "node1.nic1" for link in group.fabric.links]

    def decide():
        rates = group.controller.rates(group.fabric)
        avoided = group.controller.avoided(group.fabric)
        decision = scheduler.decide_bytes(
            group.traffic >> 14, 1 << 14, LinkConditions(rates, False, avoided)
        )
        return group.fabric.loads(decision.schedule.sent())[nic].sum(), decision

    group.shares = {"node1.nic1": 0.25}
    group.run(30)
    rows, slow = decide()
    assert rows > 0
    group.symptoms[5, 0] = CounterSymptoms(errors=90)
    group.run(5)
    group.symptoms[5, 0] = CounterSymptoms()  # an empty link drops nothing
    group.run(30)
    rows, lossy = decide()
    assert rows == 0
    assert lossy.direct.seconds == slow.direct.seconds  # predictions keep to the measured rate
    assert lossy.seconds < 1.2 * slow.seconds
    group.shares = {}
    group.run(30)
    assert group.controller.avoided(group.fabric) is None


@pytest.mark.parametrize(
    ("errors", "named"), [(0, {"node0.nic1", "node1.nic1"}), (90, {"node1.nic1"})]
)
def test_links_on_one_path_are_both_reported_unless_counters_single_one_out(errors, named):
    group = SimulatedGroup(cluster(2, 4, pxn=True))
    group.shares = {"node1.nic1": 0.25}
    group.symptoms[5, 0] = CounterSymptoms(errors=errors)
    group.run(30)
    assert group.reported == named
    cause = "90 drops" if errors else "no path tells it from node0.nic1"
    assert cause in str(group.health.links["node1.nic1"])
    assert "mlx5_5 on host1" in str(group.health.links["node1.nic1"])


@pytest.mark.parametrize(("shortfall", "cause"), [(750, "negotiated 12.5 GB/s"), (1000, "is down")])
def test_a_negotiated_rate_needs_no_probe(shortfall, cause):
    group = SimulatedGroup(cluster(2, 4))
    group.symptoms[2, 0] = CounterSymptoms(shortfall)
    group.run(3)
    assert (group.probes, list(group.controller.shares)) == (0, ["node0.nic2"])
    assert cause in str(group.health.links["node0.nic2"])
    group.symptoms[:] = 0
    group.run(1)
    assert group.health.links == {}


def test_slowness_that_all_links_share_is_not_reported_and_costs_few_probes():
    group = SimulatedGroup(cluster(2, 4))
    for call in range(1000):
        share = 0.3 if call % 20 < 5 else 1
        group.shares = {link.cable: share for link in group.fabric.links}
        group.symptoms[:, 0] = CounterSymptoms(other_traffic=700, congestion=10_000)
        group.step()
    assert group.reported == set()
    assert 0 < group.probes <= 8 * 7


def test_a_short_burst_on_one_link_is_not_reported():
    group = SimulatedGroup(cluster(2, 4))
    for call in range(200):
        group.shares = {"node0.nic0": 0.25} if call % 50 < 7 else {}
        group.step()
    assert group.probes and group.reported == set()


def test_rates_do_not_flap_with_noise():
    group = SimulatedGroup(cluster(2, 4))
    for call in range(300):
        group.shares = {"node0.nic0": 0.25 * (0.93, 1, 1.07)[call % 3]}
        group.step()
    assert group.controller.epoch == 1


@pytest.mark.parametrize(("compute_us", "late"), [(70_000, (3, "host0", 0.02)), (50_000, None)])
def test_a_rank_that_comes_last_is_late_only_if_it_computed_longer(compute_us, late, caplog):
    group = SimulatedGroup(cluster(2, 4))
    group.gather_us[:] = 20_100
    group.gather_us[3] = 100
    group.compute_us[3] = compute_us
    group.run(40)
    assert group.health.late == (late and pytest.approx(late))
    assert caplog.text.count("rank 3 on host0 is always late") == bool(late)
    group.gather_us[:] = 100
    group.run(40)
    assert (group.health.late, group.reported) == (None, set())
