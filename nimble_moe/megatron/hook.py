"""Put our dispatcher into each MoELayer as it is built. Parameters and checkpoints are not touched.

The dispatcher type stays "alltoall", since Megatron's own checks know no other that fits.
"""

import inspect
from dataclasses import replace
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

from megatron.core import __version__
from megatron.core.transformer.moe import moe_layer
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher as Stock

from nimble_moe.config import Config
from nimble_moe.errors import NimbleError
from nimble_moe.exchange.channel import channel_for, connecting, is_first, transport_for
from nimble_moe.megatron.dedup import DedupDispatcher
from nimble_moe.megatron.exact import ExactDispatcher
from nimble_moe.megatron.support import check_supported, why_not_dedup

_replaced: list[Any] = []
# The steps that MoELayer takes, with how many arguments it must pass.
_STEPS = {
    "dispatch_preprocess": 3,
    "token_dispatch": 2,
    "dispatch_postprocess": 2,
    "combine_preprocess": 1,
    "token_combine": 1,
    "combine_postprocess": 1,
}


def install(nimble: Config) -> None:
    _check_internals()
    uninstall()
    stock_init = moe_layer.MoELayer.__init__

    @wraps(stock_init)
    def init(layer: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        check_supported(config)
        built: list = []
        with patch.object(moe_layer, Stock.__name__, partial(_build, nimble, built)):
            stock_init(layer, config, *args, **kwargs)
        if built != [layer.token_dispatcher]:
            raise _moved("MoELayer built another dispatcher")

    _replaced.append(stock_init)
    moe_layer.MoELayer.__init__ = init


def uninstall() -> None:
    if _replaced:
        moe_layer.MoELayer.__init__ = _replaced.pop()


def _build(nimble: Config, built: list, *args: Any, config: Any, pg_collection: Any) -> Any:
    """A layer's dispatcher. All ranks of its expert group get here together."""
    transport = transport_for(pg_collection.ep)
    reason = why_not_dedup(config) if nimble.mode == "dedup" else ""
    if reason and nimble.fp8:
        raise NimbleError(f"fp8 on the wire needs dedup mode, but {reason}. Drop --nimble-fp8.")
    nimble = replace(nimble, mode="exact") if reason else nimble
    with connecting(transport, nimble, "building a MoELayer"):
        channel = channel_for(transport, nimble)

    if transport.size == 1:
        line = "off, since no token leaves its rank. Raise --expert-model-parallel-size."
        built.append(Stock(*args, config=config, pg_collection=pg_collection))
    else:
        because = f" (not dedup: {reason})" if reason else ""
        line = f"{nimble.mode} mode{because}; {channel.describe()}"
        kind = DedupDispatcher if nimble.mode == "dedup" else ExactDispatcher
        built.append(kind(nimble, *args, config=config, pg_collection=pg_collection))
    if transport.rank == 0 and is_first(f"megatron/{nimble.mode}/{reason}/{transport.size}"):
        print(f"nimble-moe: {line}", flush=True)  # not logged: most programs hide INFO
    return built[-1]


def _check_internals() -> None:
    if getattr(moe_layer, Stock.__name__, None) is not Stock:
        raise _moved(f"moe_layer.{Stock.__name__} is gone, or another plugin has replaced it")
    for name, count in _STEPS.items():
        step = inspect.unwrap(getattr(Stock, name, lambda: None))
        parameters = inspect.signature(step).parameters.values()
        if sum(each.default is each.empty for each in parameters) != 1 + count:
            raise _moved(f"{name} takes other arguments")
        if name.startswith("token_") and "all_to_all" not in step.__code__.co_names:
            raise _moved(f"{name} no longer calls all_to_all")


def _moved(what: str) -> NimbleError:
    return NimbleError(
        f"The internals of megatron-core {__version__} have moved: {what}. Use a release from "
        "0.16.1 to 0.21, upgrade nimble-moe, or drop --moe-dispatcher nimble."
    )
