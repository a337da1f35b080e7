"""Prints the table of sizes in docs/benchmarks.md: `bench --sizes`, repeated on each fabric."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from nimble_moe.bench.cases import SIZES

FABRICS = {
    "2 × 4, mesh": ["--topology", "testbed"],
    "2 × 4, switch": ["--topology", "testbed-switch4"],
    "2 × 8, mesh": ["--topology", "testbed-mesh8", "hotspot"],
    "2 × 8, switch": ["--topology", "testbed-switch", "hotspot"],
}


def gains_of(arguments: list[str]) -> dict[str, list[float]]:
    """One job: each case's gain over direct, at each size."""
    gains = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "figures.json")
        command = [sys.executable, "-m", "nimble_moe", "bench", "--sizes", "--json", str(file)]
        subprocess.run([*command, *arguments], check=True, stdout=sys.stderr)
        for case in json.loads(file.read_text())["cases"]:
            gains[case["name"]].append(case["over_direct"])
    return gains


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="jobs on each fabric (default: 3)")
    runs = parser.parse_args().runs
    print("| case | fabric |", " | ".join(f"{size} MB" for size in SIZES), "|")
    print("|---|---|" + "--:|" * len(SIZES))
    for fabric, arguments in FABRICS.items():
        jobs = [gains_of(arguments) for _ in range(runs)]
        for name in jobs[0]:
            by_size = zip(*(job[name] for job in jobs), strict=True)
            cells = (
                f"{median(each):.2f}x ({min(each):.2f} to {max(each):.2f})" for each in by_size
            )
            print(f"| `{name}` | {fabric} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
