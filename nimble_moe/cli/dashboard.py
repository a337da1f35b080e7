"""`nimble-moe dashboard`: create a W&B workspace for nimble-moe's metrics."""

import argparse
from typing import Any

from nimble_moe.errors import NimbleError
from nimble_moe.wandb.dashboard import build_workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to its parser."""
    parser.add_argument(
        "project", metavar="ENTITY/PROJECT", help="the W&B project that your runs log to"
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="only list the panels, without contacting W&B"
    )


def main(options: argparse.Namespace) -> int:
    """Save the workspace and print its address, or list its panels. Return the exit code."""
    entity, _, project = options.project.partition("/")
    if not entity or not project or "/" in project:
        raise NimbleError(f"{options.project!r} is not a W&B project. Write it as ENTITY/PROJECT.")
    view = build_workspace(entity, project)
    if options.dry_run:
        print(f"The workspace {view.name!r} would be saved in {entity}/{project}.")
        _print_panels(view)
        return 0
    try:
        print(view.save().url)
    except Exception as error:
        raise NimbleError(
            f"The workspace could not be saved in W&B ({error}). Run `wandb login`, and check that "
            f"{entity}/{project} exists. --dry-run lists the panels without saving them."
        ) from error
    return 0


def _print_panels(view: Any) -> None:
    for section in view.sections:
        print(f"\n{section.name}")
        for panel in section.panels:
            keys = getattr(panel, "media_keys", None) or panel.y
            print(f"  {panel.title}: {', '.join(keys)}")
