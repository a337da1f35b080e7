"""The figures that nimble-moe is held to, from one command. Each topology is a job of its own."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console

from nimble_moe.bench.results import new_table
from nimble_moe.errors import NimbleError
from nimble_moe.topology.rates import format_bytes


class HeadlineCase(NamedTuple):
    options: str
    steps: int
    goals: dict[str, float]  # each case's, over direct


HEADLINE_CASES = (
    HeadlineCase("--megabytes 32", 5, {"pair-in-node": 2.8}),
    HeadlineCase("--megabytes 48", 3, {"pair-across": 3.85}),
    # Each rank sends 5 MB in these two.
    HeadlineCase("--megabytes 31.5", 5, {"hotspot": 3.7}),
    HeadlineCase("--topology testbed-mesh8 --megabytes 67.5", 3, {"hotspot": 6.5}),
    HeadlineCase("--scale 0.5", 5, {"granite": 4.6}),
    HeadlineCase("--megabytes 48", 5, {"uniform": 0.98}),
    HeadlineCase("--small", 8, {"small": 0.9}),
)


def run_headline_cases(steps: int | None) -> list[dict[str, Any]]:
    """Each job's JSON, with a goal in each case."""
    documents = []
    for options, usual_steps, goals in HEADLINE_CASES:
        with tempfile.TemporaryDirectory() as folder:
            file, small = Path(folder, "figures.json"), "small" in goals
            command = [sys.executable, "-m", "nimble_moe", "bench", *options.split()]
            command += ["--steps", str(steps or usual_steps), "--json", str(file)]
            if subprocess.run([*command, *([] if small else goals)]).returncode:
                raise NimbleError(f"bench {options} failed. See the lines above.")
            documents.append(json.loads(file.read_text()))
        for case in documents[-1]["cases"]:
            case["goal"] = goals[case["name"]]
    return documents


def _is_met(case: dict[str, Any]) -> bool:
    return case["over_direct"] >= case["goal"]


def all_are_met(documents: list[dict[str, Any]]) -> bool:
    return all(_is_met(case) for document in documents for case in document["cases"])


def show(console: Console, documents: list[dict[str, Any]]) -> None:
    table = new_table("", "size", "over direct", "over static", "goal", "")
    for document in documents:
        shape = "{nodes} × {gpus_per_node}".format_map(document["topology"])
        for case in document["cases"]:
            table.add_row(
                f"{case['name']}, {shape}",
                format_bytes(case["busiest_rank_bytes"]),
                f"{case['over_direct']:.2f}x",
                f"{case['over_best_static']:.2f}x" if "over_best_static" in case else "",
                f"{case['goal']:g}x",
                "met" if _is_met(case) else "MISSED",
            )
    console.print(
        "", table, *dict.fromkeys(f"Times are {d['times_are']}." for d in documents), sep="\n"
    )
