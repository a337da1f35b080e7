"""How long each cable is busy under each entrant, as a bar chart in the terminal."""

import numpy as np
from rich.table import Table
from rich.text import Text

from nimble_moe.bench.formatting import format_seconds
from nimble_moe.planning.fabric import Fabric
from nimble_moe.topology import Topology

_BAR_WIDTH = 20  # characters


def draw_links(topology: Topology, sent: dict[str, np.ndarray], ascii_only: bool) -> Table:
    """Draw a column of bars for each entrant's bytes [senders, receivers] in `sent`.

    All columns share one scale, and each column's busiest cable is red.
    """
    columns = [_busy_seconds(topology, traffic) for traffic in sent.values()]
    longest = max(max(column.values()) for column in columns)
    table = Table("time on each link", *sent, box=None)
    for cable in columns[0]:
        cells = []
        for column in columns:
            seconds = column[cable]
            bar = _draw_bar(seconds / longest, ascii_only)
            color = "red" if seconds == max(column.values()) else "cyan"
            cells.append(Text.assemble(f"{format_seconds(seconds):>7} ", (bar, color)))
        table.add_row(cable, *cells)
    return table


def _busy_seconds(topology: Topology, traffic: np.ndarray) -> dict[str, float]:
    """Return each cable's time in its busier direction, with the network's cables first."""
    fabric = Fabric(topology)
    loads = zip(fabric.links, fabric.loads(traffic), strict=True)
    seconds: dict[str, float] = {}
    for link, load in sorted(loads, key=lambda pair: (not pair[0].network, pair[0].name)):
        seconds[link.cable] = max(seconds.get(link.cable, 0), load / link.rate)
    return seconds


def _draw_bar(fraction: float, ascii_only: bool) -> str:
    whole, eighths = divmod(round(fraction * _BAR_WIDTH * 8), 8)
    return "#" * whole if ascii_only else ("█" * whole + " ▏▎▍▌▋▊▉"[eighths]).rstrip()
