"""The interface of the two layer adapters, and the checks that they can serve a given layer."""

import inspect
from typing import Any, Protocol

import deepspeed
import torch.distributed as dist

from nimble_moe.config import Config
from nimble_moe.errors import NimbleError


class LayerAdapter(Protocol):
    """Connects one of DeepSpeed's MoE layers to nimble-moe.

    The constructor takes the layer, and raises NimbleError if nimble-moe cannot serve it. The layer
    stays unchanged until `take_over` or `observe` is called.

    An adapter attaches only its own bound methods to the layer, because a deep copy or a pickle of
    the layer follows those. A closure would be shared, and the copy would run the original weights.

    Attributes:
        ep_size: The number of ranks in the layer's expert group.
        why_not_dedup: Why the layer needs exact mode. Empty if dedup mode can serve it.
        why_not_lend: Why it cannot lend experts even in dedup mode. Empty if it can.
    """

    ep_size: int
    why_not_dedup: str
    why_not_lend: str

    @property
    def group(self) -> dist.ProcessGroup:
        """The layer's expert group."""

    def take_over(self, config: Config, name: str) -> None:
        """Make the layer send its tokens through nimble-moe. Collective over the expert group.

        The layer's class, parameters and checkpoints stay as they are.

        Args:
            config: The settings, with a mode that can serve this layer.
            name: The layer's name in metrics.

        Raises:
            NimbleError: If the job's config gives the layer a dispatcher that can only be observed.
        """

    def observe(self, config: Config, name: str) -> None:
        """Leave the layer on the stock path, and count its router's choices for the metrics.

        It is collective over the expert group, and takes the same arguments as `take_over`.
        """


def check_stock_method(layer: Any, stock_class: type, name: str, used_names: set[str]) -> None:
    """Check that a layer's method is the one that an adapter was written for.

    Args:
        layer: An instance of `stock_class` or of a subclass.
        stock_class: DeepSpeed's own class.
        name: The method that the adapter replaces.
        used_names: Globals and attributes that the method's code must still refer to.

    Raises:
        NimbleError: If a subclass overrides the method, or this release has changed it.
    """
    method = getattr(stock_class, name)
    method_name = f"{stock_class.__name__}.{name}"
    if getattr(type(layer), name) is not method:
        raise NimbleError(
            f"{type(layer).__name__} overrides {method_name}, which nimble-moe would "
            'bypass. Use DeepSpeed\'s own layer, or remove "nimble".'
        )
    if missing := used_names - set(inspect.unwrap(method).__code__.co_names):
        raise unsupported_release_error(f"{method_name} does not use {', '.join(sorted(missing))}")


def unsupported_release_error(difference: str) -> NimbleError:
    """Build the error for a DeepSpeed release whose internals differ in the way described."""
    return NimbleError(
        f"The internals of DeepSpeed {deepspeed.__version__} are not those that nimble-moe knows: "
        f'{difference}. Use DeepSpeed 0.19.9 to 0.20.3, upgrade nimble-moe, or remove "nimble".'
    )
