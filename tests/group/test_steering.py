"""Steering, the route tuner, and dead or stalled ranks, with real processes."""

import datetime
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import nimble_moe
from nimble_moe import Config, ExchangeFailed
from nimble_moe.group.registry import context_for, transport_for
from nimble_moe.workloads.traffic import one_pair
from tests.alltoall.test_drop_in import send
from tests.support.commands import NIMBLE, need_testbed, run
from tests.support.ranks import run_ranks, topology_file
from tests.topology.machines import Machine, table

TESTS = Path(__file__).parent


def on_the_testbed(tmp_path, *command):
    need_testbed()
    topology = topology_file(2, 2, nvlink=12_000, nic=3000, folder=tmp_path)
    return run(*NIMBLE, "testbed", "--topology", topology, *command)


def test_results_hold_while_links_and_plans_change(tmp_path):
    printed = on_the_testbed(tmp_path, sys.executable, TESTS / "soak.py", 24)
    figures = json.loads(next(line for line in printed.splitlines() if line.startswith("{")))
    assert figures["replanned"] >= 4 and figures["steered"]


def test_no_survivor_of_a_kill_hangs(tmp_path):
    printed = on_the_testbed(tmp_path, sys.executable, TESTS / "kills.py", 6)
    assert printed.count("came through 6 kills") == 4
    assert printed.count("was waiting in") >= 3 * 6


def switch_to_direct_and_back(folder):
    file, skew = Path(folder, f"direct-{dist.get_rank()}"), one_pair(4, 0, 3, 500)
    config = Config(topology=topology_file(2, 2), min_bytes=0, direct_file=file, debug=True)
    relayed = [send(skew, config)[1] for _ in range(2)][1:]
    for change in (file.touch, file.unlink, nimble_moe.force_direct):
        if dist.get_rank() == 2:
            change()
            local_monitor = context_for(transport_for(None), config).steering.local_monitor
            while local_monitor.file_exists != file.exists():
                time.sleep(0.05)
        relayed.append(send(skew, config)[1])
    return relayed, nimble_moe.metrics()["nimble/health/direct_groups"]


def test_one_rank_switches_all_to_direct_routes_and_back(tmp_path, capsys):
    assert run_ranks(4, switch_to_direct_and_back, tmp_path) == [([1, 0, 1, 0], 1)] * 4
    printed = capsys.readouterr().out
    assert printed.count("routes are direct: rank 2") == 2 * printed.count("planned again") == 2


def run_on_a_wrong_topology():
    """The topology is wrong: on loopback, forty rounds of relays are slower than one hop."""
    config = Config(topology=topology_file(2, 2), min_bytes=0, relay_memory=4096, debug=True)
    relayed = [send(one_pair(4, 0, 3, 1000), config)[1] for _ in range(20)]
    return relayed, nimble_moe.metrics()["nimble/health/direct_groups"]


def test_all_ranks_fall_back_together_when_planning_loses(capsys):
    first, *others = run_ranks(4, run_on_a_wrong_topology)
    assert others == [first] * 3
    relayed, direct_groups = first
    # A noisy machine may bring on a second trial, in which the relays get their three calls.
    assert all(relayed[:4]) and relayed[4:8].count(0) and sum(relayed[8:]) <= 3
    assert direct_groups == 1
    printed = capsys.readouterr().out
    assert printed.count("take the route 'one hop'") == printed.count("no gain is expected") == 1


def run_with_a_late_rank():
    config = Config(topology=topology_file(2, 2), debug=True)
    for _ in range(36):
        time.sleep(0.06 * (dist.get_rank() == 2))
        nimble_moe.all_to_all(torch.ones(4), config=config)
    return nimble_moe.metrics()


def test_a_late_rank_is_named_and_no_link_is_blamed(capsys):
    for metrics in run_ranks(4, run_with_a_late_rank):
        assert (metrics["nimble/health/late_ranks"], metrics["nimble/health/slow_links"]) == (1, 0)
        assert any(key.endswith("/rank2/ms") for key in metrics)
    assert capsys.readouterr().out.count("is always late") == 1


def stall_rank_3(nodes, nvlink, part):
    group = dist.new_group(timeout=datetime.timedelta(seconds=4))
    settings = {"min_bytes": 0, "rounds": 3, "stall_seconds": 0.5, "nvlink": nvlink}
    config = Config(topology=topology_file(nodes, 4 // nodes), **settings)
    dispatcher = nimble_moe.Dispatcher(4, group, config)
    routed = dispatcher.dispatch(torch.ones(8, 4), torch.arange(4).repeat(8, 1), torch.ones(8, 4))
    if dist.get_rank() != 3:
        with pytest.raises(ExchangeFailed, match=f"waiting in combine_forward, {part}"):
            dispatcher.combine(routed.tokens, routed)
        with pytest.raises(ExchangeFailed, match="failed earlier"):
            dispatcher.combine(routed.tokens, routed)


@pytest.mark.parametrize("route", [(2, "collective", "round "), (1, "window", "the fence ")])
def test_survivors_say_whom_they_wait_for_and_then_raise(route, capsys):
    run_ranks(4, stall_rank_3, *route)
    lines = capsys.readouterr().out.splitlines()
    for rank in range(3):
        assert any(
            f"rank {rank} has waited" in line and f"combine_forward, {route[2]}" in line
            for line in lines
        )
        assert (
            f"nimble-moe: rank {rank}: not among those waiting, so dead or stuck: rank 3." in lines
        )


def lose_a_port(folder):
    machine = Machine(Path(folder, str(dist.get_rank())), table()).install(pytest.MonkeyPatch())
    os.environ["GLOO_SOCKET_IFNAME"] = "eth7"  # gloo has its sockets already
    config = Config(topology=topology_file(2, 2), debug=True)
    if dist.get_rank() == 3:
        machine.write("sys/class/net/eth7/operstate", "down")
    while not nimble_moe.metrics()["nimble/health/slow_links"]:
        nimble_moe.all_to_all(torch.ones(4), config=config)


def test_a_port_that_is_down_is_named_by_its_rank_and_its_group(tmp_path, capsys):
    run_ranks(4, lose_a_port, tmp_path)
    printed = capsys.readouterr().out
    assert printed.count("has gone down") == printed.count("its port is down") == 1
    assert "node1.nic1 (eth7 on" in printed


def nimble_threads():
    return sorted(each.name for each in threading.enumerate() if each.name.startswith("nimble-moe"))


def create_and_destroy_groups():
    handler = signal.getsignal(signal.SIGTERM)
    config = Config(topology=topology_file(2, 1))
    kept = []  # so that the threads end because their group is destroyed, not because it is freed
    for _ in range(5):
        group = dist.new_group()
        with patch.dict(os.environ, GLOO_SOCKET_IFNAME="eth7"):  # loopback has no counters
            kept.append((group, nimble_moe.Dispatcher(2, group, config)))
        assert "nimble-moe counters" in nimble_threads()
        loader = torch.utils.data.DataLoader(
            range(4),
            num_workers=1,
            multiprocessing_context="fork",
            collate_fn=lambda _: nimble_threads(),
        )
        assert list(loader) == [[]] * 4
        kept[-1][1].dispatch(torch.ones(2, 4), torch.ones(2, 1).long(), torch.ones(2, 1))
        dist.barrier()
        dist.destroy_process_group(group)
    deadline = time.monotonic() + 20
    while set(nimble_threads()) - {"nimble-moe bulletin"} and time.monotonic() < deadline:
        time.sleep(0.05)
    assert signal.getsignal(signal.SIGTERM) is handler
    return nimble_threads()


def test_forks_and_destroyed_groups_leave_no_thread():
    # The thread that is left is the metrics publisher's. It belongs to the default group.
    assert run_ranks(2, create_and_destroy_groups) == [["nimble-moe bulletin"], []]


def test_sigterm_ends_a_rank_as_it_would_without_nimble_moe(tmp_path):
    script = (
        "import os, signal, time, torch.distributed as d, nimble_moe\n"
        "d.init_process_group('gloo', store=d.HashStore(), rank=0, world_size=1)\n"
        "nimble_moe.Dispatcher(2); os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)"
    )
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    run(sys.executable, "-c", script, code=-signal.SIGTERM, cwd=tmp_path, env=env)
    assert list(tmp_path.iterdir()) == []
