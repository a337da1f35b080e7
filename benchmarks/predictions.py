"""Prints the table of predicted ranges in docs/simulate.md. All but its last column is simulated.

    python benchmarks/predictions.py

Each row is `nimble-moe simulate MODEL --topology h100:NODES --steps 1`.
"""

import argparse

from nimble_moe.bench.cases import DIRECT, NIMBLE, Size, make_cases
from nimble_moe.bench.forecast import forecast
from nimble_moe.bench.results import format_range, format_ratio, format_seconds
from nimble_moe.planning.simulator import SLOW_NVLINK
from nimble_moe.topology import Topology
from nimble_moe.workloads.models import MODELS

GROUP_SIZES = {
    "mixtral-8x7b": [8],
    "mixtral-8x22b": [8],
    "qwen3-30b": [8, 16, 32],
    "qwen3-235b": [8, 16, 32, 64, 128],
    "deepseek-v3": [8, 16, 32, 64, 128, 256],
}
HEADER = """\
| model | GPUs | stock, ms | nimble-moe, ms | ratio | with slow NVLink | chunks | not on links, ms | HybridEP, ms |
|---|--:|--:|--:|--:|--:|--:|--:|--:|"""  # noqa: E501


def milliseconds(seconds: float) -> str:
    return format_seconds(seconds).removesuffix(" ms")


def table_row(model: str, ranks: int, tokens: int) -> str:
    topology = Topology.load("h100", ranks)
    (case,) = make_cases([model], topology, Size(tokens=tokens)).values()
    figures = forecast(model, case, topology, steps=1)
    both = stock, ours = figures["entrants"][DIRECT], figures["entrants"][NIMBLE]
    slow, rival = ours["scenarios"].get(SLOW_NVLINK), figures["published"]
    overheads = (each["median_seconds"] - each["waits_for"]["links"] for each in both)
    cells = (
        MODELS[model].title,
        ranks,
        format_range(stock["seconds_range"], milliseconds),
        format_range(ours["seconds_range"], milliseconds),
        format_range(ours["over_direct_range"], format_ratio),
        format_ratio(slow["over_direct"]) if slow else "",
        ours["chunks"],
        ", ".join(f"{1e3 * each:.1f}" for each in overheads),
        milliseconds(rival["seconds"]) if rival else "",
    )
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tokens", type=int, default=4096, help="on each rank (default: 4096)")
    tokens = parser.parse_args().tokens
    print(HEADER)
    for model, sizes in GROUP_SIZES.items():
        for ranks in sizes:
            print(table_row(model, ranks, tokens), flush=True)


if __name__ == "__main__":
    main()
