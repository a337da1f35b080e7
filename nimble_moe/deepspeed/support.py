"""What both kinds of MoE layer offer to start-up, and the check that DeepSpeed is as we know it."""

import inspect
from typing import Any, Protocol

import deepspeed
import torch.distributed as dist

from nimble_moe.config import Config
from nimble_moe.errors import NimbleError


class Layer(Protocol):
    """One of DeepSpeed's layers. Building this refuses a layer that nimble-moe cannot serve.

    It attaches only its own bound methods to the layer. Copying and pickling follow those, whereas
    a copy would share a closure with the original, and so run the original's weights.
    """

    ranks: int
    why_not_dedup: str  # empty if dedup mode can serve it

    @property
    def group(self) -> dist.ProcessGroup: ...

    def switch_over(self, config: Config, name: str) -> None:
        """Collective. It leaves the layer's class, parameters and checkpoints as they are."""

    def observe(self, config: Config, name: str) -> None:
        """Collective. The layer runs as it did, and its router's choices are counted."""


def check_method(layer: Any, stock: type, name: str, uses: set[str]) -> None:
    """Refuse unless the layer's method is DeepSpeed's own, and still uses these names."""
    method = getattr(stock, name)
    if getattr(type(layer), name) is not method:
        raise NimbleError(
            f"{type(layer).__name__} overrides {stock.__name__}.{name}, which nimble-moe would "
            'bypass. Use DeepSpeed\'s own layer, or remove "nimble".'
        )
    if missing := uses - set(inspect.unwrap(method).__code__.co_names):
        raise moved(f"{stock.__name__}.{name} does not use {', '.join(sorted(missing))}")


def moved(what: str) -> NimbleError:
    return NimbleError(
        f"The internals of DeepSpeed {deepspeed.__version__} are not those that nimble-moe knows: "
        f'{what}. Use DeepSpeed 0.19.9 to 0.20.3, upgrade nimble-moe, or remove "nimble".'
    )
