"""nimble-moe doctor, alone and on the testbed."""

import os
import re

import pytest

from commands import NIMBLE, need_testbed, run
from machines import Machine, table
from nimble_moe.bench.doctor import OK, PROBLEM, local
from ranks import topology_file


def test_alone_it_says_what_is_wrong_and_what_to_do():
    env = os.environ | {"NIMBLE_HOOK": "0", "NCCL_P2P_DISABLE": "1", "CUDA_VISIBLE_DEVICES": ""}
    printed = run(*NIMBLE, "doctor", env=env, code=1)
    assert re.search(r"PROBLEM DeepSpeed hook: not live.*\n +Unset NIMBLE_HOOK", printed)
    assert re.search(r"PROBLEM NCCL: with NCCL_P2P_DISABLE=1.*\n +Unset it", printed)
    assert printed.count("PROBLEM") == printed.count("equals the stock path") == 2


@pytest.mark.parametrize("faults", [[], ["--fault", "node1.nic0,rate=0.2"]])
def test_it_names_a_slow_nic_and_passes_a_healthy_fabric(tmp_path, faults):
    need_testbed()
    topology = topology_file(2, 2, nvlink=6000, nic=2000, folder=tmp_path)
    printed = run(
        *NIMBLE,
        "testbed",
        "--topology",
        topology,
        *faults,
        *NIMBLE,
        "doctor",
        code=len(faults) // 2,
    )
    assert re.findall(r"PROBLEM (\S+ \S+)", printed) == ["links: node1.nic0"] * bool(faults)
    assert "ok      NIC counters: bytes sent" in printed and printed.count("MB/s") >= 11


def test_nccl_settings_are_found_in_its_files_too(tmp_path, monkeypatch):
    machine = Machine(tmp_path, table()).install(monkeypatch)
    assert [finding.level for finding in local.nccl_settings()] == [OK]
    machine.write("etc/nccl.conf", "#NCCL_IB_DISABLE=1\nNCCL_NET=Socket")
    monkeypatch.setenv("NCCL_IB_HCA", "mlx5_0")
    net, hca = local.nccl_settings()
    assert (net.level, hca.level) == (PROBLEM, PROBLEM)
    assert "nccl.conf" in net.remedy and "mlx5_1, mlx5_2, mlx5_3" in hca.text
