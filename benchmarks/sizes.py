"""Prints the table of sizes in docs/benchmarks.md, from `nimble-moe bench --sizes` on each fabric.

python -m benchmarks.sizes
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from nimble_moe.bench.cases import SIZES_IN_MB

# Each fabric's name in the table, and its arguments for `nimble-moe bench`.
FABRICS = {
    "2 × 4, mesh": ["--topology", "testbed"],
    "2 × 4, switch": ["--topology", "testbed-switch4"],
    "2 × 8, mesh": ["--topology", "testbed-mesh8", "hotspot"],
    "2 × 8, switch": ["--topology", "testbed-switch", "hotspot"],
}


def measure_gains(arguments: list[str]) -> dict[str, list[float]]:
    """Run one job, and return each case's gain over direct at each size."""
    gains = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "figures.json")
        command = [sys.executable, "-m", "nimble_moe", "bench", "--sizes", "--json", str(path)]
        subprocess.run([*command, *arguments], check=True, stdout=sys.stderr)
        for case in json.loads(path.read_text())["cases"]:
            gains[case["name"]].append(case["over_direct"])
    return gains


def format_cell(gains: Sequence[float]) -> str:
    """Write the median of several jobs' gains, with the least and the greatest."""
    return f"{median(gains):.2f}x ({min(gains):.2f} to {max(gains):.2f})"


def main() -> None:
    """Print the table in Markdown. The jobs' own output goes to the standard error."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", type=int, default=3, help="jobs on each fabric (default: 3)")
    num_runs = parser.parse_args().runs
    print("| case | fabric |", " | ".join(f"{size} MB" for size in SIZES_IN_MB), "|")
    print("|---|---|" + "--:|" * len(SIZES_IN_MB))
    for fabric, arguments in FABRICS.items():
        jobs = [measure_gains(arguments) for _ in range(num_runs)]
        for name in jobs[0]:
            gains_by_size = zip(*(job[name] for job in jobs), strict=True)
            cells = " | ".join(map(format_cell, gains_by_size))
            print(f"| `{name}` | {fabric} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
