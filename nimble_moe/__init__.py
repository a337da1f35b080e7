"""Mixture-of-Experts token dispatch over every NVLink and NIC.

Start with `Dispatcher`, which sends tokens to their experts and back, or with `install`, which
replaces torch's all-to-all. docs/internals.md follows one token through the source.

Each export is imported at its first use, so that planning and the command line never load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nimble_moe._old_paths import register_old_paths

if TYPE_CHECKING:
    from nimble_moe.alltoall.drop_in import all_to_all, all_to_all_single, install, uninstall
    from nimble_moe.config import Config
    from nimble_moe.dispatch.dispatcher import Dispatcher, Pending, Routed
    from nimble_moe.dispatch.static_dispatcher import StaticDispatcher, StaticRouted
    from nimble_moe.errors import ExchangeFailed, NimbleError
    from nimble_moe.group.local_monitor import force_direct
    from nimble_moe.planning.planner import Plan, Planner
    from nimble_moe.telemetry.metrics import metrics
    from nimble_moe.topology import Topology

__version__ = "0.3.0"

_HOMES = {
    "Config": "config",
    "Dispatcher": "dispatch.dispatcher",
    "ExchangeFailed": "errors",
    "NimbleError": "errors",
    "Pending": "dispatch.dispatcher",
    "Plan": "planning.planner",
    "Planner": "planning.planner",
    "Routed": "dispatch.dispatcher",
    "StaticDispatcher": "dispatch.static_dispatcher",
    "StaticRouted": "dispatch.static_dispatcher",
    "Topology": "topology",
    "all_to_all": "alltoall.drop_in",
    "all_to_all_single": "alltoall.drop_in",
    "force_direct": "group.local_monitor",
    "install": "alltoall.drop_in",
    "metrics": "telemetry.metrics",
    "uninstall": "alltoall.drop_in",
}

__all__ = [
    "Config",
    "Dispatcher",
    "ExchangeFailed",
    "NimbleError",
    "Pending",
    "Plan",
    "Planner",
    "Routed",
    "StaticDispatcher",
    "StaticRouted",
    "Topology",
    "all_to_all",
    "all_to_all_single",
    "force_direct",
    "install",
    "metrics",
    "uninstall",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nimble_moe' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"nimble_moe.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


register_old_paths()
