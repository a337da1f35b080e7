"""Keeps alive the modules in which release 0.2.0 defined its public functions and classes.

Programs may have imported them from there. New code imports them from `nimble_moe` itself.
"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

# Each old module, after its parent, and the module that has its public names now.
_NEW_HOMES = {
    "exchange": None,
    "exchange.all_to_all": "nimble_moe",
    "exchange.channel": "nimble_moe.group.registry",
    "exchange.dispatcher": "nimble_moe",
    "exchange.sensors": "nimble_moe",
    "exchange.splits": "nimble_moe.alltoall.splits",
    "monitor": None,
    "monitor.metrics": "nimble_moe",
}


def register_old_paths() -> None:
    """Make the old modules importable. Each one loads its new home only when a name is used."""
    for path, home in _NEW_HOMES.items():
        module = sys.modules[f"nimble_moe.{path}"] = ModuleType(f"nimble_moe.{path}")
        parent, _, name = module.__name__.rpartition(".")
        setattr(sys.modules[parent], name, module)
        if home:
            vars(module)["__getattr__"] = partial(_public_name, home)


def _public_name(home: str, name: str) -> Any:
    if name.startswith("_"):  # tools that scan sys.modules must not cause an import of torch
        raise AttributeError(name)
    return getattr(import_module(home), name)
