"""Put our dispatcher into each MoELayer as it is built. Parameters and checkpoints are not touched.

The dispatcher type stays "alltoall", since Megatron's own checks know no other that fits.
"""

import inspect
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial, wraps
from typing import Any
from unittest.mock import patch

from megatron.core import __version__, parallel_state
from megatron.core.transformer.moe import moe_layer
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher as Stock

from nimble_moe.config import Config
from nimble_moe.errors import NimbleError
from nimble_moe.group.context import context_for, joining_group, transport_for
from nimble_moe.group.log_once import is_first
from nimble_moe.group.traffic_class import check_service_level_on_all_ranks, with_traffic_class
from nimble_moe.megatron import reporting
from nimble_moe.megatron.dedup import DedupDispatcher
from nimble_moe.megatron.exact import ExactDispatcher
from nimble_moe.megatron.observe import ObservingDispatcher
from nimble_moe.megatron.support import check_supported, why_not_dedup

_installed = ExitStack()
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
        reporting.install()  # by now a training loop has been imported
        # A copy of the layer gets a copy of this partial, whereas it would share a closure.
        layer.token_dispatcher.layer_name = partial(_layer_name, layer.router, layer.layer_number)

    _installed.enter_context(patch.object(moe_layer.MoELayer, "__init__", init))
    _installed.callback(reporting.uninstall)
    if nimble.traffic_class >= 0:
        _classify_expert_groups(nimble.traffic_class)


def uninstall() -> None:
    _installed.close()


def _layer_name(router: Any, number_when_built: int | None) -> str:
    return f"layer{number_when_built if router.layer_number is None else router.layer_number}"


def _classify_expert_groups(traffic_class: int) -> None:
    if parallel_state.model_parallel_is_initialized():
        raise NimbleError(
            "traffic_class comes too late: the expert groups exist. "
            "Call nimble_moe.megatron.enable before initialize_model_parallel."
        )
    stock = parallel_state.get_nccl_options
    check = cache(check_service_level_on_all_ranks)  # once, and not for each expert group

    def get_nccl_options(name: str, *args: Any) -> Any:
        options = stock(name, *args)
        if name != "ep":
            return options
        check(traffic_class)
        return with_traffic_class(options, traffic_class)

    _installed.enter_context(patch.object(parallel_state, stock.__name__, get_nccl_options))


def _build(nimble: Config, built: list, *args: Any, config: Any, pg_collection: Any) -> Any:
    """A layer's dispatcher. All ranks of its expert group get here together."""
    transport = transport_for(pg_collection.ep)
    reason = why_not_dedup(config) if nimble.mode == "dedup" else ""
    if reason and nimble.fp8:
        raise NimbleError(f"fp8 on the wire needs dedup mode, but {reason}. Drop --nimble-fp8.")
    nimble = replace(nimble, mode="exact") if reason else nimble
    with joining_group(transport, nimble, "building a MoELayer"):
        context = context_for(transport, nimble)

    if transport.size == 1:
        line = "off, since no token leaves its rank. Raise --expert-model-parallel-size."
        built.append(Stock(*args, config=config, pg_collection=pg_collection))
    else:
        because = f" (not dedup: {reason})" if reason else ""
        line = context.describe(because)
        kind: Any = DedupDispatcher if nimble.mode == "dedup" else ExactDispatcher
        kind = ObservingDispatcher if nimble.observe else kind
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
