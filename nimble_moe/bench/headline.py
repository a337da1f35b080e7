"""`bench --headline`: the benchmarks whose speed-ups nimble-moe is held to.

The cases need different topologies, so each one runs as a separate `nimble-moe bench` command.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console

from nimble_moe.bench.formatting import format_ratio, new_table
from nimble_moe.bench.results import FORMAT_VERSION, Figures
from nimble_moe.errors import NimbleError
from nimble_moe.topology.rates import format_bytes


class HeadlineCase(NamedTuple):
    """One benchmark with a goal.

    Attributes:
        arguments: The arguments of `nimble-moe bench`, which name one case.
        num_steps: The timed steps, unless the user gives another number.
        goal: The least speed-up over direct that passes.
    """

    arguments: str
    num_steps: int
    goal: float


HEADLINE_CASES = (
    HeadlineCase("pair-in-node --megabytes 32", num_steps=5, goal=2.8),
    HeadlineCase("pair-across --megabytes 48", num_steps=3, goal=3.85),
    # In both hotspots, each rank sends 5 MB.
    HeadlineCase("hotspot --megabytes 31.5", num_steps=5, goal=3.7),
    HeadlineCase("hotspot --topology testbed-mesh8 --megabytes 67.5", num_steps=3, goal=6.5),
    HeadlineCase("granite --scale 0.5", num_steps=5, goal=4.6),
    HeadlineCase("uniform --megabytes 48", num_steps=5, goal=0.98),
    HeadlineCase("--small", num_steps=8, goal=0.9),
)


def run_headline_cases(num_steps: int | None) -> list[dict[str, Any]]:
    """Run every headline case on the testbed, one after another.

    Args:
        num_steps: The timed steps of every case, or None for each case's default.

    Returns:
        Each command's JSON document, with a key "goal" added to its case.

    Raises:
        NimbleError: One of the commands failed.
    """
    documents = []
    for case in HEADLINE_CASES:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "figures.json")
            command = [sys.executable, "-m", "nimble_moe", "bench", *case.arguments.split()]
            command += ["--steps", str(num_steps or case.num_steps), "--json", str(path)]
            if subprocess.run(command).returncode:
                raise NimbleError(
                    f"`nimble-moe bench {case.arguments}` failed. See the lines above."
                )
            document = json.loads(path.read_text())
        for figures in document["cases"]:
            figures["goal"] = case.goal
        documents.append(document)
    return documents


def meets_all_goals(documents: list[dict[str, Any]]) -> bool:
    """Return whether every case in the documents of `run_headline_cases` reached its goal."""
    return all(_meets_goal(figures) for document in documents for figures in document["cases"])


def save_headline(path: Path, documents: list[dict[str, Any]]) -> None:
    """Write the documents of `run_headline_cases` as one file, which `nimble-moe report` reads."""
    path.write_text(json.dumps({"version": FORMAT_VERSION, "heats": documents}) + "\n")


def print_headline(console: Console, documents: list[dict[str, Any]]) -> None:
    """Print the documents of `run_headline_cases` as one table, with each gain beside its goal."""
    table = new_table("", "size", "over direct", "over static", "goal", "")
    for document in documents:
        shape = "{nodes} × {gpus_per_node}".format_map(document["topology"])
        for figures in document["cases"]:
            table.add_row(
                f"{figures['name']}, {shape}",
                format_bytes(figures["busiest_rank_bytes"]),
                format_ratio(figures["over_direct"]),
                format_ratio(figures["over_best_static"]) if "over_best_static" in figures else "",
                f"{figures['goal']:g}x",
                "met" if _meets_goal(figures) else "MISSED",
            )
    methods = dict.fromkeys(f"Times are {document['times_are']}." for document in documents)
    console.print("", table, *methods, sep="\n")


def _meets_goal(figures: Figures) -> bool:
    return figures["over_direct"] >= figures["goal"]
