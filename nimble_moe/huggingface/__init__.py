"""Runs transformers' expert parallelism on nimble-moe. Only this folder knows its private names.

Users call `enable`. This module does not import transformers. The others, in reading order:

    hook       gives each experts module one of the next three classes as the model is loaded
    dedup      sends each token once to each node and GPU
    lending    the same, with spare slots for hot experts
    exact      the stock exchange, with its all-to-alls on nimble-moe's routes
    observe    the stock exchange, with metrics on what nimble-moe would save
    no_effect  warns where `enable` does not reach a model
"""

import sys

from nimble_moe.config import Config
from nimble_moe.errors import NimbleError

__all__ = ["disable", "enable"]


def enable(config: Config | None = None) -> None:
    """Make every model that is loaded with expert parallelism from now on use nimble-moe.

    Call it on every rank before `from_pretrained(..., distributed_config=DistributedConfig(...))`.
    The call itself does not communicate, but loading a model becomes collective over its expert
    group. Parameters and checkpoints stay as they are.

    Args:
        config: The settings. By default `Config()`, which reads the NIMBLE_* variables.

    Raises:
        NimbleError: If `config` is not a Config, or if transformers is missing or is an
            unsupported release.
    """
    if not isinstance(config, Config | None):
        raise NimbleError(f"config is a {type(config).__name__}. Pass a nimble_moe.Config.")
    try:
        from nimble_moe.huggingface import hook
    except ImportError as error:
        raise NimbleError(
            f"transformers is missing, or its internals have moved ({error}). "
            "Install transformers 5.27."
        ) from error
    hook.install(config or Config())


def disable() -> None:
    """Undo `enable` for models that are loaded from now on. Existing models keep nimble-moe."""
    if hook := sys.modules.get(f"{__name__}.hook"):
        hook.uninstall()
