"""nimble-moe in Megatron's MoELayer. All that knows Megatron's private names is in this package.

flags      --moe-dispatcher nimble and --nimble-*
support    which of Megatron's settings are refused, and which take exact mode
hook       puts our dispatcher into layers as they are built
exact      Megatron's own dispatcher, with its all-to-alls on our routes
dedup      a dispatcher that sends each token once
observe    Megatron's own dispatcher, watched
reporting  our metrics in Megatron's W&B run and TensorBoard
"""

import sys

from nimble_moe.config import Config
from nimble_moe.errors import NimbleError
from nimble_moe.megatron.flags import add_arguments

__all__ = ["add_arguments", "disable", "enable"]


def enable(config: Config | None = None) -> None:
    """MoE layers that are built from now on use nimble-moe. Call it on every rank."""
    if not isinstance(config, Config | None):
        raise NimbleError(f"config is a {type(config).__name__}. Pass a nimble_moe.Config.")
    try:
        from nimble_moe.megatron import hook
    except ImportError as error:
        raise NimbleError(
            f"Megatron is missing, or its internals have moved ({error}). "
            "Install megatron-core 0.16.1 to 0.21."
        ) from error
    hook.install(config or Config())


def disable() -> None:
    """MoE layers that are built from now on are stock. Those that exist keep their dispatcher."""
    if hook := sys.modules.get(f"{__name__}.hook"):
        hook.uninstall()
