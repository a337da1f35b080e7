"""Remakes the pictures of docs/guide.md. All of them are simulated.

    python -m benchmarks.guide_pictures

It runs `nimble-moe simulate` and `nimble-moe report` as a user would, and saves the images that
the report embeds. W&B and TensorBoard get their pictures from the same drawing code.
"""

import base64
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

IMAGES = Path(__file__).parents[1] / "docs" / "images"
WORKLOAD = ["granite", "--tokens", "4096", "--hidden", "7168", "--steps", "8"]
REPORT_IMAGES = ("times", "links", "traffic", "experts", "ranks")  # in the page's order
SLOW_NIC = {"node1.nic2": "100 Gb/s"}


def run_command(*arguments: str | Path) -> str:
    """Run `nimble-moe` with these arguments, and return what it printed."""
    command = [sys.executable, "-m", "nimble_moe", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def report_images(topology: Path) -> dict[str, bytes]:
    """Simulate the workload on a topology file, and return the report's PNGs by name."""
    results, page = topology.with_name("results.json"), topology.with_name("report.html")
    results.write_text(run_command("simulate", *WORKLOAD, "--topology", topology, "--json"))
    run_command("report", results, "--output", page)
    encoded = re.findall(r'data:image/png;base64,([^"]+)', page.read_text("utf-8"))
    return dict(zip(REPORT_IMAGES, map(base64.b64decode, encoded), strict=True))


def save(name: str, png: bytes) -> None:
    """Write one picture into docs/images."""
    (IMAGES / f"{name}.png").write_bytes(png)


def main() -> None:
    """Draw a healthy cluster of two H100 nodes, and then its links with one slow NIC."""
    IMAGES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        topology = Path(folder, "cluster.json")
        run_command("topo", "h100:2", "--save", topology)
        for name, png in report_images(topology).items():
            save(name, png)

        degraded = json.loads(topology.read_text()) | {"links": SLOW_NIC}
        topology.write_text(json.dumps(degraded))
        save("links-slow-nic", report_images(topology)["links"])


if __name__ == "__main__":
    main()
