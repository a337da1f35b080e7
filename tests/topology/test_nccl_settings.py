"""Discovery agrees with NCCL's source: its choice of NICs, its settings and its traffic class."""

import ctypes
from types import SimpleNamespace

import pytest

from nimble_moe import NimbleError, Topology
from nimble_moe.doctor import local
from nimble_moe.group import traffic_class
from nimble_moe.health.counters import RdmaPort
from nimble_moe.topology import discovery, nccl_settings, sysfs
from nimble_moe.topology.devices import PCI_IDS, PathType, location_below, path_type
from tests.topology.machines import Machine, table
from tests.topology.test_discovery import reports


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Install a fake machine, with the space-separated settings `conf` in its nccl.conf."""

    def build(text, conf="", **options):
        machine = Machine(tmp_path, text, **options).install(monkeypatch)
        machine.write("etc/nccl.conf", conf.replace(" ", "\n"))
        return machine

    return build


def chosen():
    """Return each GPU's NICs as text: "0+1 2" if GPU 0 has NICs 0 and 1, and GPU 1 has NIC 2."""
    node = discovery.this_machine().usual_node
    return " ".join("+".join(map(str, node.nics_of(gpu))) for gpu in range(node.gpus))


def make_efa(machine, nics, instance="p5.48xlarge", model="0xefa1"):
    """Turn the machine's first `nics` NICs into EFA devices that report 100 Gb/s."""
    machine.write("sys/devices/virtual/dmi/id/product_name", instance)
    for nic in range(nics):
        machine.set_port(f"mlx5_{nic}", rate="100 Gb/sec (4X EDR)", link_layer="Unspecified")
        machine.write(f"sys/class/infiniband/mlx5_{nic}/device/vendor", "0x1d0f")
        machine.write(f"sys/class/infiniband/mlx5_{nic}/device/device", model)


@pytest.mark.parametrize(
    ("gpus", "nics", "conf", "expected"),
    [
        ("0000", "00", "", "0 1 0 1"),
        ("0000", "0000", "", "0 2 1 3"),
        ("0" * 8, "0" * 8, "", "0 4 2 6 1 5 3 7"),
        ("000000", "000", "", "0 1 2 0 1 2"),
        ("0011", "00001111", "", "0+1 2+3 4+5 6+7"),
        ("0011", "00001111", "NCCL_NETDEVS_POLICY=max:1", "0 2 4 6"),
        ("0011", "0011", "NCCL_NETDEVS_POLICY=ALL", "0+1 0+1 2+3 2+3"),
        ("0123", "0123", "", "0 1 2 3"),
        ("0123", "0123", "NCCL_NET_GDR_LEVEL=LOC", "0 2 1 3"),  # all go through the CPU
        ("0123", "0145", "", "0 1 0 1"),  # GPUs with no NIC of their own prefer PXN to the CPU
        ("0123", "0145", "NCCL_PXN_DISABLE=1", "0 1 2 3"),
    ],
)
def test_a_gpus_nics(build, gpus, nics, conf, expected):
    build(table(len(gpus), "NV18", len(nics), gpus + nics), conf, switched=True)
    assert chosen() == expected


def test_releases_before_2_30_7_start_at_the_gpus_own_index(build, monkeypatch):
    build(table(4, "NV18", 8, "0011" + "00001111"), "NCCL_NETDEVS_POLICY=max:1", switched=True)
    monkeypatch.setattr(nccl_settings, "loaded_version", lambda: 22907)
    assert chosen() == "0 2 5 7"


def test_a_nic_that_trained_down_is_avoided_unless_the_slot_is_slower_still(build, monkeypatch):
    machine = build(table(4, "NV18", 4, "00110011"), switched=True)
    machine.set_port("mlx5_1", rate="200 Gb/sec (2X NDR)")
    assert chosen() == "0 0 2 3"
    monkeypatch.setattr("pynvml.nvmlDeviceGetMaxPcieLinkGeneration", lambda handle: 4)
    assert chosen() == "0 1 2 3"
    assert discovery.this_machine().overrides == (("node0.nic1", 25e9),)


def test_the_ports_of_one_card_are_merged(build, monkeypatch):
    monkeypatch.setattr(Machine, "bus", lambda _, i: f"0000:8{min(i, 2)}:00.{int(i == 3)}")
    build(table(2, "NV4", 2, "0000"))
    assert chosen() == "0+1 0+1"
    monkeypatch.setenv("NCCL_IB_MERGE_NICS", "0")
    assert chosen() == "0 1"


def test_the_parts_of_a_broadcom_switch_are_one():
    def switch(bus, subsystem):
        ids = ("0x1000", "0xc030", "0x1000", subsystem)
        return {"busid": bus, **dict(zip(PCI_IDS, ids, strict=True))}

    for subsystem, expected in (("0x0072", PathType.PIX), ("0x2000", PathType.PXB)):
        top = switch("top", subsystem)
        a, b = (location_below(("numa0", "top"), switch(bus, "0x1003"), top) for bus in "ab")
        assert path_type(a, b) == expected


@pytest.mark.parametrize(
    ("link", "switches", "conf", "pxn"),
    [
        ("NV6", "01230123", "", True),
        ("NV6", "01230123", "NCCL_P2P_PXN_LEVEL=1", True),
        ("NV6", "01230123", "NCCL_P2P_PXN_LEVEL=0", False),
        ("NV6", "01230123", "NCCL_PXN_DISABLE=0x1", False),
        ("NV6", "01230123", "NCCL_NET_GDR_LEVEL=0", False),
        ("NV6", "01230123", "NCCL_P2P_LEVEL=LOC", False),
        ("NV6", "01230123", "NCCL_NET=Socket", False),
        ("NV6", "01234567", "", False),
        ("NODE", "01230123", "", False),
    ],
)
def test_pxn_only_where_nccl_uses_it(build, link, switches, conf, pxn):
    build(table(4, link, 4, switches), conf)
    assert discovery.this_machine().network.pxn is pxn


def test_on_grace_pxn_goes_through_the_cpu(build, monkeypatch):
    machine = build(table(2, "NV18", 2, "0123"), switched=True)
    machine.counters = {(gpu, 170, 0): 5 for gpu in range(2)}
    assert discovery.this_machine().network.pxn
    monkeypatch.setattr(nccl_settings, "loaded_version", lambda: 22707)
    assert not discovery.this_machine().network.pxn


@pytest.mark.parametrize(
    ("conf", "efa", "usable"),
    [
        ("NCCL_IB_DISABLE=1", True, 4),
        ("NCCL_IB_DISABLE=2", False, 0),
        ("NCCL_IB_DISABLE=true", False, 4),  # which is 0 to NCCL
        ("NCCL_NET=socket", True, 0),
        ("NCCL_NET=Socket", False, 0),
        ("NCCL_NET=IB", True, 0),
        ("NCCL_NET=IB", False, 4),
        ("NCCL_NET_PLUGIN=none", True, 0),
        ("NCCL_NET_PLUGIN=none", False, 4),
    ],
)
def test_which_network_nccl_uses(build, conf, efa, usable):
    make_efa(build(table(), conf), 4 * efa)
    assert sum(not port.unused_because for port in sysfs.ports()) == usable
    assert [each.level for each in local.check_nccl_settings()] == ["ok" if usable else "PROBLEM"]


@pytest.mark.parametrize(
    ("instance", "model", "gigabits", "notes"),
    [
        ("p5.48xlarge", "0xefa1", 100, 0),
        ("p5en.48xlarge", "0xefa2", 200, 0),
        ("p6-b200.48xlarge", "0xefa3", 400, 0),
        ("p9.48xlarge", "0xefa5", 100, 1),
    ],
)
def test_efa_under_an_older_driver(build, monkeypatch, instance, model, gigabits, notes):
    make_efa(build(table(4, "NV6", 8, "0011" + "00001111")), 8, instance, model)
    monkeypatch.setattr(nccl_settings, "loaded_version", lambda: 22707)
    found = discovery.this_machine()
    assert found.nic_rate == RdmaPort("mlx5_0").read().rate == gigabits * 1e9 / 8
    assert (chosen(), len(found.notes)) == ("0+1 2+3 4+5 6+7", notes)


@pytest.mark.parametrize(
    ("conf", "cliques", "domains"),
    [
        ("", (), (0, 0)),
        ("NCCL_CUMEM_ENABLE=1 NCCL_MNNVL_ENABLE=1", (), (0, 0)),
        ("NCCL_CUMEM_ENABLE=0", (), ()),
        ("NCCL_CUMEM_ENABLE=0 NCCL_MNNVL_ENABLE=1", (), ()),
        ("NCCL_MNNVL_ENABLE=0", (), ()),
        ("NCCL_P2P_DISABLE=1", (), ()),
        ("", ("1", "2"), ()),
        ("NCCL_MNNVL_CROSS_CLIQUE=1", ("1", "2"), (0, 0)),
    ],
)
def test_nvlink_across_hosts(build, monkeypatch, conf, cliques, domains):
    build(table(link="NV18"), conf, switched=True, cluster=7)
    all_reports = []
    for host, clique in zip("ab", cliques or ("", ""), strict=True):
        monkeypatch.setenv("NCCL_MNNVL_CLIQUE_ID", clique)
        all_reports += reports(monkeypatch, host, range(4))
    assert discovery.assemble(all_reports).domains == domains


def test_the_first_source_of_a_setting_wins(build, tmp_path, monkeypatch):
    machine = build(table(), "A=etc B=etc C=etc D=etc D=again #E=etc F=dos\r")
    machine.write("own.conf", "A=own\nB=own")
    machine.write(".nccl.conf", "C=home")
    monkeypatch.setenv("A", "environment")
    monkeypatch.setenv("HOME", str(tmp_path))
    values = ["environment", "own", "etc", "etc", "", "dos"]
    assert list(map(sysfs.nccl_settings().text, "ABCDEF")) == values
    monkeypatch.delenv("NCCL_CONF_FILE")
    assert list(map(sysfs.nccl_settings().text, "BC")) == ["etc", "home"]
    monkeypatch.setenv("NCCL_CONF_FILE", "/dev/zero")
    assert "over 1 MiB" in discovery.report("0f-beef")["failure"]


def test_a_variable_that_a_plugin_set_is_seen():
    libc = ctypes.CDLL(None)
    libc.setenv(b"NCCL_SET_BY_A_PLUGIN", b"7", 1)
    found = sysfs.nccl_settings().number("NCCL_SET_BY_A_PLUGIN", 0)
    libc.unsetenv(b"NCCL_SET_BY_A_PLUGIN")
    assert found == 7


@pytest.mark.parametrize(
    "line", ["export NCCL_IB_DISABLE=1", "NCCL_IB_DISABLE = 1", 'NCCL_IB_DISABLE="1"']
)
def test_a_line_that_nccl_misreads_is_misread_here_too_and_gets_a_note(build, line):
    build(table()).write("own.conf", f"# NCCL_ settings\n{line}")
    found = discovery.this_machine()
    assert found.nics_per_node == 4 and found.notes[0].startswith("NCCL may not read line 2")


def nccl_group(value, parent=None):
    """Fake an NCCL process group with the traffic class `value`, split from `parent`."""
    options = SimpleNamespace(config=SimpleNamespace(traffic_class=value, split_share=0))
    options.split_from = parent and parent._get_backend(None)
    return SimpleNamespace(_get_backend=lambda device: SimpleNamespace(options=options))


@pytest.mark.parametrize(
    ("group", "layer", "conf", "ranks", "cause"),
    [
        (nccl_group(5), "InfiniBand", "NCCL_IB_TC=3", 8, None),
        (nccl_group(5), "Ethernet", "NCCL_IB_SL=3", 8, None),
        (nccl_group(5, nccl_group(-1)), "InfiniBand", "", 8, None),
        (nccl_group(5), "InfiniBand", "NCCL_IB_SL=3", 8, "NCCL_IB_SL overrides"),
        (nccl_group(5), "Ethernet", "NCCL_IB_TC=3", 8, "NCCL_IB_TC overrides"),
        (nccl_group(5), "EFA", "", 8, "EFA ignores"),
        (nccl_group(5), "InfiniBand", "NCCL_NET=Socket", 8, "sockets"),
        (nccl_group(5), "InfiniBand", "", 4, "without a NIC"),
        (nccl_group(-1), "InfiniBand", "", 8, "created without it"),
        (
            nccl_group(5, nccl_group(-1)),
            "Ethernet",
            "NCCL_COMM_SPLIT_SHARE_RESOURCES=1",
            8,
            "split",
        ),
        (SimpleNamespace(_get_backend=str), "InfiniBand", "", 8, "NCCL 2.26"),
    ],
)
def test_a_traffic_class_with_no_effect(build, monkeypatch, group, layer, conf, ranks, cause):
    machine, logged = build(table(nics=1), conf), []
    machine.set_port("mlx5_0", link_layer=layer)
    make_efa(machine, layer == "EFA")
    monkeypatch.setattr("torch.distributed.get_backend_config", lambda group: "cuda:nccl")
    log_once = SimpleNamespace(warn_from_any_rank=lambda message, about: logged.append(message))
    for value in (-1, 5):
        traffic_class.warn_if_ignored(group, value, Topology.load("paper"), range(ranks), log_once)
    assert [cause in message for message in logged] == [True] * bool(cause)


def test_only_roce_takes_a_class_above_15(build):
    machine = build(table(nics=1))
    traffic_class.check_service_level(15)
    with pytest.raises(NimbleError, match="from 0 to 15"):
        traffic_class.check_service_level(16)
    machine.set_port("mlx5_0", link_layer="Ethernet")
    traffic_class.check_service_level(255)
