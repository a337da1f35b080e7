"""Discovery, on fakes of NVML and sysfs."""

import json
import tempfile

import numpy as np
import pytest
import torch
import torch.distributed as dist

import nimble_moe
from nimble_moe import NimbleError, Planner, Topology
from nimble_moe.group import context
from nimble_moe.topology import discovery, nccl_settings, sysfs
from nimble_moe.topology.devices import PathType
from nimble_moe.workloads.traffic import one_pair
from tests.support.ranks import run_ranks
from tests.topology.machines import SAMPLES, Machine, needs_samples, table


def nics_by_gpu(topology, node=0):
    machine = topology.node(node)
    return [[machine.nic_name(n) for n in machine.nics_of(gpu)] for gpu in range(machine.gpus)]


def reports(patch, host, gpus):
    """Return the reports of ranks on these GPUs of `host`, as they arrive after the gather."""
    patch.setenv("NCCL_HOSTID", host)
    patch.setattr(discovery.socket, "gethostname", lambda: host)
    return json.loads(json.dumps([discovery.report(f"{gpu}f-beef") for gpu in gpus]))


@needs_samples
@pytest.mark.parametrize("path", sorted(SAMPLES.glob("smi-*")), ids=lambda path: path.stem)
def test_discovery_agrees_with_the_tables_of_real_machines(path, tmp_path, monkeypatch):
    expected = json.loads((SAMPLES / "expected.json").read_text())[path.name]
    Machine(tmp_path, path.read_text(), expected["nvlink"] == "switch").install(monkeypatch)
    # Discovery follows the NCCL that torch has loaded, and a saved table the reference release.
    monkeypatch.setattr(nccl_settings, "loaded_version", lambda: nccl_settings.REFERENCE_VERSION)
    found, read = discovery.this_machine(), Topology.load(path)
    node = found.usual_node
    summary = {"gpus": node.gpus, "nvlink": node.nvlink_kind, "nvlink_pairs": node.nvlink_pairs}
    assert summary | {"nics": node.nics} == expected
    assert (node.nvlink_rate, node.pairs) == (read.nvlink_rate, read.usual_node.pairs)
    assert nics_by_gpu(found) == nics_by_gpu(read)


@needs_samples
def test_real_port_listings(tmp_path, monkeypatch):
    monkeypatch.setattr(sysfs, "ROOT", tmp_path)

    def ports(name):
        monkeypatch.setattr(sysfs, "ROOT", tmp_path / name)
        for line in (SAMPLES / name).read_text().splitlines():
            path, _, value = line.partition("\t")
            if path.startswith("/sys"):
                (tmp_path / name / path[1:]).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name / path[1:]).write_text(value)
        return {port.name: 0 if port.unused_because else port.rate * 8e-9 for port in sysfs.ports()}

    h100 = ports("ib-sysfs-h100.txt")
    assert h100.pop("mlx5_bond_0") == 0 and list(h100.values()) == pytest.approx([400] * 8)
    mixed = {"hfi1_0": 100, "i40iw0": 10, "mlx4_0:1": 40, "mlx4_0:2": 40, "mlx5_0": 25}
    assert ports("ib-sysfs.txt") == pytest.approx(mixed)


@needs_samples
def test_a_virtual_machine_takes_its_pci_tree_from_nccls_file(tmp_path, monkeypatch):
    machine = Machine(tmp_path, table(8, "NV12", 0), switched=True).install(monkeypatch)
    switches = ("10", "20", "90", "a0")
    machine.bus = lambda gpu: f"0000:{switches[gpu // 2]}:1{'cd'[gpu % 2]}.0"
    for switch in switches:
        machine.write(folder := f"sys/devices/pci0000:00/0000:{switch}:1b.0/vendor", "0x1d0f")
        machine.add_nic(f"rdmap{switch}", (tmp_path / folder).parent)
        machine.set_port(f"rdmap{switch}", rate="100 Gb/sec (4X EDR)", link_layer="Unspecified")
    monkeypatch.setenv("NCCL_IB_HCA", "mlx5")  # which EFA ignores
    monkeypatch.setenv("NCCL_TOPO_FILE", str(SAMPLES / "nccl-aws-p4d.xml"))
    paths = [each["paths"][2] for each in reports(monkeypatch, "a", [0, 4, 6])]
    assert paths == [PathType.SYS, PathType.PIX, PathType.PHB]
    found = discovery.this_machine()
    assert nics_by_gpu(found) == [[f"rdmap{switch}"] for switch in switches for _ in "ab"]
    assert found.nic_rate == 12.5e9


@pytest.mark.parametrize(
    ("setting", "usable"),
    [
        ("mlx5", "0123"),
        ("mlx5_1,mlx5_3:1", "13"),
        ("^mlx5_0", "123"),
        ("=mlx5", ""),
        ("^=mlx5_2,mlx5", "013"),
        ("mlx5_0:2", ""),
    ],
)
def test_nccl_ib_hca(setting, usable, tmp_path, monkeypatch):
    Machine(tmp_path, table()).install(monkeypatch)
    monkeypatch.setenv("NCCL_IB_HCA", setting)
    assert "".join(port.name[-1] for port in sysfs.ports() if not port.unused_because) == usable


def test_ports_that_are_down_slow_bonded_hidden_or_for_storage(tmp_path, monkeypatch):
    machine = Machine(tmp_path, table(nics=7)).install(monkeypatch)
    machine.set_port("mlx5_0", state="1: DOWN")
    machine.set_port("mlx5_1", rate="100 Gb/sec (1X NDR)")
    machine.set_port("mlx5_2", rate="200 Gb/sec (2X NDR)", **{"gid_attrs/ndevs/0": "bond2"})
    machine.write("sys/class/net/bond2/bonding/mode", "802.3ad")
    machine.write("sys/class/net/bond2/speed", 400_000)
    machine.set_port("mlx5_4", link_layer="Ethernet")
    machine.write("sys/class/infiniband/mlx5_5/device/infiniband_verbs/uverbs5/dev", "231:197")
    machine.set_port("mlx5_6", rate="100 Gb/sec (4X EDR)")
    found = discovery.this_machine()
    assert nics_by_gpu(found) == [["mlx5_2"], ["mlx5_3"], ["mlx5_2"], ["mlx5_3"]]
    assert [found.nic(rank, "out").rate for rank in range(4)] == [50e9] * 4
    assert [note.split()[0] for note in found.notes[:3]] == ["mlx5_0", "mlx5_4", "mlx5_5"]
    assert found.notes[3] == "NCCL avoids mlx5_1, which has only 100 Gb/s."
    assert found.notes[4].startswith("NCCL stripes GPU 0, GPU 1 over NICs that other GPUs use")


@pytest.mark.parametrize("visible", ["3,1", "GPU-1f,GPU-3f-beef", "1,3,-1,0"])
def test_cuda_visible_devices(visible, tmp_path, monkeypatch):
    Machine(tmp_path, table()).install(monkeypatch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert nics_by_gpu(discovery.this_machine()) == [["mlx5_1"], ["mlx5_3"]]


def test_nodes_that_differ_with_ranks_in_any_order(tmp_path, monkeypatch):
    Machine(tmp_path / "a", table()).install(monkeypatch)
    first = reports(monkeypatch, "a", [3, 2, 1, 0])
    Machine(tmp_path / "b", table(link="SYS")).install(monkeypatch).set_port("mlx5_1", state="")
    second = reports(monkeypatch, "b", [0, 1, 3])
    found = discovery.assemble([first[0], second[2], *first[1:], *second[:2]])
    assert [found.node_of(rank) for rank in range(7)] == [0, 1, 0, 0, 0, 1, 1]
    assert (found.hosts, found.node(1).nvlink_kind) == (("a", "b"), "none")
    assert found.rail_of(0) == found.rail_of(1) != found.rail_of(2)
    assert "On b: mlx5_1 is left out: its port is down." in found.notes
    assert Topology.from_dict(found.to_dict()) == found
    assert not Planner(found).plan(one_pair(7, 0, 5, 10**9) + one_pair(7, 0, 1, 10**9)).direct


def test_nvlink_domains_that_span_hosts(tmp_path, monkeypatch):
    all_reports = []
    for host, cluster in zip("abc", (7, 7, 8), strict=True):
        Machine(tmp_path / host, table(link="NV18"), True, cluster).install(monkeypatch)
        all_reports += reports(monkeypatch, host, range(4))
    found = discovery.assemble(all_reports)
    assert [any(link.network for link in found.links(0, peer)) for peer in (4, 8)] == [False, True]


def test_missing_nics_get_a_note_and_bad_gpus_an_error(tmp_path, monkeypatch):
    Machine(tmp_path, table(nics=0)).install(monkeypatch)
    found = discovery.assemble(
        [*reports(monkeypatch, "a", [0, 1]), *reports(monkeypatch, "b", [0])]
    )
    assert found.nics_per_node == 1 and "No RDMA NIC" in found.notes[0]
    for gpus, message in (([0, 0], "on one GPU"), ([0, 9], "does not know the GPU 9f")):
        with pytest.raises(NimbleError, match=message):
            discovery.assemble(reports(monkeypatch, "a", gpus))


def exchange_on_fake_machines(failing_rank):
    """Return the bytes that this rank relays. NVML does not know the GPU of `failing_rank`."""
    rank, patch = dist.get_rank(), pytest.MonkeyPatch()
    machine = Machine(tempfile.mkdtemp(), table()).install(patch)
    for nic in range(4):
        machine.set_port(f"mlx5_{nic}", rate="0.0001 Gb/sec")
    patch.setenv("NCCL_HOSTID", f"host{rank % 2}")
    patch.setattr(
        context.Transport,
        "own_gpu_uuid",
        lambda _: "none" if rank == failing_rank else f"{rank}f-beef",
    )
    rows = one_pair(4, 0, 1, 400)
    sent = torch.arange(rows[rank].sum() * 128.0).view(-1, 128)
    received = nimble_moe.all_to_all(sent, rows[:, rank], rows[rank])
    assert torch.equal(received.flatten(), torch.arange(rows[:, rank].sum() * 128.0))
    return nimble_moe.metrics()["nimble/bytes_relayed"]


def test_a_job_relays_over_discovered_links_unless_discovery_fails_on_a_rank(capfd):
    assert np.flatnonzero(run_ranks(4, exchange_on_fake_machines, None)).tolist() == [2, 3]
    assert capfd.readouterr().out.count("assumed not to block") == 1
    assert not any(run_ranks(4, exchange_on_fake_machines, 2))
    assert capfd.readouterr().out.count("not discovered: NVML does not know") == 1
