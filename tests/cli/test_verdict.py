"""`nimble-moe simulate` on a model: both passes, memory, the break-even point and the advice."""

import json
import subprocess
import sys

import pytest

from nimble_kernels.fp8 import fp8_row_bytes
from nimble_moe.bench.lending_forecast import LENDING, SOURCE_RAIL
from nimble_moe.cli import main
from nimble_moe.planning.costs import GPU_COSTS
from nimble_moe.planning.layer_estimates import fp8_payload_bytes
from tests.cli.test_simulate import simulate
from tests.report.test_timeline import page_text

SHAPES = ["--experts=32", "--top-k=8", "--hidden=4096"]
CONFIG = {"hidden_size": 4096, "num_local_experts": 32, "num_experts_per_tok": 8}


def verdict(capsys, *arguments):
    (case,) = simulate(capsys, "--topology=paper", "--steps=1", *arguments)
    return case["verdict"]


def test_a_config_and_its_numbers_as_flags_give_the_same_verdict(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (case,) = simulate(capsys, tmp_path, "--topology=paper", "--steps=1")
    found = case["verdict"]
    assert found == verdict(capsys, *SHAPES)
    assert found["advice"] == "on" and found["sentence"].startswith("Switch nimble-moe on")
    assert found["forward"]["gain"] == case["over_direct_range"]
    # Stock's backward pass is its forward pass without the count gather and the host's set-up.
    set_up = GPU_COSTS.gather_seconds + GPU_COSTS.stock_host.setup_seconds(8, 1)
    forward, backward, total = (
        found[key]["stock_seconds"][0] for key in ("forward", "backward", "total")
    )
    assert forward - backward == pytest.approx(set_up) and total == forward + backward
    assert found["stock_buffer_bytes"] == pytest.approx(2 * 8 * 4096 * 8192, rel=0.02)
    assert 0 < found["nimble_buffer_bytes"] <= 0.4 * found["stock_buffer_bytes"]


def test_the_gain_crosses_one_at_the_break_even_point(capsys):
    tokens = verdict(capsys, *SHAPES)["break_even_tokens"]
    below, above = (verdict(capsys, *SHAPES, f"--tokens={int(f * tokens)}") for f in (0.9, 1.1))
    assert below["total"]["gain"][0] < 1 < above["total"]["gain"][0]
    assert above["advice"] == "measure"
    assert below["break_even_tokens"] == tokens


def test_a_tiny_batch_that_wins_on_host_time_hides_no_loss_above_it(capsys):
    found = verdict(capsys, "deepseek-v3", "--tokens=1", "--topology=h100:2")
    assert found["total"]["gain"][0] > 1.15 and found["break_even_tokens"] > 100
    assert found["advice"] == "measure" and "only host time" in found["sentence"]


def test_the_group_is_no_larger_than_the_experts_allow(capsys):
    arguments = ["mixtral-8x7b", "--steps=1", "--tokens=512", "--hidden=64"]
    assert main(["simulate", *arguments, "--topology=h100:4"]) == 0
    printed = capsys.readouterr().out
    assert "the first 8 of the 32 GPUs" in printed and "none up to 65,536 tokens" in printed
    assert printed.splitlines()[-1].startswith("Leave nimble-moe off")


def test_a_group_in_a_larger_cluster_is_as_quick_as_a_cluster_of_its_size(capsys):
    whole = verdict(capsys, *SHAPES, "--tokens=512", "--topology=paper:4")
    for topology in ("paper:8", "paper"):  # a preset with no number of nodes grows
        assert verdict(capsys, *SHAPES, "--tokens=512", "--topology", topology, "--ep=16") == whole


def test_fp8_shortens_only_nimble_moes_forward_pass(capsys, monkeypatch):
    plain = verdict(capsys, *SHAPES)
    monkeypatch.setenv("NIMBLE_FP8", "1")
    fp8 = verdict(capsys, *SHAPES)
    assert fp8["total"]["stock_seconds"] == plain["total"]["stock_seconds"]
    # Half of the bytes in one of the two exchanges is a quarter less.
    assert 0.75 < fp8["forward"]["nimble_seconds"][1] / plain["forward"]["nimble_seconds"][1] < 0.9
    assert fp8["backward"]["gain"] == pytest.approx(plain["backward"]["gain"], rel=0.05)
    assert all(fp8_payload_bytes(hidden) == fp8_row_bytes(hidden) for hidden in range(1, 8200, 7))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--experts=8"], "both --experts and --top-k"),
        (["--experts=8", "--top-k=9"], "only 8 experts"),
        (["mixtral-8x7b", "--ep=16"], "Give --ep one of: 2, 4, 8."),
        (["--experts=7", "--top-k=1"], "Give --ep one of: 7."),
        (["qwen3-30b", "--ep=32", "--topology=h100:2"], "only 16 GPUs"),
        (["qwen3-30b", "--ep=1"], "no token leaves its GPU"),
        (["pair-across", "--ep=8"], "needs two nodes"),
        (["--experts=1048576", "--top-k=1"], "Use fewer tokens or experts"),
        (["config.json"], "There is no file 'config.json'"),
    ],
)
def test_bad_options(arguments, message, capsys):
    assert main(["simulate", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_a_config_from_a_pipe_needs_no_torch_and_no_transformers():
    code = "import sys; sys.modules.update(torch=None, transformers=None); import nimble_moe.cli"
    command = [sys.executable, "-c", f"{code}; nimble_moe.cli.main()", "simulate", "/dev/stdin"]
    command += ["--topology=paper", "--tokens=1024", "--steps=1"]
    done = subprocess.run(
        command, input=json.dumps(CONFIG), capture_output=True, text=True, timeout=200
    )
    assert "top-8 of 32 experts" in done.stdout and not done.stderr


def lending(capsys, *arguments):
    (case,) = simulate(capsys, "--topology=paper", "--steps=1", *arguments)
    return case["lending"]


def test_lending_is_predicted_under_the_skew_and_the_width_that_are_given(tmp_path, capsys):
    widths = {"intermediate_size": 9999, "moe_intermediate_size": 4096}
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | widths))
    found = lending(capsys, tmp_path, "--skew=1.8")
    assert found == lending(capsys, *SHAPES, "--expert-width=4096", "--skew=1.8") | {
        "rank_loads": found["rank_loads"]
    }
    assert found["skew_before"] == pytest.approx(1.8, rel=0.05) and found["skew_after"] < 1.4
    source_rail, lent = (found["layer"][name] for name in (SOURCE_RAIL, LENDING))
    flops = 6 * 3 * 4096 * 4096 * found["skew_before"] * 8 * 4096
    assert source_rail["expert_seconds"] == pytest.approx(flops / 600e12)
    assert lent["seconds"][0] == pytest.approx(lent["expert_seconds"] + lent["exchange_seconds"][0])
    gain = source_rail["seconds"][0] / lent["seconds"][0]
    assert gain > 1 and pytest.approx(gain) in lent["over_source_rail"]
    assert lending(capsys, "hotspot") is None and not lending(capsys, "balanced")["loans"]
    assert main(["simulate", *SHAPES, "--skew=0.5"]) != 0
    assert "Give 1 or more" in capsys.readouterr().err


def test_the_report_says_what_lending_would_save(tmp_path, capsys):
    assert main(["simulate", "granite", "--topology=h100:1", "--steps=2", "--json"]) == 0
    (tmp_path / "it.json").write_text(capsys.readouterr().out)
    text = page_text(tmp_path / "it.json", tmp_path)
    assert "would take the busiest rank from 1." in text and "before and after lending" in text
