"""nimble-moe simulate, its generators and its files."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from nimble_moe import NimbleError, Topology, workloads
from nimble_moe.bench.case import Size
from nimble_moe.bench.cases import GENERIC_CASES, make_cases
from nimble_moe.cli import main
from nimble_moe.planning.costs import GPU_COSTS
from nimble_moe.planning.simulator import stock_rows
from nimble_moe.workloads.files import read_steps
from nimble_moe.workloads.traffic import one_pair
from tests.support.commands import NIMBLE, run

MATRIX = [[0, 1500, 2], [30, 0, 4000000], [5, 6, 0]]
CSV = "0,1500,2\n30,0,4000000\n5,6,0\n"


def simulate(capsys, *arguments):
    assert main(["simulate", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)["cases"]


def test_one_pair_gains_its_four_rails_and_names_its_nic(tmp_path, capsys):
    np.save(tmp_path / "pair.npy", one_pair(8, 1, 5, 40_000_000_000))
    (case,) = simulate(capsys, tmp_path / "pair.npy", "--topology", "paper")
    direct = case["entrants"]["direct"]
    assert direct["median_seconds"] == pytest.approx(0.8 / GPU_COSTS.nic_share, rel=0.01)
    assert direct["seconds_range"] == pytest.approx([direct["median_seconds"], 40 / 13.1], rel=0.01)
    assert direct["limiting_link"] in ("node0.nic1 out", "node1.nic1 in")
    assert 3 < case["over_direct"] < 4 and case["lp_bound_seconds"] == pytest.approx(0.2)


def test_every_generator_and_a_recorded_routing(capsys):
    granite = Path(workloads.__file__).with_name("granite-3.1-1b-a400m.npz")
    cases = simulate(
        capsys, *GENERIC_CASES, granite, "--topology", "paper", "--steps", 1, "--tokens", 2048
    )
    assert len(cases) == len(GENERIC_CASES) + 1
    for case in cases:
        assert case["lp_bound_seconds"] < case["entrants"]["nimble-moe"]["median_seconds"]
    # Top-2 leaves so few duplicates to remove that the host's time outweighs them.
    assert [case["name"] for case in cases if case["over_direct"] < 1] == ["balanced-8"]


def test_generators_are_what_their_names_say():
    cases = make_cases(list(GENERIC_CASES.keys() - {"balanced-8"}), Topology.load("h100"), Size())
    rows = {name: stock_rows(case.workload(0)) for name, case in cases.items()}

    def skew(name, axis):
        return rows[name].sum(axis).max() / rows[name].sum(axis).mean()

    assert skew("balanced", 0) < 1.1 < 1.5 < min(skew("hot-experts", 0), skew("hot-rank", 0))
    assert skew("balanced", 1) == 1 and min(skew("ragged", 1), skew("embedding", 1)) > 2
    assert len({cases["rotating"].workload(step).sum(0).argmax() for step in range(4)}) == 4
    assert (rows["halo"] == rows["halo"].T).all() and ((rows["halo"] > 0).sum(1) == 4).all()
    assert (rows["burst"] > rows["burst"].max() / 2).sum() == 2


def test_it_needs_no_torch():
    code = "import sys; sys.modules['torch'] = None; from nimble_moe.cli import main; main()"
    printed = run(sys.executable, "-c", code, "simulate", "hot-rank", "--topology", "h100:16")
    assert "simulated, not measured" in printed and "x over direct" in printed


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        CSV.replace(",", ";").replace("\n", ";;\r\n"),
        CSV.replace(",", "   ").replace("4000000", "4.000000000000000000e+06"),
        "Bytes sent\n\nto 0,to 1,to 2\n" + CSV + ",,\n",
        "0,1,2\n" + CSV,
        "```\n" + CSV.replace(",", ",,") + "```\n",
        ",0,1,2\n" + "".join(f"{i},{line}\n" for i, line in enumerate(CSV.split())),
        "from\ta\tb\tc\n"
        + "".join(f'"r {line[0]}"\t{line}\n' for line in CSV.split()).replace(",", "\t"),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_csv_as_people_save_it(text, encoding, tmp_path):
    (tmp_path / "it.csv").write_text(text, encoding)
    assert read_steps(tmp_path / "it.csv", 3)[0].tolist() == MATRIX


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "no matrix"),
        (CSV.replace("1500", "1.500"), "Line 1 has '1.500', which reads two ways"),
        (CSV.replace("30", "-30"), "Line 2 has '-30'"),
        (CSV.replace("4000000", "4 MB"), "with no unit"),
        (CSV + "1,2,3\n", "without totals"),
        ("0,1\n1,0\n", r"needs \(3, 3\)"),
        (np.full((3, 3), np.nan), "whole numbers"),
        (np.array([{}]), "cannot be read"),
    ],
    ids=range(8),
)
def test_bad_files(contents, message, tmp_path):
    path = tmp_path / "bad.npy"
    path.write_text(contents) if isinstance(contents, str) else np.save(path, contents)
    with pytest.raises(NimbleError, match=f"bad.npy.*{message}"):
        read_steps(path, 3)


def test_it_prints_in_an_ascii_locale():
    env = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert "over direct" in run(
        *NIMBLE, "simulate", "balanced", "--tokens=64", "--steps=1", env=env
    )
