"""Prints the tables of predicted times in docs/simulate.md, docs/windows.md and docs/lending.md.

    python -m benchmarks.predictions

Each row is `nimble-moe simulate MODEL --topology h100:NODES --steps 1`, or for a verdict
`nimble-moe simulate config.json --topology h100:NODES`, on the config that transformers saves. All
times are simulated, except for HybridEP's, which are published measurements.
"""

import argparse
import io
import json
import os
from contextlib import redirect_stdout
from tempfile import TemporaryDirectory
from unittest.mock import patch

from nimble_moe import cli
from nimble_moe.bench.case import Case, Size, median_index
from nimble_moe.bench.cases import make_cases
from nimble_moe.bench.entrants import DIRECT, NIMBLE
from nimble_moe.bench.forecast import forecast
from nimble_moe.bench.formatting import format_range, format_ratio, format_seconds
from nimble_moe.bench.lending_forecast import LENDING, SOURCE_RAIL, forecast_lending
from nimble_moe.planning.costs import GPU_COSTS
from nimble_moe.planning.simulator import SLOW_NVLINK
from nimble_moe.topology import Topology
from nimble_moe.topology.rates import format_bytes
from nimble_moe.workloads.models import EXPERT_WIDTHS, MODELS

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

WINDOW_SIZES = {
    "mixtral-8x7b": [8],
    "qwen3-30b": [8],
    "qwen3-235b": [8, 64],
    "deepseek-v3": [8, 16, 32, 64],
}
WINDOW_HEADER = """\
| model | GPUs | windows, ms | over stock | with slow NVLink | chunks | time over HybridEP's | without the host's part |
|---|--:|--:|--:|--:|--:|--:|--:|"""  # noqa: E501

VERDICT_SIZES = {"mixtral-8x7b": [32], "qwen3-30b": [8, 16, 32], "deepseek-v3": [8, 16, 32, 64]}
# transformers' default config of each of these types has the model's MoE shapes.
MODEL_TYPES = {"mixtral-8x7b": "mixtral", "qwen3-30b": "qwen3_moe", "deepseek-v3": "deepseek_v3"}
VERDICT_HEADER = """\
| model | nodes | EP | stock, ms | nimble-moe, ms | gain | with slow NVLink | buffers | break-even | verdict |
|---|--:|--:|--:|--:|--:|--:|--:|--:|---|"""  # noqa: E501

LENDING_SIZES = {"qwen3-235b": [8, 16, 32, 64], "deepseek-v3": [8, 16, 32, 64]}
SKEW = 2.0
LENDING_SEEDS = 5  # each makes other experts popular. A row shows the one with the median gain.
LENDING_HEADER = """\
| model | GPUs | skew before, after | stock, ms | source rail, ms | lending, ms | experts before, after, ms | over source rail | over the draws |
|---|--:|--:|--:|--:|--:|--:|--:|--:|"""  # noqa: E501


def milliseconds(seconds: float) -> str:
    """Format a time for a column whose header names the unit."""
    return format_seconds(seconds).removesuffix(" ms")


def simulate(model: str, ranks: int, tokens: int, nvlink: str) -> dict:
    """Return the figures of `nimble-moe simulate --json`, with `Config.nvlink` set as given."""
    topology = Topology.load("h100", ranks)
    (case,) = make_cases([model], topology, Size(tokens=tokens)).values()
    with patch.dict(os.environ, NIMBLE_NVLINK=nvlink):
        return forecast(model, case, topology, steps=1)


def table_row(model: str, ranks: int, tokens: int) -> str:
    """Return one row of the table in docs/simulate.md, where NVLink hops are collectives."""
    figures = simulate(model, ranks, tokens, "collective")
    stock, nimble = figures["entrants"][DIRECT], figures["entrants"][NIMBLE]
    slow_nvlink = nimble["scenarios"].get(SLOW_NVLINK)
    published = figures["published"]
    overheads = (each["median_seconds"] - each["waits_for"]["links"] for each in (stock, nimble))
    cells = (
        MODELS[model].title,
        ranks,
        format_range(stock["seconds_range"], milliseconds),
        format_range(nimble["seconds_range"], milliseconds),
        format_range(nimble["over_direct_range"], format_ratio),
        format_ratio(slow_nvlink["over_direct"]) if slow_nvlink else "",
        nimble["chunks"],
        ", ".join(f"{1e3 * each:.1f}" for each in overheads),
        milliseconds(published["seconds"]) if published else "",
    )
    return markdown_row(cells)


def window_row(model: str, ranks: int, tokens: int) -> str:
    """Return one row of the table in docs/windows.md."""
    figures = simulate(model, ranks, tokens, "window")
    nimble = figures["entrants"][NIMBLE]
    published = figures["published"]
    slow_nvlink = nimble["scenarios"].get(SLOW_NVLINK)
    seconds = nimble["median_seconds"]
    on_the_gpu = seconds - nimble["waits_for"]["host"] - GPU_COSTS.gather_seconds
    cells = (
        MODELS[model].title,
        ranks,
        format_range(nimble["seconds_range"], milliseconds),
        format_range(nimble["over_direct_range"], format_ratio),
        format_ratio(slow_nvlink["over_direct"]) if slow_nvlink else "",
        nimble["chunks"],
        *(
            format_ratio(each / published["seconds"]) if published else ""
            for each in (seconds, on_the_gpu)
        ),
    )
    return markdown_row(cells)


def verdict_row(model: str, ranks: int, tokens: int) -> str:
    """Return one row of the table of verdicts in docs/simulate.md."""
    from transformers import AutoConfig  # it takes seconds, and the other tables do without it

    with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as printed:
        AutoConfig.for_model(MODEL_TYPES[model]).save_pretrained(folder)
        options = [f"--topology=h100:{ranks // 8}", f"--tokens={tokens}", "--json"]
        cli.main(["simulate", f"{folder}/config.json", *options])
    verdict = json.loads(printed.getvalue())["cases"][0]["verdict"]
    total, slow_nvlink = verdict["total"], verdict["gain_with_slow_nvlink"]
    cells = (
        MODELS[model].title,
        ranks // 8,
        verdict["ep"],
        format_range(total["stock_seconds"], milliseconds),
        format_range(total["nimble_seconds"], milliseconds),
        format_range(total["gain"], format_ratio),
        format_ratio(slow_nvlink) if slow_nvlink else "",
        format_bytes(verdict["nimble_buffer_bytes"]),
        f"{verdict['break_even_tokens']:,}" if verdict["break_even_tokens"] else "none",
        verdict["advice"],
    )
    return markdown_row(cells)


def lending_row(model: str, ranks: int, tokens: int) -> str:
    """Return one row of the table of whole layers in docs/lending.md."""
    topology, shape = Topology.load("h100", ranks), MODELS[model]
    routings = [shape.skewed_routing(seed, ranks, tokens, SKEW) for seed in range(LENDING_SEEDS)]
    draws = [
        forecast_lending(
            Case(model, 2 * shape.hidden, [each].__getitem__), topology, 1, EXPERT_WIDTHS[model]
        )
        for each in routings
    ]
    gains = [each["layer"][LENDING]["over_source_rail"][1] for each in draws]
    figures = draws[median_index(gains)]
    layers = figures["layer"]
    cells = (
        shape.title,
        ranks,
        f"{figures['skew_before']:.2f}, {figures['skew_after']:.2f}",
        *(
            format_range(layers[name]["seconds"], milliseconds)
            for name in (DIRECT, SOURCE_RAIL, LENDING)
        ),
        ", ".join(milliseconds(layers[name]["expert_seconds"]) for name in (DIRECT, LENDING)),
        format_range(layers[LENDING]["over_source_rail"], format_ratio),
        format_range([min(gains), max(gains)], format_ratio),
    )
    return markdown_row(cells)


def markdown_row(cells: tuple) -> str:
    """Join cells into one row of a Markdown table."""
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells)


def main() -> None:
    """Print the tables."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--tokens", type=int, default=4096, help="the number of tokens on each rank (default: 4096)"
    )
    tokens = parser.parse_args().tokens
    tables = (
        (VERDICT_HEADER, VERDICT_SIZES, verdict_row),
        (HEADER, GROUP_SIZES, table_row),
        (WINDOW_HEADER, WINDOW_SIZES, window_row),
        (LENDING_HEADER, LENDING_SIZES, lending_row),
    )
    for header, groups, row in tables:
        print(f"\n{header}")
        for model, sizes in groups.items():
            for ranks in sizes:
                print(row(model, ranks, tokens), flush=True)


if __name__ == "__main__":
    main()
