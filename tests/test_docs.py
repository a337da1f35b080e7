"""The manual's snippets and commands. Those that take minutes or a cluster are only parsed."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import nimble_moe
from huggingface_train import save_small_qwen
from megatron_on_cpu import pretend_cpu_is_cuda
from nimble_moe.cli import main, parse
from nimble_moe.deepspeed.options import parse_options
from nimble_moe.workloads.traffic import hotspot
from tests.bench.test_measured_costs import costs_document
from tests.support.commands import NIMBLE, run
from tests.support.ranks import run_ranks
from tests.telemetry.test_recording import write_recording
from tests.topology.machines import Machine, table
from tests.wandb.wandb_files import offline

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TESTED_ELSEWHERE = ("bench", "trial", "testbed", "demo", "doctor", "run")


def blocks(language):
    pattern = re.compile(f"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [block for page in PAGES for block in pattern.findall(page.read_text())]


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            if anchor:
                titles = re.findall("^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in slugs, f"{page.name}: {file}#{anchor}"


def test_json_is_a_topology_or_a_deepspeed_config():
    documents = [json.loads(block) for block in blocks("json")]
    assert len(documents) >= 3
    for each in documents:
        assert (
            parse_options(each["nimble"])
            if "nimble" in each
            else nimble_moe.Topology.from_dict(each)
        )


def python_snippets(model_path):
    pretend_cpu_is_cuda()
    for block in blocks("python"):
        rows = torch.randn(8, 4)
        names = {
            "nimble_moe": nimble_moe,
            "num_experts": 8,
            "group": None,
            "step": 0,
            "world_size": 2,
            "model_path": model_path,
            "tokens": rows,
            "expert_ids": torch.randint(8, (8, 2)),
            "weights": torch.rand(8, 2),
            "experts": lambda rows, counts: rows,
            "shared_expert": torch.sin,
            "dispatcher": nimble_moe.Dispatcher(8),
            "wandb_run": None,
            "summary_writer": None,
            "input": rows,
            "output": torch.empty(8, 4),
            "async_op": False,
            "input_split_sizes": [4, 4],
            "output_split_sizes": [4, 4],
            "traffic": hotspot(8, 1 << 24, 0.9),
        }
        exec(block, names)
        dist.barrier()
    return nimble_moe.metrics()["nimble/exchanges"]


def test_python_snippets_run(tmp_path):
    save_small_qwen(tmp_path, hidden=16, experts=4, top_k=2)
    assert min(run_ranks(2, python_snippets, tmp_path)) >= 7


def test_commands_run(tmp_path, monkeypatch, capsys):
    Machine(tmp_path / "machine", table()).install(monkeypatch)
    monkeypatch.chdir(tmp_path)
    for name, value in offline(tmp_path).items():
        monkeypatch.setenv(name, value)
    write_recording(tmp_path / "recordings", "paper")
    Path("config.json").write_text('{"hidden_size": 4096, "num_experts": 8, "moe_k": 2}')
    Path("table.txt").write_text(table())
    Path("traffic.csv").write_text(
        "\n".join(",".join(map(str, row)) for row in hotspot(8, 10**8, 0.9))
    )
    lines = [line for block in blocks("sh") for line in block.splitlines()]
    ran = 0
    for found in filter(
        None,
        (re.search("(?:^|=offline )nimble-moe (.*)|-m nimble_moe (.*)", line) for line in lines),
    ):
        arguments = shlex.split(re.sub(r" > .*", "", found[1] or found[2]), comments=True)
        assert parse(arguments).main
        if "traffic.csv" in arguments:
            Path("cluster.json").write_text(json.dumps(nimble_moe.Topology.load("paper").to_dict()))
        if "--costs" in arguments:
            Path("nimble-moe-bench.json").write_text(json.dumps(costs_document()))
        if arguments[0] not in TESTED_ELSEWHERE and "headline.json" not in arguments:
            if arguments[0] == "simulate":
                arguments += ["--tokens=64", "--steps=1"]
            if "--save" in arguments:
                Path("cluster.json").unlink(missing_ok=True)
            assert main(arguments) == 0, capsys.readouterr().err
            ran += 1
    assert ran >= 8
    assert all(
        (ROOT / path).exists()
        for path in re.findall(r"(?:examples|tests)/[\w/]+\.py", "\n".join(lines))
    )


@pytest.mark.timeout(200)
def test_the_host_cost_example_runs():
    printed = run(NIMBLE[0], "-m", "benchmarks.host_cost", "--ranks", 8, "--steps", 1, cwd=ROOT)
    assert len(re.findall(r"8  (stock|[\w ]+ chunks?) +[\d.]+x +[\d.]+ ms", printed)) == 4
