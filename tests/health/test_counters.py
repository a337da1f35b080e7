"""Counter sources on a fake sysfs and NVML, and the symptoms that are derived from them."""

import inspect
import re
from dataclasses import replace

import pynvml
import pytest

from nimble_moe import Topology
from nimble_moe.health import counters
from nimble_moe.health.counters import CounterKind, CounterSample, NetworkInterface, RdmaPort
from nimble_moe.health.symptoms import CounterSymptoms, SymptomTracker, nic_sources, nvlink_sources
from nimble_moe.topology import discovery, nvml
from tests.topology.machines import SAMPLES, Machine, needs_samples, table

RATE = 50e9


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, table()).install(monkeypatch)


def total(sample, kind):
    return sum(count for (found, _), count in sample.counts.items() if found is kind)


@needs_samples
@pytest.mark.parametrize("listing", ["ib-sysfs.txt", "ib-sysfs-h100.txt"])
def test_real_ports(listing, machine):
    files = dict(line.split("\t", 1) for line in (SAMPLES / listing).read_text().splitlines())
    for path, value in files.items():
        machine.write(path.lstrip("/"), value)
    sent_by = {path: value for path, value in files.items() if path.endswith("port_xmit_data")}
    assert len(sent_by) > 3
    for path, value in sent_by.items():
        device, _, port = path.split("/")[4:7]
        sent = total(RdmaPort(f"{device}:{port}").read(), CounterKind.SENT)
        assert sent == (4 * int(value) if value.isdecimal() else 0)


def test_roce_and_efa(machine):
    files = {"tx_bytes": 7, "retrans_pkts": 2, "out_of_sequence": 3, "np_cnp_sent": 11}
    machine.set_port("mlx5_1", **{f"hw_counters/{name}": count for name, count in files.items()})
    machine.set_port("mlx5_1", **{"counters/port_xmit_data": "N/A (no PMA)"})
    sample = RdmaPort("mlx5_1").read()
    assert ([total(sample, kind) for kind in CounterKind], sample.rate) == ([7, 0, 5, 11], RATE)
    machine.set_port("mlx5_1", state="1: DOWN")
    assert RdmaPort("mlx5_1").read().rate == 0
    assert RdmaPort("absent").read() == CounterSample({}, None)


def test_an_interface(machine):
    machine.write("proc/net/dev", "head\n  eth0:100 1 2 3 0 0 0 0 900 1 4 0 0 0 0 0\neth00: 5")
    machine.write("proc/net/snmp", "Tcp: InSegs RetransSegs\nTcp: 99 10")
    machine.write("sys/class/net/eth0/speed", 8000)
    sample = NetworkInterface("eth0").read()
    assert ([total(sample, kind) for kind in CounterKind], sample.rate) == ([900, 100, 19, 0], 1e9)
    machine.write("sys/class/net/eth0/speed", -1)
    assert NetworkInterface("eth0").read().rate is None


@pytest.mark.parametrize(("field", "unit"), [(138, 1024), (202, 1)])
def test_nvlinks(machine, field, unit):
    machine.counters = {(1, field, link): 10 for link in range(18)} | {(1, 161, 4): 3}
    (source,) = nvlink_sources("1f-beef")
    sample = source.read()
    assert ([total(sample, kind) for kind in CounterKind], sample.rate) == (
        [180 * unit, 0, 3, 0],
        450e9,
    )
    assert nvlink_sources("another") == nvlink_sources(None) == []


def test_nvml_is_asked_once_a_sample_and_only_for_what_it_has(machine, monkeypatch):
    every = 0xFFFFFFFF
    machine.counters = {(1, 138, every): 5, (1, 139, every): 7, (1, 202, 0): 99}
    machine.counters |= {(1, field, link): 1 for field in (161, 165) for link in range(18)}
    (source,) = nvlink_sources("1f-beef")
    machine.num_fields_per_call.clear()
    machine.counters[1, 165, 3] = 0
    monkeypatch.delattr(pynvml, "nvmlDeviceGetNvLinkState")
    sample = source.read()
    assert ([total(sample, kind) for kind in CounterKind], sample.rate) == (
        [5120, 7168, 18, 0],
        425e9,
    )
    assert machine.num_fields_per_call == [38]


def test_no_deprecated_nvml_call_is_used():
    marked = r"# DEPRECATED.*\n(?:[#@].*\n)*def (nvml\w+)"
    deprecated = set(re.findall(marked, inspect.getsource(pynvml)))
    if not deprecated:
        pytest.skip("this release of pynvml marks none")
    used = set(re.findall(r"nvml[A-Z]\w+", inspect.getsource(nvml) + inspect.getsource(counters)))
    assert "nvmlDeviceGetGpuFabricInfoV" in used and not used & deprecated


def test_a_rank_watches_the_port_that_nccl_gives_it(tmp_path, monkeypatch):
    machine = Machine(tmp_path, table(switches=[0] * 8)).install(monkeypatch)
    paper = Topology.load("paper")
    for topology in (paper, replace(paper, details=((), 0.0, (), ("a", "b", "c", "d")))):
        found = [nic_sources(topology, gpu, f"{gpu}f-beef")[0].name for gpu in range(4)]
        assert found == ["mlx5_0", "mlx5_2", "mlx5_1", "mlx5_3"]
    machine.write("etc/nccl.conf", "NCCL_NET=Socket\nNCCL_SOCKET_IFNAME==eth3")
    assert [source.name for source in nic_sources(paper, 0, "0f-beef")] == ["eth3"]


def test_a_rank_finds_its_own_port(machine):
    for topology in (discovery.this_machine(), Topology.load("paper")):
        assert [port.name for port in nic_sources(topology, 2, "2f-beef")] == ["mlx5_2"]


class ScriptedSource:
    """A source that returns the given received totals in turn, or raises the given errors."""

    name = "scripted"

    def __init__(self, received, rate=None):
        self.received, self.rate = iter(received), rate

    def read(self):
        if isinstance(count := next(self.received), Exception):
            raise count
        return CounterSample({(CounterKind.RECEIVED, "rx"): int(count * RATE)}, self.rate)


@pytest.mark.parametrize(
    ("received", "own_share", "other_traffic"),
    [
        ([0, 0, 0, 0, 0], 0, 0),  # idle
        ([0, 0.5, 1, 1.5, 2], 0.5, 0),  # all is nimble-moe's
        ([0, 0.1, 0.2, 1.4, 2], 0.5, 0),  # nimble-moe's, counted before it arrives
        ([0, 0.9, 1.8, 2.7, 3.6], 0.5, 400),
        ([7, 7, 7, 7, 7], 0.5, 0),  # stuck
        ([7, 7.5, 0, 0.5, 1], 0.5, 0),  # reset, or wrapped
        ([0, 0.5, 1e6, 1e6 + 0.5, 1e6 + 1], 0.5, 0),  # replaced
        ([0, OSError(), 1, ValueError(), 2], 0.5, 0),
    ],
)
def test_other_traffic_excludes_own_bytes_and_counter_glitches(received, own_share, other_traffic):
    tracker = SymptomTracker([ScriptedSource(received)], RATE)
    symptoms = [tracker.sample(second, None, own_share * RATE * second) for second in range(5)]
    assert symptoms[-1] == CounterSymptoms(other_traffic=other_traffic)
    assert other_traffic or not any(map(any, symptoms))


def test_the_slowest_of_striped_ports_sets_the_rate():
    tracker = SymptomTracker([ScriptedSource([0], RATE), ScriptedSource([0], RATE / 4)], 2 * RATE)
    assert tracker.sample(0, 0, 0).shortfall == 750
