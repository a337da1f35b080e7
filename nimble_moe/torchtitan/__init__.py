"""Runs torchtitan's MoE layers on nimble-moe. Only this folder knows torchtitan's private names.

Users call `enable`. This module does not import torchtitan. The modules, in reading order:

    support      decides which of torchtitan's dispatchers and settings are refused
    hook         replaces each MoE layer's token dispatcher as the layer is parallelized
    dispatchers  torchtitan's dispatch and combine in dedup mode, in exact mode, and when observing
    lending      the same with spare slots for hot experts
    ops          a Dispatcher's passes as custom ops, since torchtitan allows no graph break
    reporting    adds nimble-moe's metrics to torchtitan's W&B run and TensorBoard
"""

import sys

from nimble_moe.config import Config
from nimble_moe.errors import NimbleError

__all__ = ["disable", "enable"]

# A clone that has not been installed calls itself 0.0.0. It is judged by its internals alone.
_RELEASES = ("0.3.", "0.0.0")
_ADVICE = 'Install "torchtitan==0.3.*", or do not call nimble_moe.torchtitan.enable().'


def enable(config: Config | None = None) -> None:
    """Make every MoE layer that is built from now on use nimble-moe.

    Call it on every rank before the model is built, for example in the function that `--config`
    names. The call itself does not communicate, but parallelizing a layer becomes collective over
    its expert group. Parameters and checkpoints stay as they are.

    Args:
        config: The settings. By default `Config()`, which reads the NIMBLE_* variables.

    Raises:
        NimbleError: If `config` is not a Config, or if torchtitan is missing or is not release 0.3.
    """
    if not isinstance(config, Config | None):
        raise NimbleError(f"config is a {type(config).__name__}. Pass a nimble_moe.Config.")
    try:
        from torchtitan import __version__

        if not __version__.startswith(_RELEASES):
            raise NimbleError(f"torchtitan {__version__} is not supported. {_ADVICE}")
        from nimble_moe.torchtitan import hook
    except ImportError as error:
        raise NimbleError(
            f"torchtitan is missing, or its internals have moved ({error}). {_ADVICE}"
        ) from error
    hook.install(config or Config())


def disable() -> None:
    """Undo `enable`. Layers that have been parallelized already keep nimble-moe."""
    if hook := sys.modules.get(f"{__name__}.hook"):
        hook.uninstall()
