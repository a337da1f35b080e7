"""`nimble-moe doctor`: check the installation, the results and every link."""

import argparse
import json
import os

from nimble_moe.bench.formatting import new_console

_MAX_LINKS = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to its parser."""
    parser.epilog = (
        "The links are measured only under torchrun: torchrun ... -m nimble_moe doctor. The exit "
        "code is 1 if there is a problem."
    )
    parser.add_argument(
        "--topology",
        default=os.environ.get("NIMBLE_TOPOLOGY", ""),
        help="a preset or a topology file (default: NIMBLE_TOPOLOGY, or else what is discovered)",
    )
    parser.add_argument(
        "--all-links",
        action="store_true",
        help=f"list every link, and not only the slowest {_MAX_LINKS}",
    )
    parser.add_argument(
        "--json", action="store_true", help="print JSON, with every link, instead of text"
    )


def main(options: argparse.Namespace) -> int:
    """Run all checks. Rank 0 prints the findings, and returns 1 if one is a problem."""
    from nimble_moe.doctor.diagnosis import diagnose

    with diagnose(options.topology) as diagnosis:
        if diagnosis is None:
            return 0
        if options.json:
            print(json.dumps(diagnosis.to_dict(), indent=2))
        else:
            diagnosis.print_to(new_console(), None if options.all_links else _MAX_LINKS)
    return 1 if diagnosis.has_problem else 0
