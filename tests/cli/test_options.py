"""Every option either has an effect, or is named in a warning or an error."""

import os
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest

from nimble_moe import Topology
from nimble_moe.bench import headline, planner_time, trials
from nimble_moe.bench.case import Size
from nimble_moe.bench.cases import NAMED_CASES, size_fields_of
from nimble_moe.cli import bench, main
from nimble_moe.planning.simulator import stock_rows
from nimble_moe.workloads.traffic import hotspot
from tests.cli.test_simulate import simulate
from tests.support.commands import NIMBLE
from tests.telemetry.test_recording import write_recording


@pytest.mark.parametrize("name", NAMED_CASES)
def test_a_case_depends_on_just_the_sizes_that_it_claims(name):
    def traffic(size):
        workload, row_bytes = NAMED_CASES[name](Topology.load("paper"), size).call(0)
        return stock_rows(workload) * row_bytes

    size = Size(tokens=16, hidden=16, hot_share=0.4)
    doubled = {
        field: size._replace(**{field: 2 * value}) for field, value in size._asdict().items()
    }
    matters = {field for field, new in doubled.items() if (traffic(new) != traffic(size)).any()}
    assert matters == size_fields_of(name)


def test_a_recording_is_scaled_to_other_sizes_and_groups(tmp_path, capsys):
    folder = write_recording(tmp_path / "run", "paper")  # 8 ranks, 2,048 tokens of 256 KiB
    (recorded,) = simulate(capsys, folder, "--steps=1")
    (resized,) = simulate(capsys, folder, "--steps=1", "--tokens=4096", "--hidden=1024")
    assert resized["busiest_rank_bytes"] == recorded["busiest_rank_bytes"] * 2 // 128
    assert resized["title"].endswith("scaled to 4096 tokens a rank, hidden size 1024")
    for ranks in (4, 32):
        (regrouped,) = simulate(capsys, folder, "--steps=1", "--topology=h100:4", "--ep", ranks)
        assert regrouped["ranks"] == ranks and regrouped["title"].endswith(f"{ranks} ranks")
        (loads,), (recorded_loads,) = (
            case["pictures"]["experts"].values() for case in (regrouped, recorded)
        )
        assert loads == pytest.approx(recorded_loads, abs=0.1)
    for arguments, message in [
        (["--topology=h100:4"], "`simulate --ep 32`"),
        (["--topology=h100:8", "--ep=64"], "a number that divides 32"),
        (["--ep=16"], "only 8 GPUs"),
    ]:
        assert main(["simulate", str(folder), *arguments]) == 2
        assert message in capsys.readouterr().err


def test_simulate_scales_a_matrix_and_names_what_it_cannot_use(tmp_path, capsys, monkeypatch):
    np.save(path := tmp_path / "it.npy", hotspot(8, 10**6, 0.9))
    monkeypatch.setenv("NIMBLE_FP8", "1")
    monkeypatch.setenv("NIMBLE_ROUNDS", "4")
    options = ["--topology=paper", "--megabytes=64", "--tokens=8", "--top-k=2"]
    assert main(["simulate", str(path), *options]) == 0
    printed, warnings = capsys.readouterr()
    assert "64 MB on the busiest rank" in printed and "runs with NIMBLE_ROUNDS=4" in printed
    assert f"--tokens, --top-k have no effect on {path}" in warnings
    assert "NIMBLE_FP8 has no effect" in warnings and "megabytes" not in warnings


@pytest.mark.parametrize(
    ("command", "warning"),
    [
        ("--planner --json x --tokens 8", "--json, --tokens have no effect on --planner."),
        ("--planner hotspot", "--planner has its own traffic, so it does not run hotspot."),
        ("--headline --topology paper --steps 2", "--topology has no effect on --headline."),
        ("--headline --sweep --scale 2", "--scale, --sweep have no effect on --headline."),
        ("--small --megabytes 1 --steps 2", "--megabytes has no effect on --small."),
        ("hotspot granite --tokens 8", "--tokens has no effect on hotspot."),
        ("--sizes --megabytes 8", "--megabytes has no effect on --sizes, which sets sizes."),
        ("qwen3-30b --hidden 64 --tokens 8", ""),
    ],
)
def test_bench_warns_before_it_measures(command, warning, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bench, "relaunch_as_ranks", lambda *arguments, **options: 0)
    monkeypatch.setattr(headline, "run_headline_cases", lambda steps: [])
    monkeypatch.setattr(planner_time, "benchmark_planner", lambda console: None)
    main(["bench", *command.split()])
    assert capsys.readouterr().err == (warning and f"nimble-moe: warning: {warning}\n")


def test_one_step_is_too_few_for_the_monitoring_trial(capsys):
    assert main(["trial", "monitoring", "--steps=1"]) == 2
    assert "needs --steps 2 or more" in capsys.readouterr().err


@pytest.mark.parametrize("steps", [2, 3, 10])
def test_the_monitoring_trial_times_as_many_steps_as_asked(steps, monkeypatch):
    def runner(job, case, config):
        return SimpleNamespace(time_step=lambda: 1.5 if config.monitor else 1.0)

    monkeypatch.setattr(trials, "_Runner", runner)
    job = SimpleNamespace(topology=Topology.load("testbed"), source="testbed")
    figures = trials.TRIALS["monitoring"].run(job, Size(), steps)
    assert figures["seconds"] == {"on": [1.5] * steps, "off": [1.0] * steps}
    assert figures["cost"] == 0.5


def test_oversized_json_is_not_blamed_on_steps(capsys):
    assert main(["simulate", "--costs", "/dev/zero"]) == 2
    assert "64 MiB. Give the file that `nimble-moe bench MODEL` saved." in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [["topo", "h100"], ["topo", "h100", "--json"]])
def test_a_reader_that_has_gone_causes_no_traceback(arguments):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        done = subprocess.run(
            [*NIMBLE, *arguments], stdout=pipe, stderr=subprocess.PIPE, timeout=60
        )
    assert (done.returncode, done.stderr) == (141, b"")
