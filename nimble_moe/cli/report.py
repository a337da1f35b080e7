"""nimble-moe report"""

import argparse
from pathlib import Path
from typing import Any

from nimble_moe.bench.cases import Size, make_cases
from nimble_moe.bench.forecast import forecast
from nimble_moe.bench.results import document_of
from nimble_moe.cli.common import check_writable, positive, read_json
from nimble_moe.errors import NimbleError
from nimble_moe.workloads.recording import is_recording, read_recording


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, help="a recording, or the JSON of bench or simulate")
    parser.add_argument(
        "--output",
        "-o",
        type=Path,
        default="nimble-moe-report.html",
        help="the page, or a .png for a chart of the gains alone (default: %(default)s)",
    )
    parser.add_argument(
        "--steps", type=positive(int), default=64, help="a recording's last so many (default: 64)"
    )


def main(options: argparse.Namespace) -> int:
    source, output = options.source, options.output
    check_writable(output)
    if output.resolve() == source.resolve():
        raise NimbleError(f"The page would replace {source}. Give --output another file.")
    if is_recording(source):
        document = _replay(source, options.steps)
    else:
        document = read_json(source, "Give a recording, or what --json wrote.")
    from nimble_moe.report.page import chart, page  # seconds, which a refusal need not wait for

    text = page(document, source.resolve().name)  # which checks the document too
    try:
        if output.suffix.lower() == ".png":
            chart(document, source.name).savefig(output, metadata={"Software": None})
        else:
            output.write_text(text, "utf-8", "replace")
    except OSError as error:
        raise NimbleError(f"{output} cannot be written: {error}.") from None
    print(f"Wrote {output}")
    return 0


def _replay(path: Path, steps: int) -> dict[str, Any]:
    topology = read_recording(path).as_found()
    (name, case), *_ = make_cases([str(path.absolute())], topology, Size()).items()
    return document_of(
        topology, "simulated", [forecast(name, case.last(steps), topology, min(steps, case.steps))]
    )
