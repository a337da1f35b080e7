"""nimble-moe doctor, alone and on the testbed."""

import json
import os
import re

import pytest

from nimble_moe.bench.peer_rates import MeasuredRate, PeerRates
from nimble_moe.doctor import local
from nimble_moe.doctor.findings import NOTE, OK, PROBLEM
from nimble_moe.doctor.rates import judge_rates
from tests.support.commands import NIMBLE, need_testbed, run
from tests.support.ranks import topology_file
from tests.topology.machines import Machine, table


def test_alone_it_says_what_is_wrong_and_what_to_do():
    env = os.environ | {"NIMBLE_HOOK": "0", "NCCL_P2P_DISABLE": "1", "CUDA_VISIBLE_DEVICES": ""}
    printed = run(*NIMBLE, "doctor", env=env, code=1)
    assert re.search(r"PROBLEM DeepSpeed hook: not live.*\n +Unset NIMBLE_HOOK", printed)
    assert re.search(r"PROBLEM NCCL: with NCCL_P2P_DISABLE=1.*\n +Unset it", printed)
    assert printed.count("PROBLEM") == printed.count("equals the stock path") == 2


def on_the_testbed(folder, *options, faults=()):
    need_testbed()
    topology = topology_file(2, 2, nvlink=6000, nic=2000, folder=folder)
    command = *NIMBLE, "testbed", "--topology", topology, *faults, *NIMBLE, "doctor", *options
    return run(*command, code=int(bool(faults)))


def test_it_names_a_slow_nic(tmp_path):
    printed = on_the_testbed(tmp_path, faults=["--fault", "node1.nic0,rate=0.2"])
    assert re.findall(r"PROBLEM (\S+ \S+)", printed) == ["links: node1.nic0"]
    assert "ok      NIC counters: bytes sent" in printed and printed.count("MB/s") >= 11


def test_it_passes_a_healthy_fabric_and_gives_its_rates_as_json(tmp_path):
    printed = on_the_testbed(tmp_path, "--json")
    document, _ = json.JSONDecoder().raw_decode(printed, printed.index("{\n"))
    assert {each["subject"] for each in document["findings"]} >= {"links", "network", "NVLink"}
    assert len(document["links"]) == 6
    for name, shaped in (("network", 2e6), ("nvlink", 6e6)):
        for rate in document["rates"][name].values():
            assert rate["bytes_per_second"] == pytest.approx(rate["share"] * shaped)


@pytest.mark.parametrize(
    ("shares", "levels", "remedy"),
    [
        ({"network": (0.93, 0.9), "nvlink": (0.6, 0.72)}, [OK, OK], ""),
        ({"network": (0.27, 0.9)}, [NOTE], "NICs are healthy.*NCCL_NCHANNELS_PER_NET_PEER"),
        ({"network": (0.9, 0.2)}, [OK], ""),  # one slow link, which the probes name
        ({"network": (0.2, 0.25)}, [PROBLEM], "GPUDirect"),
        ({"network": (0.9, 0.9), "nvlink": (0.05, 0.2)}, [OK, NOTE], "NCHANNELS_PER_NET_PEER"),
        ({"nvlink": (0.05, 0.2)}, [NOTE], "NCCL_MIN_P2P_NCHANNELS"),
    ],
)
def test_a_nic_that_one_flow_cannot_fill_is_no_problem(shares, levels, remedy):
    rates = {
        name: PeerRates(*(MeasuredRate(5e10 * each, each) for each in two))
        for name, two in shares.items()
    }
    findings = list(judge_rates(rates))
    assert [each.level for each in findings] == levels and re.search(remedy, findings[-1].remedy)


def test_nccl_settings_are_found_in_its_files_too(tmp_path, monkeypatch):
    machine = Machine(tmp_path, table()).install(monkeypatch)
    assert [finding.level for finding in local.check_nccl_settings()] == [OK]
    machine.write("etc/nccl.conf", "#NCCL_IB_DISABLE=1\nNCCL_NET=Socket")
    monkeypatch.setenv("NCCL_IB_HCA", "mlx5_0")
    net, hca = local.check_nccl_settings()
    assert (net.level, hca.level) == (PROBLEM, PROBLEM)
    assert "nccl.conf" in net.remedy and "mlx5_1, mlx5_2, mlx5_3" in hca.text
