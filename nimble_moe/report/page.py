"""Turns a benchmark's JSON document into one HTML page, or into one chart of its gains.

The page has no script and loads nothing, since its images are embedded. So it can be sent to
others, and opened on a machine with no network.
"""

import base64
import io
from importlib.resources import files
from typing import Any

import jinja2
from matplotlib.figure import Figure

from nimble_moe.bench.entrants import NIMBLE
from nimble_moe.bench.formatting import format_range, format_ratio
from nimble_moe.bench.lending_forecast import summarize_lending
from nimble_moe.bench.results import FORMAT_VERSION, Figures, describe_totals
from nimble_moe.errors import NimbleError
from nimble_moe.report.charts import draw_gains, draw_times
from nimble_moe.report.timeline import Timeline, describe_timeline
from nimble_moe.report.timeline_chart import draw_timeline
from nimble_moe.topology import Topology
from nimble_moe.topology.rates import format_bytes
from nimble_moe.wandb.pictures import draw

# Each picture's caption, in the order of the page.
_CAPTIONS = {
    "times": "The median time of nimble-moe and of each baseline",
    "links": "How long each NIC, and the busiest link inside each node, is busy",
    "traffic": "What each rank has for each other rank, with every copy counted",
    "experts": "Each expert's tokens, against the mean of its layer",
    "ranks": "Each rank's rows against the mean, before and after lending",
}
_MIN_LINK_SHARE = 0.6  # of a step's time, from which the links count as its bottleneck
# What reading a document raises if it lacks a key, or has a value of the wrong type.
_DAMAGE_ERRORS = (
    KeyError,
    TypeError,
    ValueError,
    AttributeError,
    ArithmeticError,
    jinja2.UndefinedError,
)


def render_page(document: dict[str, Any], source: str, timeline: Timeline | None = None) -> str:
    """Check a document, and render it as HTML.

    Args:
        document: The parsed JSON of `bench`, `bench --headline`, `simulate` or `demo`.
        source: Its name, for the page's title and for error messages.
        timeline: That of the recording which the document replays, if there is one.

    Returns:
        The whole page.

    Raises:
        NimbleError: The document has no cases, is of another version, or is damaged.
    """
    document = _merge_headline(document, source)
    if not isinstance(document, dict) or not document.get("cases"):
        raise NimbleError(
            f"{source} has no cases. Give a recording, or the JSON of `bench` or `simulate`."
        )
    if document.get("version") != FORMAT_VERSION:
        raise NimbleError(
            f"{source} has format version {document.get('version')}, but this release reads "
            f"version {FORMAT_VERSION}. Upgrade nimble-moe."
        )
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"bytes": format_bytes}
    template = environment.from_string((files(__package__) / "page.html").read_text("utf-8"))
    history = _render_history(timeline) if timeline else None
    try:
        topology = Topology.from_dict(document["topology"])
        cases = [
            case | {"summary": _summarize(case), "images": _encode_images(case)}
            for case in document["cases"]
        ]
        times_are = document["times_are"]
        return template.render(
            source=source, topology=topology, cases=cases, times_are=times_are, history=history
        )
    except _DAMAGE_ERRORS as error:
        raise _damaged(source, error) from None


def render_chart(document: dict[str, Any], source: str) -> Figure:
    """Draw every case's gains in one bar chart.

    Args:
        document: A document that `render_page` accepts.
        source: Its name, for error messages.

    Returns:
        The chart, ready to be saved.
    """
    document = _merge_headline(document, source)
    return draw_gains(document["cases"], document["times_are"])


def describe_bottleneck(case: Figures) -> str:
    """Say what holds nimble-moe back in one case of a document, and what would help."""
    nimble = case["entrants"][NIMBLE]
    busiest = case.get("busiest")
    if not busiest and "lp_bound_seconds" not in case:
        return "The links are not the limit: the host's time for each call is."
    link_seconds = busiest["seconds"] if busiest else case["lp_bound_seconds"]
    share = link_seconds / nimble["median_seconds"]
    if waits_for := nimble.get("waits_for"):  # a simulation knows the rates that NCCL delivers
        share = waits_for["links"] / sum(waits_for.values())
    if share < _MIN_LINK_SHARE:
        return (
            f"The links are not the limit: the busiest needs {share:.0%} of the time. The rest is "
            "launches, copies and the host, so larger batches would gain more."
        )
    if not busiest:
        return f"The links are the limit: no routes could take less than {share:.0%} of this time."
    link = f"{busiest['link']} on {busiest['host']}" if busiest["host"] else busiest["link"]
    if busiest["slow"]:
        advice = "It is slower than comparable links, so repair it first."
    elif busiest["equals"]:
        advice = (
            f"It is one of {busiest['equals'] + 1} links that are about as busy, so only less skew "
            "or faster links would help."
        )
    else:
        advice = "No other link is as busy."
    return f"The limit is {link}, which is busy for {min(share, 1):.0%} of the time. {advice}"


def _merge_headline(document: Any, source: str) -> Any:
    """Merge the jobs that `bench --headline` saved into one document. Leave others as they are.

    The jobs have different topologies, so each case's title gets its job's nodes and GPUs.
    """
    if not isinstance(document, dict) or "heats" not in document:
        return document
    try:
        jobs = document["heats"]
        title = "{title}, {nodes} × {gpus_per_node}"
        cases = [
            case | {"title": title.format_map(case | job["topology"])}
            for job in jobs
            for case in job["cases"]
        ]
        times_are = "; or ".join(dict.fromkeys(job["times_are"] for job in jobs))
        return jobs[0] | {"cases": cases, "times_are": times_are}
    except (LookupError, TypeError) as error:
        raise _damaged(source, error) from None


def _damaged(source: str, cause: Exception) -> NimbleError:
    return NimbleError(f"{source} is damaged ({cause!r}). Write it again with --json.")


def _summarize(case: Figures) -> str:
    """Write the paragraph above a case's pictures."""
    sentences = [describe_totals(case), _describe_replay(case), describe_bottleneck(case)]
    low, high = case.get("over_direct_range", (1, 1))
    if low < high:
        gains = format_range([low, high], format_ratio)
        sentences.append(
            f"Published NCCL rates for one peer differ. Over their range, the gain is {gains}."
        )
    if case.get("lending"):
        if "verdict" in case:  # a model, whose other figures are for balanced routing
            sentences.append("What follows, and the picture of the ranks, is for skewed routing.")
        sentences.append(summarize_lending(case["lending"]))
    return " ".join(filter(None, sentences))


def _describe_replay(case: Figures) -> str:
    """Say which calls of a recording were simulated, and which one the pictures show."""
    if not (replay := case.get("replay")):
        return ""
    return (
        f"Calls {replay['first']:,} to {replay['last']:,} are simulated, each on the links as the "
        f"job knew them then. Call {replay['median']:,} has the median time, so the next sentence "
        "and the pictures of links and traffic are about it."
    )


def _render_history(timeline: Timeline) -> dict[str, Any]:
    """Return a timeline's paragraphs, and its picture if it has one."""
    figure = draw_timeline(timeline)
    return {"paragraphs": describe_timeline(timeline), "png": figure and _encode_png(figure)}


def _encode_images(case: Figures) -> dict[str, str]:
    """Draw the pictures for which a case has numbers. Return each caption's PNG, in base 64."""
    pictures = case.get("pictures", {}) | {
        "rank_loads": (case.get("lending") or {}).get("rank_loads")
    }
    figures = {"times": draw_times(case["entrants"])} | draw(pictures)
    return {
        caption: _encode_png(figures[name])
        for name, caption in _CAPTIONS.items()
        if name in figures
    }


def _encode_png(figure: Figure) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", metadata={"Software": None})
    return base64.b64encode(png.getvalue()).decode()
