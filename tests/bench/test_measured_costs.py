"""`bench MODEL` times every route and DeepEP, and `simulate --costs` uses what it measured."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from nimble_moe import Topology
from nimble_moe.bench import measure_costs
from nimble_moe.bench.case import Size
from nimble_moe.bench.cases import make_cases
from nimble_moe.bench.deepep import time_deepep
from nimble_moe.bench.job import Job
from nimble_moe.bench.peer_rates import MeasuredRate, PeerRates
from nimble_moe.bench.results import Links, make_document
from nimble_moe.cli import main
from nimble_moe.group.registry import transport_for
from tests.bench import deep_ep_stand_in
from tests.support.commands import TORCHRUN, run
from tests.support.ranks import run_ranks, topology_file


def costs_document(topology="h100:2", **costs):
    return make_document(Topology.load(topology), Links.GPU.value, []) | {"costs": costs}


def simulate(capsys, tmp_path, document, *arguments):
    (file := tmp_path / "costs.json").write_text(json.dumps(document))
    code = main(["simulate", "qwen3-30b", "--steps=1", "--json", "--costs", str(file), *arguments])
    printed = capsys.readouterr()
    return json.loads(printed.out)["cases"][0]["entrants"] if code == 0 else printed.err


def test_one_command_times_every_route_and_saves_costs_for_simulate(tmp_path, capsys):
    (tmp_path / "deep_ep.py").write_text("from tests.bench.deep_ep_stand_in import ElasticBuffer")
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    env["PYTHONPATH"] = os.pathsep.join(map(str, (tmp_path, Path(__file__).parents[2])))
    command = ["--nproc-per-node=4", "-m", "nimble_moe", "bench", "qwen3-30b", "--tokens=32"]
    options = ["--steps=2", "--topology", topology_file(2, 2)]
    printed = run(*TORCHRUN, *command, *options, env=env, cwd=tmp_path)
    assert "with measured costs" in printed and "DeepEP 1 took" in printed
    document = json.loads((tmp_path / "nimble-moe-bench.json").read_text())
    (case,) = document["cases"]
    routes = {"one hop", "source rail, once per node", "destination rail", "rails", "planner"}
    assert case["entrants"].keys() == case["predicted"].keys() == {"direct", "nimble-moe", *routes}
    assert len(case["deepep"]["seconds"]) == 2
    assert {"round_seconds", "peer_rate", "intra_node_rate", "host_factor"} < document[
        "costs"
    ].keys()
    for name, entrant in simulate(capsys, tmp_path, document, "--tokens=32").items():
        assert entrant["median_seconds"] == case["predicted"][name]["seconds_with_measured_costs"]


def deepep_in_each_state():
    topology = Topology.load(topology_file(1, 2))
    job = Job("", topology, Links.CPU, torch.device("cpu"), transport_for(None))
    (case,) = make_cases(["qwen3-30b"], topology, Size(tokens=16)).values()
    deepep_1 = SimpleNamespace(Buffer=deep_ep_stand_in.Buffer)

    def timed(module):
        with patch.dict(sys.modules, deep_ep=module):
            return time_deepep(job, case, 3)

    found = [timed(deepep_1), timed(None if dist.get_rank() else deepep_1)]
    with patch.object(deepep_1.Buffer, "combine", lambda self, x, handle: [torch.zeros(16, 2048)]):
        return [*found, timed(deepep_1)]


def test_deepep_1_is_timed_only_if_all_ranks_have_it_and_its_sums_are_right():
    timed, partly_installed, wrong = run_ranks(2, deepep_in_each_state)[0]
    assert len(timed["seconds"]) == 3
    assert "rank 1 cannot import" in partly_installed["not_timed"]
    assert "did not return the sum" in wrong["not_timed"]


@pytest.mark.parametrize(
    ("nodes", "one", "together", "peer_rate", "nic_share"),
    [(2, 13, 13, 13, 0.9), (3, 13, 26, 13, 0.9), (8, 13, 35, 13, 0.7), (2, 20, 48, 48, 0.96)],
)
def test_a_cap_on_each_peer_is_not_taken_for_a_slow_nic(nodes, one, together, peer_rate, nic_share):
    rates = {
        "network": PeerRates(*(MeasuredRate(each * 1e9, each / 50) for each in (one, together)))
    }
    job = SimpleNamespace(topology=Topology.load(f"h100:{nodes}"))
    with patch.object(measure_costs, "measure_peer_rates", return_value=rates):
        found = measure_costs._link_costs(job, 1e-4)
    assert found == {"round_seconds": 1e-4, "peer_rate": peer_rate * 1e9, "nic_share": nic_share}


def test_a_measured_rate_for_one_peer_narrows_the_range_to_one_value(capsys, tmp_path):
    unmeasured = simulate(capsys, tmp_path, costs_document())["direct"]
    measured = simulate(capsys, tmp_path, costs_document(peer_rate=13.1e9))["direct"]
    low, high = unmeasured["seconds_range"]
    assert low < high and measured["seconds_range"] == [pytest.approx(high)] * 2


def test_a_slower_host_slows_only_its_own_path(capsys, tmp_path):
    usual, slow = (
        simulate(capsys, tmp_path, costs_document("h100:1", host_factor=factor), "--tokens=64")
        for factor in (1, 10)
    )
    assert slow["direct"] == usual["direct"]
    assert slow["nimble-moe"]["median_seconds"] > 3 * usual["nimble-moe"]["median_seconds"]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ([], "has no costs"),
        (costs_document() | {"version": 2}, "Upgrade nimble-moe"),
        (costs_document(peer_rates=1), "Did you mean 'peer_rate'"),
        (costs_document(copy_rate=0), "copy_rate is 0"),
        (costs_document(copy_rate=float("nan")), "copy_rate is nan"),
        (costs_document(nic_share="90%"), "nic_share is '90%'"),
        (costs_document() | {"topology": 3}, "costs.json"),
        (costs_document("testbed"), "do not carry over"),
    ],
)
def test_a_bad_file_of_costs_is_refused(capsys, tmp_path, document, message):
    assert message in simulate(capsys, tmp_path, document, "--topology=h100:2")
