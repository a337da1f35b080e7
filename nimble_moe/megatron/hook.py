"""Gives each MoELayer a nimble-moe dispatcher as the layer is built.

Megatron cannot register a new type of dispatcher, and its own checks know only its own types. So
the type becomes "alltoall", or stays as it is when only observing, and the class that MoELayer
builds for that type is replaced while the layer's __init__ runs. Parameters and checkpoints are not
touched.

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
from megatron.core.transformer.transformer_config import TransformerConfig

from nimble_moe.config import Config
from nimble_moe.errors import NimbleError
from nimble_moe.group.log_once import is_first_in_job
from nimble_moe.group.registry import context_for, joining_group, transport_for
from nimble_moe.group.traffic_class import check_service_level_on_all_ranks, with_traffic_class
from nimble_moe.megatron import reporting
from nimble_moe.megatron.dedup import DedupDispatcher
from nimble_moe.megatron.exact import ExactDispatcher
from nimble_moe.megatron.lending import lend_experts
from nimble_moe.megatron.observe import OBSERVED_CLASSES
from nimble_moe.megatron.overrides import allowing_preprocess_graphs, override_dispatcher
from nimble_moe.megatron.support import (
    check_lending,
    check_stock_preprocess,
    check_supported,
    why_not_dedup,
)
from nimble_moe.patching import patch_attribute

# The name in moe_layer of the class for each value of --moe-token-dispatcher-type.
_STOCK_CLASS_NAMES = {
    "alltoall": "MoEAlltoAllTokenDispatcher",
    "allgather": "MoEAllGatherTokenDispatcher",
    "flex": "MoEFlexTokenDispatcher",
}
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
    """Patch Megatron, in place of any earlier patch. See `nimble_moe.megatron.enable`."""
    _check_megatron_internals()
    uninstall()
    stock_post_init = TransformerConfig.__post_init__
    stock_init = moe_layer.MoELayer.__init__
    overridden: list[str] = []  # for the start-up line

    def take_over(config: Any) -> None:
        overridden.extend([flag for flag in override_dispatcher(config) if flag not in overridden])

    @wraps(stock_post_init)
    def post_init(config: Any) -> None:
        if nimble_config.observe or not _spreads_experts(config):
            return stock_post_init(config)
        take_over(config)
        with allowing_preprocess_graphs(config):
            return stock_post_init(config)

    @wraps(stock_init)
    def init(layer: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        reporting.install()  # only now is the training loop sure to have been imported
        check_supported(config)
        # The config may be older than the patch, or have been changed since its checks.
        if not nimble_config.observe and _spreads_experts(config):
            take_over(config)
        class_name = _stock_class_name(config.moe_token_dispatcher_type)
        build = partial(
            _build_dispatcher, nimble_config, getattr(moe_layer, class_name), overridden
        )
        built = []

        def build_dispatcher(*args: Any, **kwargs: Any) -> Any:
            built.append(build(*args, **kwargs))
            return built[-1]

        with patch_attribute(moe_layer, class_name, build_dispatcher):
            stock_init(layer, config, *args, **kwargs)
        if built != [layer.token_dispatcher]:
            raise _unsupported_release_error("MoELayer built another dispatcher")
        # A deep copy of the layer gets a copy of this partial, whereas it would share a closure.
        layer.token_dispatcher.layer_name = partial(_layer_name, layer.router, layer.layer_number)
        if nimble_config.spare_experts and isinstance(layer.token_dispatcher, DedupDispatcher):
            lend_experts(layer.experts, layer.token_dispatcher)

    _active_patches.enter_context(patch_attribute(TransformerConfig, "__post_init__", post_init))
    _active_patches.enter_context(patch_attribute(moe_layer.MoELayer, "__init__", init))
    _active_patches.callback(reporting.uninstall)
    if nimble_config.traffic_class >= 0:
        _patch_expert_group_options(nimble_config.traffic_class)


def uninstall() -> None:
    """Remove every patch that `install` has made."""
    _active_patches.close()


def _spreads_experts(config: Any) -> bool:
    """Whether tokens leave their rank. If not, the job keeps the dispatcher that it asked for."""
    return bool(config.num_moe_experts) and config.expert_model_parallel_size > 1


def _stock_class_name(dispatcher_type: str) -> str:
    if dispatcher_type not in _STOCK_CLASS_NAMES:
        raise _unsupported_release_error(f"the dispatcher type {dispatcher_type!r} is unknown")
    return _STOCK_CLASS_NAMES[dispatcher_type]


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


def _build_dispatcher(
    nimble_config: Config,
    stock_class: type,
    overridden: list[str],
    *args: Any,
    config: Any,
    pg_collection: Any,
) -> Any:
    """Build one layer's dispatcher from the stock class's arguments. Collective over its group."""
    transport = transport_for(pg_collection.ep)
    if nimble_config.spare_experts and transport.size > 1 and not nimble_config.observe:
        check_lending(config)
    exact_reason = why_not_dedup(config) if nimble_config.mode == "dedup" else ""
    if exact_reason:
        if nimble_config.fp8:
            raise NimbleError(
                f"fp8 on the wire needs dedup mode, but {exact_reason}. Drop --nimble-fp8."
            )
        nimble_config = replace(nimble_config, mode="exact", spare_experts=0)
    with joining_group(transport, nimble_config, "building a MoELayer"):
        context = context_for(transport, nimble_config)

    if transport.size == 1:
        note = ""
        summary = "off, since no token leaves its rank. Raise --expert-model-parallel-size."
        build: Any = stock_class
    else:
        note = _mode_note(nimble_config, config, exact_reason, overridden)
        summary = context.describe(note)
        build = partial(_dispatcher_class(nimble_config, config), nimble_config)
    dispatcher = build(*args, config=config, pg_collection=pg_collection)

    summary_key = f"megatron/{nimble_config.mode}/{note}/{transport.size}"
    if transport.rank == 0 and is_first_in_job(summary_key):
        print(f"nimble-moe: {summary}", flush=True)  # not logged, since most programs hide INFO
    return dispatcher


def _mode_note(nimble_config: Config, config: Any, exact_reason: str, overridden: list[str]) -> str:
    """What the start-up line says after the mode, which may be nothing."""
    notes = []
    if exact_reason:
        notes.append(f"not dedup: {exact_reason}")
    if overridden:
        notes.append(f"overrides {', '.join(overridden)}")
    if nimble_config.observe and (running := config.moe_token_dispatcher_type) != "alltoall":
        notes.append(f"{running} runs, but savings are counted against alltoall")
    return "".join(f" ({note})" for note in notes)


def _dispatcher_class(nimble_config: Config, config: Any) -> type:
    """The class for a layer whose expert group has several ranks, or NimbleError if none fits."""
    if nimble_config.observe:
        return OBSERVED_CLASSES[config.moe_token_dispatcher_type]
    if config.moe_token_dispatcher_type != "alltoall":
        raise NimbleError(
            "The layer's expert group has several ranks, but its config says that it has one. "
            "Set expert_model_parallel_size to the group's size."
        )
    if nimble_config.mode == "dedup":
        return DedupDispatcher
    check_stock_preprocess(config)
    return ExactDispatcher


def _check_megatron_internals() -> None:
    """Raise NimbleError unless the stock dispatcher still has the methods that are relied on."""
    class_name = _STOCK_CLASS_NAMES["alltoall"]
    if getattr(moe_layer, class_name, None) is not MoEAlltoAllTokenDispatcher:
        raise _unsupported_release_error(
            f"moe_layer.{class_name} is gone, or another plugin has replaced it"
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
