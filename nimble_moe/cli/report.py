"""`nimble-moe report`: make an HTML page from a recording or a benchmark."""

import argparse
from pathlib import Path
from typing import Any

from nimble_moe.bench.case import Size
from nimble_moe.bench.cases import make_cases
from nimble_moe.bench.forecast import forecast
from nimble_moe.bench.results import make_document
from nimble_moe.cli.common import check_writable, positive, read_json
from nimble_moe.errors import NimbleError
from nimble_moe.workloads.recording import is_recording, read_recording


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
        default=64,
        help="how many calls to simulate, from the end of a recording (default: %(default)s)",
    )


def main(options: argparse.Namespace) -> int:
    """Write the page or the chart, and return the exit code."""
    source, output = options.source, options.output
    check_writable(output)
    if output.resolve() == source.resolve():
        raise NimbleError(f"The page would replace {source}. Give --output another file.")
    if is_recording(source):
        document = _replay(source, options.steps)
    else:
        document = read_json(source, "Give a recording, or the JSON of `bench` or `simulate`.")
    # This import takes seconds, which the errors above need not wait for.
    from nimble_moe.report.page import render_chart, render_page

    html = render_page(document, source.resolve().name)  # it checks the document for a chart too
    try:
        if output.suffix.lower() == ".png":
            render_chart(document, source.name).savefig(output, metadata={"Software": None})
        else:
            output.write_text(html, "utf-8", "replace")
    except OSError as error:
        raise NimbleError(f"{output} cannot be written: {error}.") from None
    print(f"Wrote {output}")
    return 0


def _replay(path: Path, steps: int) -> dict[str, Any]:
    """Simulate a recording's last `steps` calls, on the links as the recorded job found them."""
    topology = read_recording(path).measured_topology()
    name = str(path.absolute())
    case = make_cases([name], topology, Size())[name].last_steps(steps)
    figures = forecast(name, case, topology, case.num_file_steps)
    return make_document(topology, "simulated", [figures])
