"""The demo and the benchmark, as commands. Speeds are not asserted; bytes and results are."""

import json
import os
import sys

import numpy as np
import pytest

from nimble_moe.bench import headline
from nimble_moe.bench.case import Size
from nimble_moe.bench.cases import GENERIC_CASES, SIZES_IN_MB, make_case_of_size, make_cases
from nimble_moe.cli import main
from nimble_moe.report import page
from nimble_moe.topology import Topology
from tests.support.commands import NIMBLE, TORCHRUN, need_testbed, run

WITHOUT_NAMESPACES = """
import sys
from nimble_moe.bench.testbed import namespaces
from nimble_moe.cli import main
def refuse():
    raise PermissionError("unshare: Operation not permitted")
namespaces.isolate = refuse
sys.exit(main(sys.argv[1:]))
"""


def test_the_testbeds_counters_show_that_tokens_cross_the_network_once(tmp_path):
    need_testbed()
    options = ["--scale", 2, "--tokens", 512, "--megabytes", 4, "--steps", 1]
    printed = run(*NIMBLE, "bench", "hotspot", "granite", *options, "--json", tmp_path / "out.json")
    assert "shaped testbed" in printed and "predicted at 400 Gb/s" in printed
    hotspot, granite = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert len(hotspot["entrants"]) == len(granite["entrants"]) == 4
    assert all(0 < each["share_of_lp_bound"] < 1.1 for each in granite["entrants"].values())
    stock, nimble = (granite["entrants"][name]["nic_bytes"] for name in ("direct", "nimble-moe"))
    assert stock >= 3.5 * nimble > 0
    run(*NIMBLE, "report", tmp_path / "out.json", "-o", tmp_path / "out.html")
    assert (tmp_path / "out.html").read_text().count("<img") == 3 + 4


def test_bench_under_torchrun():
    command = ["--nproc-per-node=4", "-m", "nimble_moe", "bench", "--topology", "paper"]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    printed = run(*TORCHRUN, *command, "--megabytes=1", "--tokens=16", "--steps=1", env=env)
    assert "not shaped" in printed and printed.count("x over direct") == 4
    assert "across nodes" not in printed


def test_without_namespaces_the_demo_says_so_and_still_checks_results(tmp_path):
    printed = run(sys.executable, "-c", WITHOUT_NAMESPACES, "demo", "--tokens", 64, cwd=tmp_path)
    assert (tmp_path / "nimble-moe-demo.html").read_text().count("<img") == 4 + 3
    assert "does not allow the testbed" in printed and printed.count("simulated time") == 2
    assert printed.count("identical") == 2 and "(rounding)" in printed
    assert printed.count("node1.nic3") == 2 and "measured" not in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hotspots"], "Did you mean 'hotspot'"),
        (["pair-across", "--topology", "testbed:1"], "needs two nodes"),
        (["--json", "/no/such/folder/[bold]x.json"], "[bold]x.json cannot be written"),
        (["--sizes", "--sweep"], "--sizes takes named cases"),
        (["--steps", "0"], "must be above 0"),
    ],
)
def test_bad_options_are_refused_before_any_rank_starts(arguments, message):
    printed = run(*NIMBLE, "bench", *arguments, code=2)
    assert message in printed and "Starting" not in printed


def test_the_headline_draws_only_what_was_measured_and_fails_on_a_missed_goal(monkeypatch):
    times = {name: {"median_seconds": 1.0} for name in ("direct", "nimble-moe")}
    case = {"name": "", "title": "", "busiest_rank_bytes": 1, "entrants": times, "goal": 2}
    cases = [case | {"over_direct": 3, "over_best_static": 1.5}, case | {"over_direct": 2.5}]
    job = {"topology": {"nodes": 2, "gpus_per_node": 4}, "times_are": "", "cases": cases}
    (axes,) = page.render_chart({"heats": [job]}, "").axes
    assert [bar.get_width() for bar in axes.patches] == [3, 2.5, 1.5]
    monkeypatch.setattr(headline, "run_headline_cases", lambda steps: [job])
    assert main(["bench", "--headline"]) == 0
    cases[1]["over_direct"] = 1.9
    assert main(["bench", "--headline"]) == 1


@pytest.mark.parametrize("name", ["hotspot", "pair-across", "granite"])
def test_a_case_has_the_size_that_its_column_says(name):
    for megabytes in SIZES_IN_MB:
        call = make_case_of_size(name, Topology.load("testbed"), Size(), megabytes).call(0)
        assert call.busiest_rank_bytes == pytest.approx(megabytes * 1e6, rel=0.03)


def test_cases_are_what_their_titles_say():
    cases = make_cases(
        [name for name in GENERIC_CASES if name != "balanced-8"],
        Topology.load("testbed-switch"),
        Size(tokens=100),
    )
    hot = cases["hotspot"].workload(0)
    assert hot[3, 0] / hot[3].sum() == pytest.approx(0.9, abs=0.005)
    tokens = [len(ids) for ids in cases["granite-ragged"].workload(0).expert_ids]
    assert tokens[8] / sum(tokens[8:]) == pytest.approx(0.9, abs=0.005)
    limited = np.concatenate(cases["balanced-256"].workload(0).expert_ids)
    assert max(len(set(ids // 32)) for ids in limited) == 4
    assert not np.array_equal(*(cases["granite"].workload(step).copies() for step in (0, 1)))
