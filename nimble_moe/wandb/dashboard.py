"""Builds the W&B workspace that `nimble-moe dashboard` saves.

Each section answers one question about a run. No panel names a layer or a link, so the same
workspace fits any model and any cluster.
"""

from typing import Any

from nimble_moe.errors import NimbleError

_WORKSPACE_NAME = "nimble-moe"


def _time_keys(*names: str) -> list[str]:
    """The keys of the median and the 99th percentile of each named duration."""
    return [f"time/{name}{statistic}_ms" for name in names for statistic in ("", "_p99")]


# For each section: the titles of its panels, each with its metric keys without "nimble/".
_SECTIONS: dict[str, dict[str, list[str]]] = {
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
        "Dispatch (ms)": _time_keys("dispatch_forward", "dispatch_backward"),
        "Combine (ms)": _time_keys("combine_forward", "combine_backward"),
        "Planner, and waiting for counts (ms)": _time_keys("planner", "count_gather"),
        "Skew of the worst layer": ["skew/expert", "skew/rank"],
        "Links by node and rail": ["pictures/links"],
        "Traffic": ["pictures/traffic"],
        "Expert load by layer": ["pictures/experts"],
    },
    "What does lending do?": {
        "Busiest rank over the mean, before and after": ["skew/rank", "skew/rank_with_lending"],
        "Rank load by layer, before and after": ["pictures/ranks"],
        "Loans of all layers": ["lending/loans"],
        "Predicted saving of all layers (ms)": ["lending/saved_ms"],
    },
    "Is anything broken?": {
        "Slow links and late ranks": ["health/slow_links", "health/late_ranks"],
        "The slowest link's share of its rate": ["health/slowest_link_share"],
    },
}


def build_workspace(entity: str, project: str) -> Any:
    """Build and validate the workspace, without contacting W&B.

    Args:
        entity: The W&B user or team.
        project: The W&B project.

    Returns:
        A wandb_workspaces Workspace. Its `save` method uploads it.

    Raises:
        NimbleError: If wandb-workspaces is not installed.
    """
    try:
        import wandb_workspaces.reports.v2 as panels
        from wandb_workspaces.workspaces import Section, Workspace
    except ImportError as error:
        raise NimbleError(f"{error}. Install nimble-moe[wandb].") from None

    def build_panel(title: str, names: list[str]) -> Any:
        keys: list = [f"nimble/{name}" for name in names]
        if names[0].startswith("pictures/"):
            return panels.MediaBrowser(title=title, media_keys=keys)
        return panels.LinePlot(title=title, y=keys)

    sections = [
        Section(question, [build_panel(*panel) for panel in keys_by_title.items()], is_open=True)
        for question, keys_by_title in _SECTIONS.items()
    ]
    return Workspace(entity=entity, project=project, name=_WORKSPACE_NAME, sections=sections)
