"""Release 0.2.0 defined the Dispatcher here, so this import path keeps working."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name not in ("Dispatcher", "Pending", "Routed"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("nimble_moe"), name)
