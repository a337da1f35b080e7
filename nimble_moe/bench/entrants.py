"""The implementations that a benchmark compares, each described by a Config.

The rail baselines are fixed routing policies on nimble-moe's executor. They stand for the routing
of NCCL (PXN) and of DeepEP, but they are not NCCL or DeepEP themselves.
"""

from typing import Any

from nimble_moe.bench.case import Case
from nimble_moe.config import Config

# The names of the stock path and of nimble-moe, in tables and in JSON.
DIRECT = "direct"
NIMBLE = "nimble-moe"

Entrants = dict[str, Config | None]  # by name; None stands for the stock path


def default_entrants(case: Case, topology_source: str = "", **settings: Any) -> Entrants:
    """Return the stock path, the two rail baselines and nimble-moe, in that order.

    nimble-moe has the environment's settings, except for `settings`.
    """
    has_dispatch = any(case.call(step).is_dispatch for step in range(case.num_file_steps or 1))
    source_rail = "source rail, once per node" if has_dispatch else "source rail"
    return {
        DIRECT: None,
        "destination rail": fixed_route(topology_source, "destination_rail", mode="exact"),
        source_rail: fixed_route(topology_source, "source_rail", mode="dedup"),
        NIMBLE: Config(topology=topology_source, **settings),
    }


def tuned_route_entrants(topology_source: str) -> Entrants:
    """Return an entrant for each further route that nimble-moe's route tuner may choose."""
    return {
        route.replace("_", " "): fixed_route(topology_source, route)
        for route in ("one_hop", "rails", "planner")
    }


def fixed_route(topology_source: str, route: str, **settings: Any) -> Config:
    """Return a Config that always takes `route`, by collectives, whatever the environment says."""
    return Config(
        topology=topology_source,
        routes=route,
        fp8=False,
        nvlink="collective",
        spare_experts=0,
        **settings,
    )


def row_style(entrant: str) -> str | None:
    """Return the style of an entrant's row in a table, which highlights nimble-moe's."""
    return "bold green" if entrant == NIMBLE else None
