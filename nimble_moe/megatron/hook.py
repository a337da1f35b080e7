"""Gives each MoELayer a nimble-moe dispatcher as the layer is built.

Megatron cannot register a new type of dispatcher, and its own checks know only its own types. So
the type stays "alltoall", and the class that MoELayer builds for that type is replaced while the
layer's __init__ runs. Parameters and checkpoints are not touched.

In this folder `config` is Megatron's TransformerConfig, and `nimble_config` is nimble-moe's Config.
"""

import inspect
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial, wraps
from typing import Any

from megatron.core import __version__, parallel_state
from megatron.core.transformer.moe import moe_layer
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher

from nimble_moe.config import Config
from nimble_moe.errors import NimbleError
from nimble_moe.group.log_once import is_first_in_job
from nimble_moe.group.registry import context_for, joining_group, transport_for
from nimble_moe.group.traffic_class import check_service_level_on_all_ranks, with_traffic_class
from nimble_moe.megatron import reporting
from nimble_moe.megatron.dedup import DedupDispatcher
from nimble_moe.megatron.exact import ExactDispatcher
from nimble_moe.megatron.observe import ObservingDispatcher
from nimble_moe.megatron.support import check_supported, why_not_dedup
from nimble_moe.patching import patch_attribute

_STOCK_CLASS_NAME = MoEAlltoAllTokenDispatcher.__name__
# The dispatcher methods that MoELayer calls, in order, with the number of required arguments.
_DISPATCHER_METHODS = {
    "dispatch_preprocess": 3,
    "token_dispatch": 2,
    "dispatch_postprocess": 2,
    "combine_preprocess": 1,
    "token_combine": 1,
    "combine_postprocess": 1,
}

_active_patches = ExitStack()


def install(nimble_config: Config) -> None:
    """Patch MoELayer.__init__, in place of any earlier patch. See `nimble_moe.megatron.enable`."""
    _check_megatron_internals()
    uninstall()
    stock_init = moe_layer.MoELayer.__init__

    @wraps(stock_init)
    def init(layer: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        reporting.install()  # only now is the training loop sure to have been imported
        check_supported(config)
        built = []

        def build_dispatcher(*args: Any, **kwargs: Any) -> Any:
            built.append(_build_dispatcher(nimble_config, *args, **kwargs))
            return built[-1]

        with patch_attribute(moe_layer, _STOCK_CLASS_NAME, build_dispatcher):
            stock_init(layer, config, *args, **kwargs)
        if built != [layer.token_dispatcher]:
            raise _unsupported_release_error("MoELayer built another dispatcher")
        # A deep copy of the layer gets a copy of this partial, whereas it would share a closure.
        layer.token_dispatcher.layer_name = partial(_layer_name, layer.router, layer.layer_number)

    _active_patches.enter_context(patch_attribute(moe_layer.MoELayer, "__init__", init))
    _active_patches.callback(reporting.uninstall)
    if nimble_config.traffic_class >= 0:
        _patch_expert_group_options(nimble_config.traffic_class)


def uninstall() -> None:
    """Remove every patch that `install` has made."""
    _active_patches.close()


def _layer_name(router: Any, initial_number: int | None) -> str:
    """The layer's name in metrics. Megatron may number a layer and its router after building it."""
    number = initial_number if router.layer_number is None else router.layer_number
    return f"layer{number}"


def _patch_expert_group_options(traffic_class: int) -> None:
    """Make Megatron create its expert groups, and no other groups, with this traffic class."""
    if parallel_state.model_parallel_is_initialized():
        raise NimbleError(
            "traffic_class comes too late: the expert groups already exist. "
            "Call nimble_moe.megatron.enable before initialize_model_parallel."
        )
    stock_get_options = parallel_state.get_nccl_options
    check_once = cache(check_service_level_on_all_ranks)  # and not for each expert group

    def get_nccl_options(group_name: str, *args: Any) -> Any:
        options = stock_get_options(group_name, *args)
        if group_name != "ep":
            return options
        check_once(traffic_class)
        return with_traffic_class(options, traffic_class)

    patch = patch_attribute(parallel_state, "get_nccl_options", get_nccl_options)
    _active_patches.enter_context(patch)


def _build_dispatcher(nimble_config: Config, *args: Any, config: Any, pg_collection: Any) -> Any:
    """Build one layer's dispatcher from the stock class's arguments. Collective over its group."""
    transport = transport_for(pg_collection.ep)
    exact_reason = why_not_dedup(config) if nimble_config.mode == "dedup" else ""
    if exact_reason:
        if nimble_config.fp8:
            raise NimbleError(
                f"fp8 on the wire needs dedup mode, but {exact_reason}. Drop --nimble-fp8."
            )
        nimble_config = replace(nimble_config, mode="exact")
    with joining_group(transport, nimble_config, "building a MoELayer"):
        context = context_for(transport, nimble_config)

    if transport.size == 1:
        summary = "off, since no token leaves its rank. Raise --expert-model-parallel-size."
        build = MoEAlltoAllTokenDispatcher
    else:
        summary = context.describe(f" (not dedup: {exact_reason})" if exact_reason else "")
        build = partial(_dispatcher_class(nimble_config), nimble_config)
    dispatcher = build(*args, config=config, pg_collection=pg_collection)

    summary_key = f"megatron/{nimble_config.mode}/{exact_reason}/{transport.size}"
    if transport.rank == 0 and is_first_in_job(summary_key):
        print(f"nimble-moe: {summary}", flush=True)  # not logged, since most programs hide INFO
    return dispatcher


def _dispatcher_class(nimble_config: Config) -> type:
    if nimble_config.observe:
        return ObservingDispatcher
    return DedupDispatcher if nimble_config.mode == "dedup" else ExactDispatcher


def _check_megatron_internals() -> None:
    """Raise NimbleError unless the stock dispatcher still has the methods that are relied on."""
    if getattr(moe_layer, _STOCK_CLASS_NAME, None) is not MoEAlltoAllTokenDispatcher:
        raise _unsupported_release_error(
            f"moe_layer.{_STOCK_CLASS_NAME} is gone, or another plugin has replaced it"
        )
    for name, num_arguments in _DISPATCHER_METHODS.items():
        method = inspect.unwrap(getattr(MoEAlltoAllTokenDispatcher, name, lambda: None))
        parameters = inspect.signature(method).parameters.values()
        num_required = sum(parameter.default is parameter.empty for parameter in parameters)
        if num_required != 1 + num_arguments:  # with self
            raise _unsupported_release_error(f"{name} takes other arguments")
        if name.startswith("token_") and "all_to_all" not in method.__code__.co_names:
            raise _unsupported_release_error(f"{name} no longer calls all_to_all")


def _unsupported_release_error(difference: str) -> NimbleError:
    return NimbleError(
        f"The internals of megatron-core {__version__} have moved: {difference}. Use a release "
        "from 0.16.1 to 0.21, upgrade nimble-moe, or drop --moe-dispatcher nimble."
    )
