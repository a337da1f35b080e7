"""The simulator's GPU costs, its ranges, and what the docs say of them."""

import json
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from nimble_moe import Config, Topology
from nimble_moe.bench.forecast import print_forecast
from nimble_moe.bench.formatting import new_console
from nimble_moe.cli import main
from nimble_moe.planning.costs import GPU_COSTS, SLOWEST_INTRA_NODE_RATE, HostCosts
from nimble_moe.planning.fabric import Fabric
from nimble_moe.planning.machine_model import MachineModel
from nimble_moe.planning.published import all_to_alls, published_result_for
from nimble_moe.planning.simulator import SCENARIOS, SLOW_NVLINK, WORST_PEER, Simulator
from nimble_moe.planning.work import stock_work
from nimble_moe.report.page import describe_bottleneck
from nimble_moe.workloads.models import MODELS
from nimble_moe.workloads.routing import Routing
from nimble_moe.workloads.traffic import one_pair

ROOT = Path(__file__).parents[2]
DOCS = (ROOT / "docs/simulate.md").read_text()


def script(name):
    return import_module(f"benchmarks.{name}")


def test_the_fit_gives_the_constants():
    calibrate = script("calibrate")
    hosts = {"host": calibrate.fit_host(False)[0], "stock_host": calibrate.fit_host(True)[0]}
    assert replace(GPU_COSTS, **calibrate.fit_links(), **hosts) == GPU_COSTS
    assert calibrate.slowest_intra_node_rate() == SLOWEST_INTRA_NODE_RATE


def test_the_docs_name_each_held_out_row_that_is_missed():
    calibrate, rows = script("calibrate"), [row for row in all_to_alls() if row.use == "held out"]
    errors = [(row, calibrate.error(row, GPU_COSTS)) for row in rows]
    missed = [(row, error) for row, error in errors if abs(error) > 0.15]
    assert f"{len(rows) - len(missed)} of the {len(rows)} held-out" in DOCS
    for row, error in missed:
        cells = row.ranks, f"{1e6 * row.seconds:.0f} µs", f"{error:+.0%}".replace("-", "\u2212")
        assert "| {} | {} | {} |".format(*cells) in DOCS


@pytest.mark.parametrize(("model", "ranks"), [("mixtral-8x7b", 8), ("qwen3-30b", 16)])
def test_the_docs_table_is_what_the_script_prints(model, ranks):
    assert script("predictions").table_row(model, ranks, 4096) in DOCS


@pytest.mark.parametrize(("model", "ranks"), [("mixtral-8x7b", 32), ("qwen3-30b", 8)])
def test_the_manual_gives_todays_verdicts(model, ranks):
    assert script("predictions").verdict_row(model, ranks, 4096) in DOCS


@pytest.mark.parametrize(("model", "ranks"), [("qwen3-235b", 8), ("deepseek-v3", 16)])
def test_the_docs_table_for_windows_is_what_the_script_prints(model, ranks):
    page = ROOT / "docs/windows.md"
    assert script("predictions").window_row(model, ranks, 4096) in page.read_text()


def seconds(preset, scenario, sent):
    """Return the time on the links of one all-to-all."""
    return MachineModel(Fabric(Topology.load(preset)), SCENARIOS[scenario]).all_to_all(sent).links


def test_one_nodes_gpus_share_the_cap_on_a_peer():
    pair = one_pair(24, 0, 8, 10**9)
    for sent in (pair, pair.T):
        assert seconds("h100:3", WORST_PEER, sent) == pytest.approx(1 / 13.1)
    for other, shared in ((9, 2), (16, 1)):
        sent = pair + one_pair(24, 0, other, 10**9)
        assert seconds("h100:3", WORST_PEER, sent) == pytest.approx(shared / 13.1)
        assert seconds("h100:3", WORST_PEER, sent.T) == pytest.approx(shared / 13.1)
    # The cluster with the worst rate for one peer reported a bus bandwidth of 25 GB/s.
    even = np.full((16, 16), 1e9)
    assert 15 / seconds("h100:2", WORST_PEER, even) == pytest.approx(25, rel=0.05)


def test_nvlink_is_throttled_only_in_a_group_that_spans_a_network():
    assert seconds("h100:2", SLOW_NVLINK, one_pair(16, 0, 1, 10**9)) == pytest.approx(1 / 37)
    for preset, rate in (("h100:1", 450), ("gb200:2", 900)):
        full = 1 / (rate * GPU_COSTS.nvlink_share)
        assert seconds(preset, SLOW_NVLINK, one_pair(8, 0, 7, 10**9)) == pytest.approx(full)


def test_the_host_counts_before_the_first_rows_and_where_it_falls_behind():
    machine, host = (
        MachineModel(Fabric(Topology.load("h100:1")), GPU_COSTS),
        HostCosts(1, 0, 0, 2, 0),
    )
    rows, tokens = np.ones((8, 8), int), np.full(8, 4)
    small, large = (machine.round_trip(stock_work(rows, tokens, 8, n), host) for n in (1, 10**12))
    assert small.total == pytest.approx(1 + 3 * 2, rel=1e-3)  # three collectives
    assert large.host == 1 and large.links == pytest.approx(2 * 7000 / 450 / GPU_COSTS.nvlink_share)
    assert large.memory == pytest.approx(2 * (4 + 8) / 2 / 1.3)


def test_stock_pays_for_its_host_too():
    routing = MODELS["mixtral-8x7b"].routing(0, 8, 64)
    for config, host in ((None, GPU_COSTS.stock_host), (Config(), GPU_COSTS.host)):
        simulator = Simulator(Topology.load("h100:1"), GPU_COSTS, config)
        (found,) = simulator.estimates(routing, 8192, [GPU_COSTS])
        assert found.breakdown.host >= host.setup_seconds(8, 1) > 100e-6


def test_a_published_result_is_shown_only_if_hardware_and_shapes_match():
    def published_microseconds(
        preset, ranks=16, tokens=4096, experts=256, row_bytes=14336, hot=False
    ):
        ids = np.arange(tokens * 8).reshape(tokens, 8) % (experts >> hot)
        found = published_result_for(
            Topology.load(preset, ranks), Routing(experts, [ids] * ranks), row_bytes
        )
        return found and round(1e6 * found.seconds)

    assert [
        published_microseconds("h100"),
        published_microseconds("gb200"),
        published_microseconds("h100", 8),
    ] == [1485 + 1688, 578 + 527, 661 + 624]
    others = [
        {"tokens": 2048},
        {"experts": 128},
        {"row_bytes": 8192},
        {"hot": True},
        {"ranks": 128},
    ]
    assert not any(published_microseconds("h100", **each) for each in others)
    assert not any(map(published_microseconds, ["a100", "h800", "b200", "p5"]))


def test_simulate_prints_ranges_and_the_published_result(capsys):
    arguments = ["simulate", "deepseek-v3", "--topology", "h100:2", "--steps", "1"]
    assert main([*arguments, "--json"]) == 0
    (case,) = json.loads(capsys.readouterr().out)["cases"]
    stock, nimble = case["entrants"]["direct"], case["entrants"]["nimble-moe"]
    # The published stock times are 5,774 and 5,628 µs, without permutation or host time.
    assert stock["waits_for"]["links"] == pytest.approx(11.402e-3, rel=0.15)
    gains = np.divide(stock["seconds_range"], nimble["seconds_range"])
    assert case["over_direct_range"] == sorted(gains) and case["over_direct"] == gains[0]
    assert nimble["scenarios"]["slow_nvlink"]["over_direct"] < gains.min()
    assert (
        f"busy for {nimble['waits_for']['links'] / nimble['median_seconds']:.0%}"
        in describe_bottleneck(case)
    )
    print_forecast(new_console(), case)
    printed = capsys.readouterr().out
    assert "{:.2f}x to {:.2f}x over direct".format(*sorted(gains)) in printed
    assert "HybridEP was measured at 3.17 ms" in printed
