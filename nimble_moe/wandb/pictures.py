"""Pictures of a TrafficSnapshot's JSON. They use no pyplot, so they leave a user's own figures alone."""

import re
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

_MOST_LABELS = 16


def draw(pictures: dict[str, Any]) -> dict[str, Figure]:
    """Those of "traffic", "links" and "experts" for which there are numbers."""
    makers = {
        "traffic": ("traffic", _traffic),
        "links": ("after", _links),
        "experts": ("experts", _experts),
    }
    return {name: make(pictures) for name, (key, make) in makers.items() if pictures.get(key)}


def new_figure(width: float, height: float) -> Figure:
    return Figure((width, height), dpi=100, layout="constrained")


def pixels(figure: Figure) -> np.ndarray:
    """[height, width, 3]"""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[:, :, :3]


def _traffic(pictures: dict[str, Any]) -> Figure:
    figure, ranks = new_figure(5.2, 4.2), pictures["ranks"]
    axes = figure.subplots()
    cells = np.array(pictures["traffic"], float) / 1e6
    image = _heat(axes, cells, (ranks, ranks), cmap="Blues", vmin=0)
    axes.set(title="Traffic on the stock path", xlabel="to rank", ylabel="from rank")
    merged = -(-ranks // len(cells))
    figure.colorbar(image, label="MB" + f" for each {merged} × {merged} ranks" * (merged > 1))
    return figure


def _links(pictures: dict[str, Any]) -> Figure:
    figure, columns = new_figure(9, 2.6 + min(pictures["nodes"], 16) / 10), pictures["columns"]
    sides = {"stock": pictures["before"], "nimble-moe": pictures["after"]}
    longest = max(np.max(cells) for cells in sides.values()) or 1
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (name, cells) in zip(panels, sides.items(), strict=True):
        shares, size = 100 * np.array(cells) / longest, (pictures["nodes"], len(columns))
        image = _heat(axes, shares, size, cmap="YlOrRd", vmin=0, vmax=100)
        axes.set_title(f"{name}: the busiest needs {1e3 * np.max(cells):.4g} ms")
        _label(axes.set_xticks, columns, rotation=45 * (len(columns) > 5))
        for (row, column), share in np.ndenumerate(shares) if shares.size <= 40 else ():
            color = "white" if share > 60 else "black"
            axes.text(column, row, f"{share:.0f}", ha="center", va="center", color=color, size=9)
    panels[0].set_ylabel("node")
    figure.colorbar(image, ax=panels, label="busy, % of the longest time")
    return figure


def _experts(pictures: dict[str, Any]) -> Figure:
    layers = sorted(pictures["experts"], key=_in_natural_order)
    rows = [pictures["experts"][layer] for layer in layers]
    cells = np.full((len(rows), max(map(len, rows))), np.nan)
    for i, row in enumerate(rows):
        cells[i, : len(row)] = row
    figure = new_figure(9, 1.8 + min(len(layers), 16) / 6)
    axes, top = figure.subplots(), max(np.nanmax(cells), 2)
    image = _heat(axes, cells, cells.shape, cmap="Purples", vmin=0, vmax=top)
    axes.set(title="Expert load", xlabel="expert")
    _label(axes.set_yticks, [layer[-28:] for layer in layers])
    figure.colorbar(image, label="times the mean")
    return figure


def _heat(axes: Axes, cells: np.ndarray, size: tuple[int, ...], **colors: Any) -> AxesImage:
    """`size` counts rows and columns before neighbours were merged."""
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    extent = (-0.5, size[1] - 0.5, size[0] - 0.5, -0.5)
    return axes.imshow(cells, aspect="auto", interpolation="nearest", extent=extent, **colors)


def _label(set_ticks: Any, names: list[str], **style: Any) -> None:
    every = -(-len(names) // _MOST_LABELS)
    set_ticks(range(0, len(names), every), names[::every], parse_math=False, **style)


def _in_natural_order(name: str) -> list[str]:
    return [part.zfill(9) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
