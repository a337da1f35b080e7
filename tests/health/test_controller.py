"""The pilot on simulated links, where any fabric and any fault is cheap."""

from collections import deque

import numpy as np
import pytest

from nimble_moe import Config, Topology
from nimble_moe.health import controller as notes_of
from nimble_moe.health.controller import NOTES, Expected, LinkHealthController, Member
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


class World:
    """As on GPUs: times are heard two calls late, and links reach 80% of their rates at best."""

    def __init__(self, topology, inside=False, whole_rounds=False):
        self.planner = Planner(topology, config=Config(min_bytes=0))
        self.fabric, self.size, self.whole_rounds = (
            self.planner.fabric,
            topology.ranks,
            whole_rounds,
        )
        members = [Member(r, f"host{topology.node_of(r)}", f"mlx5_{r}") for r in range(self.size)]
        self.health = GroupHealth(is_logging_rank=True)
        self.controller = LinkHealthController(
            self.fabric, GPU_COSTS, members, self.health, 32 << 20
        )
        self.shares, self.rng, self.unheard = {}, np.random.default_rng(0), deque()
        self.symptoms = np.zeros((self.size, 2, 4), int)
        self.waited, self.away = np.full(self.size, 100), np.full(self.size, 50_000)
        near = self.fabric.node_of[:, None] == self.fabric.node_of
        self.traffic = (1 << 26) * np.where(near, 1, not inside)
        self.calls, self.probes, self.reported = 0, 0, set()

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
        if len(self.unheard) == 2:
            notes, expected, probes = self.unheard.popleft()
            notes[:, notes_of.CLOCK] = self.calls * 5
            notes[:, notes_of.SYMPTOMS] = self.symptoms.reshape(self.size, -1)
            self.controller.hear(notes, expected, probes)
        probes = [] if any(each[2] for each in self.unheard) else self.controller.next_probes()
        plan = self.planner.plan(self.traffic, rates=self.controller.rates(self.fabric))
        seconds, notes = (plan.loads / self.rates()).max(), np.zeros((self.size, NOTES), np.int64)
        notes[:, notes_of.EXCHANGE] = seconds * 1e6
        notes[:, notes_of.WAITED], notes[:, notes_of.AWAY] = self.waited, self.away
        for i, probe in enumerate(probes):
            notes[:, notes_of.PROBES.start + i] = self.time_probe(probe) * 1e6
        expected = Expected(plan.seconds, self.controller.epoch)
        self.unheard.append((notes, expected, probes))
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
def test_a_slow_link_alone_is_named_avoided_and_forgiven(fault, caplog):
    topology, cables, how = FAULTS[fault]
    world = World(topology, **how)
    healthy = world.run(10)
    assert world.probes == 0
    world.shares = dict.fromkeys(cables, 0.25)
    steered = world.run(30)
    assert world.reported == set(cables) == set(world.health.links)
    assert all(link.share == pytest.approx(0.25, 0.2) for link in world.health.links.values())
    assert steered < 1.2 * world.planner.plan(world.traffic, rates=world.rates()).seconds
    world.shares = {}
    assert world.run(30) == pytest.approx(healthy, 0.03)
    assert (world.health.links, world.controller.shares) == ({}, {})
    assert caplog.text.count("degraded") == caplog.text.count("recovered") == len(cables)


def test_a_link_that_drops_packets_gets_no_row_until_it_has_healed():
    world = World(cluster(2, 4))
    scheduler = Scheduler(world.fabric.topology, None, Config(min_bytes=0), GPU_COSTS)
    nic = [link.cable == "node1.nic1" for link in world.fabric.links]

    def decide():
        rates, avoided = (
            world.controller.rates(world.fabric),
            world.controller.avoided(world.fabric),
        )
        decision = scheduler.decide_bytes(
            world.traffic >> 14, 1 << 14, LinkConditions(rates, False, avoided)
        )
        return world.fabric.loads(decision.schedule.sent())[nic].sum(), decision

    world.shares = {"node1.nic1": 0.25}
    world.run(30)
    rows, slow = decide()
    assert rows > 0
    world.symptoms[5, 0] = CounterSymptoms(errors=90)
    world.run(5)
    world.symptoms[5, 0] = CounterSymptoms()  # an empty link drops nothing
    world.run(30)
    rows, lossy = decide()
    assert rows == 0
    assert lossy.direct.seconds == slow.direct.seconds  # predictions keep to the measured rate
    assert lossy.seconds < 1.2 * slow.seconds
    world.shares = {}
    world.run(30)
    assert world.controller.avoided(world.fabric) is None


@pytest.mark.parametrize(
    ("errors", "named"), [(0, {"node0.nic1", "node1.nic1"}), (90, {"node1.nic1"})]
)
def test_links_on_one_path_share_the_blame_unless_counters_tell(errors, named):
    world = World(cluster(2, 4, pxn=True))
    world.shares, world.symptoms[5, 0] = {"node1.nic1": 0.25}, CounterSymptoms(errors=errors)
    world.run(30)
    assert world.reported == named
    cause = "90 drops" if errors else "no path tells it from node0.nic1"
    assert cause in str(world.health.links["node1.nic1"])
    assert "mlx5_5 on host1" in str(world.health.links["node1.nic1"])


@pytest.mark.parametrize(("shortfall", "cause"), [(750, "negotiated 12.5 GB/s"), (1000, "is down")])
def test_a_negotiated_rate_needs_no_probe(shortfall, cause):
    world = World(cluster(2, 4))
    world.symptoms[2, 0] = CounterSymptoms(shortfall)
    world.run(3)
    assert (world.probes, list(world.controller.shares)) == (0, ["node0.nic2"])
    assert cause in str(world.health.links["node0.nic2"])
    world.symptoms[:] = 0
    world.run(1)
    assert world.health.links == {}


def test_slowness_that_all_links_share_names_none_and_costs_few_probes():
    world = World(cluster(2, 4))
    for call in range(1000):
        share = 0.3 if call % 20 < 5 else 1
        world.shares = {link.cable: share for link in world.fabric.links}
        world.symptoms[:, 0] = CounterSymptoms(others=700, congestion=10_000)
        world.step()
    assert world.reported == set()
    assert 0 < world.probes <= 8 * 7


def test_a_short_burst_on_one_link_is_not_named():
    world = World(cluster(2, 4))
    for call in range(200):
        world.shares = {"node0.nic0": 0.25} if call % 50 < 7 else {}
        world.step()
    assert world.probes and world.reported == set()


def test_rates_do_not_flap_with_noise():
    world = World(cluster(2, 4))
    for call in range(300):
        world.shares = {"node0.nic0": 0.25 * (0.93, 1, 1.07)[call % 3]}
        world.step()
    assert world.controller.epoch == 1


@pytest.mark.parametrize(("away", "late"), [(70_000, (3, "host0", 0.02)), (50_000, None)])
def test_a_rank_that_comes_last_is_late_only_if_it_was_away_longer(away, late, caplog):
    world = World(cluster(2, 4))
    world.waited[:], world.waited[3], world.away[3] = 20_100, 100, away
    world.run(40)
    assert world.health.late == (late and pytest.approx(late))
    assert caplog.text.count("rank 3 on host0 is always late") == bool(late)
    world.waited[:] = 100
    world.run(40)
    assert (world.health.late, world.reported) == (None, set())
