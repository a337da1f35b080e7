"""Draws heat maps of a group's traffic, its links, and the loads of its experts and ranks.

The input is plain JSON, so the same code draws live data and saved results. Figures are built
without pyplot, which leaves the user's own figures and backend alone.
"""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

_MAX_TICK_LABELS = 16
_MAX_CELLS_WITH_NUMBERS = 40
_MAX_LAYER_NAME_LENGTH = 28


def draw(data: dict[str, Any]) -> dict[str, Figure]:
    """Draw every picture for which there is data.

    Args:
        data: The JSON of a traffic snapshot, with the experts' loads. In a large group, one cell of
            a table covers several neighbouring ranks, nodes or experts. The keys are:
            "ranks" and "nodes": how many the group has.
            "traffic": [senders, receivers], the bytes on the stock path.
            "columns": the names of a node's rails, and then "inside" for the links inside it.
            "before" and "after": [nodes, columns], the seconds for which the busiest link of each
            is in use, on the stock path and with nimble-moe.
            "experts": for each layer's name, every expert's load relative to the mean.
            "rank_loads": under "before" and "after" lending, the same for every rank's load.

    Returns:
        Up to four figures, under the keys "traffic", "links", "experts" and "ranks".
    """
    figures = {}
    if data.get("traffic"):
        figures["traffic"] = _draw_traffic(data)
    if data.get("after"):
        figures["links"] = _draw_links(data)
    if data.get("experts"):
        figures["experts"] = _draw_experts(data["experts"])
    if data.get("rank_loads"):
        figures["ranks"] = _draw_ranks(data["rank_loads"])
    return figures


def new_figure(width: float, height: float) -> Figure:
    """Create an empty figure of this size in inches, which pyplot does not know about."""
    return Figure((width, height), dpi=100, layout="constrained")


def render_rgb(figure: Figure) -> np.ndarray:
    """Render a figure to pixels, as uint8 [height, width, 3]."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[:, :, :3]


def _draw_traffic(data: dict[str, Any]) -> Figure:
    """Draw the megabytes that each rank sends to each other rank on the stock path."""
    num_ranks = data["ranks"]
    megabytes = np.array(data["traffic"], float) / 1e6
    figure = new_figure(5.2, 4.2)
    axes = figure.subplots()
    image = _heat_map(axes, megabytes, (num_ranks, num_ranks), cmap="Blues", vmin=0)
    axes.set(title="Traffic on the stock path", xlabel="to rank", ylabel="from rank")
    ranks_per_cell = math.ceil(num_ranks / len(megabytes))
    label = (
        "MB" if ranks_per_cell <= 1 else f"MB for each {ranks_per_cell} × {ranks_per_cell} ranks"
    )
    figure.colorbar(image, label=label)
    return figure


def _draw_links(data: dict[str, Any]) -> Figure:
    """Draw how busy each node's rails are, on the stock path and with nimble-moe, on one scale."""
    num_nodes = data["nodes"]
    columns = data["columns"]
    busy_seconds = {"stock": data["before"], "nimble-moe": data["after"]}
    longest = max(np.max(seconds) for seconds in busy_seconds.values()) or 1
    figure = new_figure(9, 2.6 + min(num_nodes, 16) / 10)
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (name, seconds) in zip(panels, busy_seconds.items(), strict=True):
        percent = 100 * np.array(seconds) / longest
        image = _heat_map(axes, percent, (num_nodes, len(columns)), cmap="YlOrRd", vmin=0, vmax=100)
        axes.set_title(f"{name}: the busiest needs {1e3 * np.max(seconds):.4g} ms")
        _label_ticks(axes.set_xticks, columns, rotation=45 if len(columns) > 5 else 0)
        if percent.size <= _MAX_CELLS_WITH_NUMBERS:
            _write_percent_in_cells(axes, percent)
    panels[0].set_ylabel("node")
    figure.colorbar(image, ax=panels, label="busy, % of the longest time")
    return figure


def _write_percent_in_cells(axes: Axes, percent: np.ndarray) -> None:
    for (row, column), value in np.ndenumerate(percent):
        color = "white" if value > 60 else "black"
        axes.text(column, row, f"{value:.0f}", ha="center", va="center", color=color, size=9)


def _draw_experts(loads_by_layer: dict[str, list[float]]) -> Figure:
    """Draw one row of expert loads for each layer. Layers may differ in their number of experts."""
    figure = new_figure(9, 1.8 + min(len(loads_by_layer), 16) / 6)
    axes = figure.subplots()
    image = _draw_loads(axes, loads_by_layer, _scale_end(loads_by_layer))
    axes.set(title="Expert load", xlabel="expert")
    figure.colorbar(image, label="times the mean")
    return figure


def _draw_ranks(loads: dict[str, dict[str, list[float]]]) -> Figure:
    """Draw each layer's row of rank loads, before and after lending, on one scale."""
    figure = new_figure(9, 1.8 + min(len(loads["after"]), 16) / 6)
    panels = figure.subplots(1, 2, sharey=True)
    for axes, side in zip(panels, ("before", "after"), strict=True):
        image = _draw_loads(axes, loads[side], _scale_end(loads["before"]))
        busiest = max(map(max, loads[side].values()))
        axes.set(title=f"Rank load {side} lending: up to {busiest:.2f}", xlabel="rank")
    figure.colorbar(image, ax=panels, label="times the mean")
    return figure


def _scale_end(loads_by_layer: dict[str, list[float]]) -> float:
    return max(2, *map(max, loads_by_layer.values()))


def _draw_loads(axes: Axes, loads_by_layer: dict[str, list[float]], scale_end: float) -> AxesImage:
    layers = sorted(loads_by_layer, key=_natural_sort_key)
    rows = [loads_by_layer[layer] for layer in layers]
    cells = np.full((len(rows), max(map(len, rows))), np.nan)
    for i, row in enumerate(rows):
        cells[i, : len(row)] = row
    image = _heat_map(axes, cells, cells.shape, cmap="Purples", vmin=0, vmax=scale_end)
    _label_ticks(axes.set_yticks, [layer[-_MAX_LAYER_NAME_LENGTH:] for layer in layers])
    return image


def _heat_map(
    axes: Axes, cells: np.ndarray, full_shape: tuple[int, ...], **colors: Any
) -> AxesImage:
    """Draw `cells` on axes that span `full_shape`, the shape before neighbours were merged."""
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    num_rows, num_columns = full_shape
    extent = (-0.5, num_columns - 0.5, num_rows - 0.5, -0.5)
    return axes.imshow(cells, aspect="auto", interpolation="nearest", extent=extent, **colors)


def _label_ticks(set_ticks: Callable[..., object], names: list[str], **style: Any) -> None:
    """Label an axis with `names`, skipping some at regular intervals if there are too many."""
    stride = math.ceil(len(names) / _MAX_TICK_LABELS)
    set_ticks(range(0, len(names), stride), names[::stride], parse_math=False, **style)


def _natural_sort_key(name: str) -> list[str]:
    """A key by which "layer2" sorts before "layer10"."""
    return [part.zfill(9) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
