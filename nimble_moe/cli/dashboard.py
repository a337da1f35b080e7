"""nimble-moe dashboard"""

import argparse

from nimble_moe.errors import NimbleError
from nimble_moe.wandb.dashboard import workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("project", metavar="ENTITY/PROJECT", help="where the runs are logged")
    parser.add_argument("--dry-run", action="store_true", help="print it, and contact nobody")


def main(options: argparse.Namespace) -> int:
    entity, _, project = options.project.partition("/")
    if not entity or not project or "/" in project:
        raise NimbleError(f"{options.project!r} names no project. Write it as ENTITY/PROJECT.")
    view = workspace(entity, project)
    if options.dry_run:
        print(f"The workspace {view.name!r} would be saved in {entity}/{project}.")
        for section in view.sections:
            print(f"\n{section.name}")
            for panel in section.panels:
                keys = getattr(panel, "media_keys", None) or panel.y
                print(f"  {panel.title}: {', '.join(keys)}")
        return 0
    try:
        print(view.save().url)
    except Exception as error:
        raise NimbleError(
            f"W&B did not take the workspace ({error}). Run `wandb login`, check that "
            f"{entity}/{project} exists, or look at it first with --dry-run."
        ) from error
    return 0
