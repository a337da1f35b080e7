"""Draws a timeline as a stack of panels over one axis of calls: slow links first, then times."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from nimble_moe.report.timeline import LinkHistory, Timeline
from nimble_moe.wandb.pictures import new_figure

_RED, _GREEN, _DARK = "#c2412d", "#1a7f5a", "#1d2430"
_LINK_INCHES, _TIMES_INCHES = 1.1, 2.4
_MAX_POINTS = 200  # in a longer recording, a point stands for several calls
_MAX_LINEAR_SPREAD = 20  # times that differ by a larger factor get a logarithmic axis
_MAX_TITLE_LENGTH = 48


def draw_timeline(timeline: Timeline) -> Figure | None:
    """Draw each slow link's share of its rate, and the measured and predicted times.

    Args:
        timeline: What `build_timeline` returned.

    Returns:
        The figure, or None if no link was slow and no call was timed.
    """
    has_times = not np.isnan(timeline.measured).all()
    heights = [_LINK_INCHES] * len(timeline.links) + [_TIMES_INCHES] * has_times
    if not heights:
        return None
    figure = new_figure(9, sum(heights) + 0.9)
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    numbers = np.array([call.number for call in timeline.calls])
    edges = np.append(numbers - 0.5, numbers[-1] + 0.5)  # a call is centred on its number

    for axes, link in zip(panels, timeline.links, strict=False):
        _draw_link(axes, link, numbers, edges)
    if has_times:
        _draw_times(panels[-1], timeline, numbers)
        _shade_slow_periods(panels[-1], timeline.links, edges)
        figure.legend(loc="outside lower center", ncols=5, frameon=False, fontsize=9)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set(xlim=(edges[0], edges[-1]), xlabel="call")
    panels[-1].xaxis.set_major_locator(MaxNLocator(10, integer=True, min_n_ticks=1))
    panels[-1].xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    return figure


def _draw_link(axes: Axes, link: LinkHistory, numbers: np.ndarray, edges: np.ndarray) -> None:
    changes = np.flatnonzero(np.diff(link.shares, prepend=np.nan))
    steps = link.shares[changes], np.append(edges[changes], edges[-1])
    axes.stairs(*steps, baseline=1, fill=True, color=_RED, alpha=0.2)
    axes.stairs(*steps, baseline=None, color=_RED, linewidth=1.5)
    axes.set(ylim=(0, 1.1), yticks=[0, 0.5, 1], ylabel="of its rate")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    title, half = link.name, _MAX_TITLE_LENGTH // 2
    if len(title) > _MAX_TITLE_LENGTH:
        title = f"{title[:half]}…{title[-half:]}"
    axes.set_title(title, loc="left", size=10, parse_math=False)

    # The words go above the panel, where they cannot collide however short a period is.
    first, last = link.periods[0], link.periods[-1]
    events = [f"found at call {numbers[first.found]:,}"]
    if len(link.periods) > 1:
        events.append(f"slow {len(link.periods):,} times")
    if last.recovered < len(numbers):
        events.append(f"recovered at call {numbers[last.recovered]:,}")
    else:
        events.append("slow at the end")
    axes.set_title(", ".join(events), loc="right", size=9, color=_RED)


def _draw_times(axes: Axes, timeline: Timeline, numbers: np.ndarray) -> None:
    timed = np.flatnonzero(~np.isnan(timeline.measured))
    size = math.ceil(len(timed) / _MAX_POINTS)
    num_layers = len({call.layer for call in timeline.calls})
    if size > 1 and len(timed) >= 10 * num_layers:
        size = math.ceil(size / num_layers) * num_layers  # so that each point has all layers alike
    starts = np.arange(0, len(timed), size)

    def means(values: np.ndarray) -> np.ndarray:
        counts = np.add.reduceat(~np.isnan(values[timed]), starts)
        sums = np.add.reduceat(np.nan_to_num(values[timed]), starts)
        return sums / np.where(counts, counts, np.nan)

    calls = means(numbers)
    measured, predicted = 1e3 * means(timeline.measured), 1e3 * means(timeline.predicted)
    longest = 1e3 * np.maximum.reduceat(timeline.measured[timed], starts)
    axes.plot(calls, measured, ".-", color=_GREEN, markersize=4, label="measured")
    axes.plot(calls, predicted, ".--", color=_DARK, linewidth=1, markersize=2, label="predicted")
    if size > 1:
        axes.fill_between(
            calls, measured, longest, color=_GREEN, alpha=0.25, linewidth=0, label="longest call"
        )
        axes.set_title(f"a point is the mean of {size:,} calls", loc="right", size=9)
    values = np.concatenate([measured, predicted, longest])
    if np.nanmax(values) > _MAX_LINEAR_SPREAD * np.nanmin(values):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, 1.1 * np.nanmax(values))
    axes.set_ylabel("ms")
    axes.set_title("forward dispatch or all-to-all, on the slowest rank", loc="left", size=10)


def _shade_slow_periods(axes: Axes, links: list[LinkHistory], edges: np.ndarray) -> None:
    periods = [period for link in links for period in link.periods]
    before_found = [(period.went_bad, period.found) for period in periods]
    after_found = [(period.found, period.recovered) for period in periods]
    for spans, color, label in (
        (before_found, "orange", "slow link not yet found"),
        (after_found, _RED, "planned around a slow link"),
    ):
        if bars := [
            (edges[start], edges[end] - edges[start]) for start, end in spans if start < end
        ]:
            full_height = axes.get_xaxis_transform()
            axes.broken_barh(
                bars, (0, 1), transform=full_height, facecolor=color, alpha=0.15, label=label
            )
