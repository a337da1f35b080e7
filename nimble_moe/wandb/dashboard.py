"""A W&B workspace that answers four questions. Its keys are those that every run logs."""

from typing import Any

from nimble_moe.errors import NimbleError

NAME = "nimble-moe"
Panels = dict[str, list[str]]  # each title's keys, after "nimble/"


def _timed(*names: str) -> list[str]:
    return [f"time/{name}{kind}_ms" for name in names for kind in ("", "_p99")]


SECTIONS: dict[str, Panels] = {
    "Is it on?": {
        "Expert groups that report": ["groups"],
        "Groups that only observe, or went direct": ["observing", "health/direct_groups"],
        "Route (0 is one hop) and chunks": ["route/chosen", "route/chunks"],
        "Rows routed so far": ["routed_rows"],
    },
    "What does it save?": {
        "Predicted gain over stock": ["predicted/gain"],
        "Busiest link (ms)": ["busiest_link/direct_ms", "busiest_link/planned_ms"],
        "Bytes of an exchange": ["bytes/network", "bytes/nvlink", "bytes/relayed"],
        "Bytes saved in an exchange": ["bytes/saved_on_network", "bytes/saved_on_nvlink"],
    },
    "Where is the bottleneck?": {
        "Dispatch (ms)": _timed("dispatch_forward", "dispatch_backward"),
        "Combine (ms)": _timed("combine_forward", "combine_backward"),
        "Planner, and waiting for counts (ms)": _timed("planner", "count_gather"),
        "Skew of the worst layer": ["skew/expert", "skew/rank"],
        "Links by node and rail": ["pictures/links"],
        "Traffic": ["pictures/traffic"],
        "Expert load by layer": ["pictures/experts"],
    },
    "Is anything broken?": {
        "Slow links and late ranks": ["health/slow_links", "health/late_ranks"],
        "The slowest link's share of its rate": ["health/slowest_link_share"],
    },
}


def workspace(entity: str, project: str) -> Any:
    """Built and validated, but not saved."""
    try:
        import wandb_workspaces.reports.v2 as panels
        from wandb_workspaces.workspaces import Section, Workspace
    except ImportError as error:
        raise NimbleError(f"{error}. Install nimble-moe[wandb].") from None

    def panel(title: str, names: list[str]) -> Any:
        keys: list = [f"nimble/{name}" for name in names]
        if names[0].startswith("pictures/"):
            return panels.MediaBrowser(title=title, media_keys=keys)
        return panels.LinePlot(title=title, y=keys)

    sections = [
        Section(name, [panel(*each) for each in listed.items()], is_open=True)
        for name, listed in SECTIONS.items()
    ]
    return Workspace(entity=entity, project=project, name=NAME, sections=sections)
