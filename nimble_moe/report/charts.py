"""Bar charts of a benchmark: every case's gains, and each entrant's time in one case."""

import numpy as np
from matplotlib.figure import Figure

from nimble_moe.bench.entrants import DIRECT, NIMBLE
from nimble_moe.bench.formatting import format_ratio, format_seconds
from nimble_moe.bench.results import Figures
from nimble_moe.wandb.pictures import new_figure

_GREEN = "#1a7f5a"
_GREY = "#a9b1bb"


def draw_gains(cases: list[Figures], times_are: str) -> Figure:
    """Draw each case's gain over direct and, where it was measured, over the best static policy."""
    figure = new_figure(9, 1.2 + 0.5 * len(cases))
    axes = figure.subplots()
    rows = np.arange(len(cases))

    def add_bars(key: str, label: str, color: str, offset: float) -> None:
        measured = [row for row in rows if key in cases[row]]
        gains = [cases[row][key] for row in measured]
        bars = axes.barh(np.add(measured, offset), gains, 0.4, color=color, label=label)
        axes.bar_label(bars, fmt=" %.2fx")

    add_bars("over_direct", "over direct sends", _GREEN, offset=-0.2)
    add_bars("over_best_static", "over the best static policy", _GREY, offset=0.2)
    axes.set_yticks(rows, [case["title"] for case in cases], parse_math=False)
    axes.axvline(1, color="black", linewidth=0.5)
    axes.set_xlabel(times_are.replace("; ", ";\n"), parse_math=False, size=8)
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    return figure


def draw_times(entrants: dict[str, Figures]) -> Figure:
    """Draw each entrant's median time, labelled with its gain over direct."""
    figure = new_figure(9, 0.7 + 0.38 * len(entrants))
    axes = figure.subplots()
    medians = [entrant["median_seconds"] for entrant in entrants.values()]
    colors = [_GREEN if name == NIMBLE else _GREY for name in entrants]
    bars = axes.barh(range(len(medians)), medians, color=colors)
    direct = entrants[DIRECT]["median_seconds"]
    labels = [f" {format_seconds(median)}, {format_ratio(direct / median)}" for median in medians]
    axes.bar_label(bars, labels)
    axes.set_yticks(range(len(medians)), list(entrants), parse_math=False)
    axes.set(xlim=(0, 1.25 * max(medians)), xticks=[])
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure
