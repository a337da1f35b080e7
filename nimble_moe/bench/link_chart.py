"""Each link's load, before and after, as bars in the terminal."""

import numpy as np
from rich.table import Table
from rich.text import Text

from nimble_moe.bench.results import format_seconds
from nimble_moe.planning.fabric import Fabric
from nimble_moe.topology import Topology

_WIDTH = 20


def busy_seconds(topology: Topology, sent: np.ndarray) -> dict[str, float]:
    """How long each link needs, in its busier direction, for `sent[a, b]` bytes. NICs are first."""
    fabric, seconds = Fabric(topology), dict[str, float]()
    pairs = zip(fabric.links, fabric.loads(sent), strict=True)
    for link, load in sorted(pairs, key=lambda pair: (not pair[0].network, pair[0].name)):
        name = link.cable
        seconds[name] = max(seconds.get(name, 0), load / link.rate)
    return seconds


def draw_links(topology: Topology, sent: dict[str, np.ndarray], ascii_only: bool) -> Table:
    """One column of bars for each entry of `sent`, all on one scale. Its busiest link is red."""
    columns = [busy_seconds(topology, each) for each in sent.values()]
    longest = max(max(column.values()) for column in columns)
    table = Table("time on each link", *sent, box=None)
    for link in columns[0]:
        bars = []
        for column in columns:
            bar = _bar(column[link] / longest, ascii_only)
            color = "red" if column[link] == max(column.values()) else "cyan"
            bars.append(Text.assemble(f"{format_seconds(column[link]):>7} ", (bar, color)))
        table.add_row(link, *bars)
    return table


def _bar(share: float, ascii_only: bool) -> str:
    whole, eighths = divmod(round(share * _WIDTH * 8), 8)
    return "#" * whole if ascii_only else ("█" * whole + " ▏▎▍▌▋▊▉"[eighths]).rstrip()
