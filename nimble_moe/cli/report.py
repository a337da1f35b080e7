"""`nimble-moe report`: make an HTML page from a recording or a benchmark."""

import argparse
from pathlib import Path
from typing import Any

from nimble_moe.bench.case import Size
from nimble_moe.bench.cases import make_cases
from nimble_moe.bench.forecast import forecast
from nimble_moe.bench.lending_forecast import forecast_lending
from nimble_moe.bench.results import make_document
from nimble_moe.cli.common import check_writable, positive, read_json, warn_of_unused_options
from nimble_moe.errors import NimbleError
from nimble_moe.report.timeline import build_timeline
from nimble_moe.workloads.recording import Recording, is_recording, read_recording

_DEFAULT_STEPS = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to its parser."""
    parser.add_argument(
        "source", type=Path, help="a recording's folder, or the JSON of `bench` or `simulate`"
    )
    parser.add_argument(
        "--output",
        "-o",
        type=Path,
        default="nimble-moe-report.html",
        metavar="FILE",
        help="the page to write; a .png file gets only a chart of the gains (default: %(default)s)",
    )
    parser.add_argument(
        "--steps",
        type=positive(int),
        help="how many calls to simulate, from the end of a recording; the timeline always shows "
        f"all calls (default: {_DEFAULT_STEPS})",
    )


def main(options: argparse.Namespace) -> int:
    """Write the page or the chart, and return the exit code."""
    source, output = options.source, options.output
    check_writable(output)
    if output.resolve() == source.resolve():
        raise NimbleError(f"The page would replace {source}. Give --output another file.")
    if is_recording(source):
        recording = read_recording(source)
        document = _replay(recording, options.steps or _DEFAULT_STEPS)
        timeline = build_timeline(recording)
    else:
        timeline = None
        document = read_json(source, "Give a recording, or the JSON of `bench` or `simulate`.")
        if options.steps:
            warn_of_unused_options(["steps"], str(source))
    # This import takes seconds, which the errors above need not wait for.
    from nimble_moe.report.page import render_chart, render_page

    html = render_page(document, source.resolve().name, timeline)  # it checks a chart's input too
    try:
        if output.suffix.lower() == ".png":
            render_chart(document, source.name).savefig(output, metadata={"Software": None})
        else:
            output.write_text(html, "utf-8", "replace")
    except OSError as error:
        raise NimbleError(f"{output} cannot be written: {error}.") from None
    print(f"Wrote {output}")
    return 0


def _replay(recording: Recording, steps: int) -> dict[str, Any]:
    """Simulate the last `steps` calls, each on the links as the job knew them at that call."""
    name, topology = str(recording.folder.absolute()), recording.topology
    case = make_cases([name], topology, Size())[name].last_steps(steps)
    positions = range(len(recording))[-steps:]
    topologies = [recording.measured_topology(position) for position in positions]
    figures = forecast(name, case, topology, len(positions), step_topologies=topologies)
    figures["lending"] = forecast_lending(case, topology, len(positions))
    numbers = [recording.summaries[position].number for position in positions]
    calls = {"first": numbers[0], "last": numbers[-1], "median": numbers[figures["median_step"]]}
    return make_document(topology, "simulated", [figures | {"replay": calls}])
