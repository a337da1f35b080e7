"""One HTML page from the JSON of `bench` or `simulate`. It has no script, and loads nothing."""

import base64
import io
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from nimble_moe.bench.cases import DIRECT, NIMBLE
from nimble_moe.bench.results import (
    FORMAT_VERSION,
    describe_totals,
    format_range,
    format_ratio,
    format_seconds,
)
from nimble_moe.errors import NimbleError
from nimble_moe.topology import Topology
from nimble_moe.topology.rates import format_bytes
from nimble_moe.wandb.pictures import draw, new_figure

_CAPTIONS = {
    "times": "The median time of each entrant",
    "links": "How long each NIC, and the busiest link inside each node, is busy",
    "traffic": "What each rank has for each other, with every copy counted",
    "experts": "Each expert's tokens, against the mean of its layer",
}


def page(document: dict[str, Any], source: str) -> str:
    if isinstance(document, dict) and "heats" in document:
        document = _as_one(document, source)
    if not isinstance(document, dict) or not document.get("cases"):
        raise NimbleError(f"{source} has no cases. Give a recording, or what --json wrote.")
    if document.get("version") != FORMAT_VERSION:
        raise NimbleError(f"{source} is of version {document.get('version')}. Upgrade nimble-moe.")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"bytes": format_bytes}
    template = environment.from_string((files(__package__) / "page.html").read_text("utf-8"))
    try:
        topology = Topology.from_dict(document["topology"])
        cases = [
            case | {"limit": _verdict(case), "images": _images(case)} for case in document["cases"]
        ]
        times_are = document["times_are"]
        return template.render(source=source, topology=topology, cases=cases, times_are=times_are)
    except (
        KeyError,
        TypeError,
        ValueError,
        AttributeError,
        ArithmeticError,
        jinja2.UndefinedError,
    ) as error:
        raise NimbleError(f"{source} is damaged ({error!r}). Write it again with --json.") from None


def chart(document: dict[str, Any], source: str) -> Figure:
    """Every case's gains, side by side."""
    document = _as_one(document, source) if "heats" in document else document
    cases = document["cases"]
    figure, rows = new_figure(9, 1.2 + 0.5 * len(cases)), np.arange(len(cases))
    axes = figure.subplots()
    for shift, key, color, label in (
        (-0.2, "over_direct", "#1a7f5a", "over direct sends"),
        (0.2, "over_best_static", "#a9b1bb", "over the best static policy"),
    ):
        measured = [row for row in rows if key in cases[row]]
        gains, places = [cases[row][key] for row in measured], np.add(measured, shift)
        axes.bar_label(axes.barh(places, gains, 0.4, color=color, label=label), fmt=" %.2fx")
    axes.set_yticks(rows, [case["title"] for case in cases], parse_math=False)
    axes.axvline(1, color="black", linewidth=0.5)
    axes.set_xlabel(document["times_are"].replace("; ", ";\n"), parse_math=False, size=8)
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    return figure


def _as_one(document: dict[str, Any], source: str) -> dict[str, Any]:
    """The jobs of `bench --headline` as one, with each case's shape in its title."""
    try:
        heats, title = document["heats"], "{title}, {nodes} × {gpus_per_node}"
        cases = [
            case | {"title": title.format_map(case | heat["topology"])}
            for heat in heats
            for case in heat["cases"]
        ]
        times_are = "; or ".join(dict.fromkeys(heat["times_are"] for heat in heats))
        return heats[0] | {"cases": cases, "times_are": times_are}
    except (LookupError, TypeError) as error:
        raise NimbleError(f"{source} is damaged ({error!r}). Write it again with --json.") from None


def _verdict(case: dict[str, Any]) -> str:
    sentences = [describe_totals(case), limit(case)]
    low, high = case.get("over_direct_range", (1, 1))
    if low < high:
        gains = format_range([low, high], format_ratio)
        sentences.append(f"Over the published rates for one peer, the gain is {gains}.")
    return " ".join(filter(None, sentences))


def limit(case: dict[str, Any]) -> str:
    """What holds nimble-moe back in this case, and what would help."""
    seconds, busiest = case["entrants"][NIMBLE]["median_seconds"], case.get("busiest")
    if not busiest and "lp_bound_seconds" not in case:
        return "The links are not the limit: the host's time for each call is."
    share = (busiest["seconds"] if busiest else case["lp_bound_seconds"]) / seconds
    if waits_for := case["entrants"][NIMBLE].get("waits_for"):  # at the rates that NCCL delivers
        share = waits_for["links"] / sum(waits_for.values())
    if share < 0.6:
        return (
            f"The links are not the limit: the busiest needs {share:.0%} of the time. The rest is "
            "launches, copies and the host, so larger batches would gain more."
        )
    if not busiest:
        return f"The links are the limit: no routes could take less than {share:.0%} of this time."
    link = busiest["link"] + (f" on {busiest['host']}" if busiest["host"] else "")
    remedy = (
        "It is slower than its like. Mend it first."
        if busiest["slow"]
        else f"So are {busiest['equals']} more, so only less skew or faster links would help."
        if busiest["equals"]
        else "No other link is as busy."
    )
    return f"The limit is {link}, which is busy for {min(share, 1):.0%} of the time. {remedy}"


def race_chart(entrants: dict[str, Any]) -> Figure:
    figure = new_figure(9, 0.7 + 0.38 * len(entrants))
    axes, seconds = figure.subplots(), [each["median_seconds"] for each in entrants.values()]
    colors = ["#1a7f5a" if name == NIMBLE else "#a9b1bb" for name in entrants]
    bars = axes.barh(range(len(seconds)), seconds, color=colors)
    direct = entrants[DIRECT]["median_seconds"]
    axes.bar_label(bars, [f" {format_seconds(each)}, {direct / each:.2f}x" for each in seconds])
    axes.set_yticks(range(len(seconds)), list(entrants), parse_math=False)
    axes.set(xlim=(0, 1.25 * max(seconds)), xticks=[])
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


def _images(case: dict[str, Any]) -> dict[str, str]:
    """Each caption's PNG, in base 64."""
    figures = {"times": race_chart(case["entrants"])} | draw(case.get("pictures", {}))
    images = {}
    for name in filter(figures.__contains__, _CAPTIONS):
        figures[name].savefig(png := io.BytesIO(), format="png", metadata={"Software": None})
        images[_CAPTIONS[name]] = base64.b64encode(png.getvalue()).decode()
    return images
