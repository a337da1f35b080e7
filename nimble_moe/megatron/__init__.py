"""Runs Megatron's MoELayer on nimble-moe. Only this folder knows Megatron's private names.

Users call `enable`, or pass `--moe-dispatcher nimble` to a parser that has had `add_arguments`.
Neither this module nor `flags` imports Megatron. The modules, in reading order:

    flags      adds --moe-dispatcher nimble and the --nimble-* options to a parser
    support    decides which of Megatron's settings are refused, and which need exact mode
    overrides  changes a config that asks for the flex or allgather dispatcher to alltoall
    hook       gives each MoELayer one of the next three dispatchers as the layer is built
    exact      the stock dispatcher, with its all-to-alls on nimble-moe's routes
    dedup      a dispatcher that sends each token once to each node and GPU
    lending    runs the experts on the spare slots of that dispatcher too
    observe    any of Megatron's dispatchers, with metrics on what nimble-moe would save
    routing    converts between the router's output, expert ids and stock's permutation
    reporting  adds nimble-moe's metrics to Megatron's W&B run and TensorBoard
"""

import argparse
import sys

from nimble_moe.config import Config
from nimble_moe.errors import NimbleError
from nimble_moe.megatron.flags import add_flags

__all__ = ["add_arguments", "disable", "enable"]


def enable(config: Config | None = None) -> None:
    """Make every MoE layer that is built from now on use nimble-moe.

    Call it on every rank before the model is built. The call itself does not communicate, but
    building a layer becomes collective over the layer's expert group. Parameters and checkpoints
    stay as they are. Unless `config.observe` is set, a TransformerConfig that asks for the flex or
    allgather dispatcher is changed in place to "alltoall", and the start-up line says so.

    Args:
        config: The settings. By default `Config()`, which reads the NIMBLE_* variables.

    Raises:
        NimbleError: If `config` is not a Config, if megatron-core is missing or is an unsupported
            release, or if `config.traffic_class` is set and the expert groups already exist.
    """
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
    """Undo `enable` for MoE layers that are built from now on. Existing layers keep nimble-moe."""
    if hook := sys.modules.get(f"{__name__}.hook"):
        hook.uninstall()


def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add `--moe-dispatcher nimble`, and a `--nimble-*` option for each field of Config.

    When the parser later meets `--moe-dispatcher nimble`, it calls `enable` with those options.
    Adding the flags a second time changes nothing.

    Args:
        parser: Megatron's parser, or any other.

    Returns:
        The same parser, as Megatron expects of an `extra_args_provider`.
    """
    add_flags(parser, enable)
    return parser
