"""Replaces each MoE layer's token dispatcher as the layer is parallelized.

The layer first builds the dispatcher that its config names. So torchtitan's own checks, overrides
and quantization see the config that they expect. Parameters and checkpoints are not touched.
"""

import logging
from contextlib import ExitStack
from functools import cache, wraps
from typing import Any

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook
from torchtitan.distributed import activation_checkpoint, pipeline_parallel
from torchtitan.models.common.moe import RoutedExperts

from nimble_moe.config import Config
from nimble_moe.dispatch.dispatcher import Dispatcher
from nimble_moe.dispatch.spare_slots import parameters_per_expert
from nimble_moe.group.layers import next_layer_name
from nimble_moe.group.registry import context_for, transport_for
from nimble_moe.patching import patch_attribute
from nimble_moe.torchtitan import lending, ops, reporting
from nimble_moe.torchtitan.dispatchers import DedupDispatcher, ExactDispatcher, ObservingDispatcher
from nimble_moe.torchtitan.support import (
    check_internals,
    check_schedule_for_lending,
    check_supported,
)

log = logging.getLogger("nimble_moe")

_active_patches = ExitStack()


def install(config: Config) -> None:
    """Patch torchtitan, in place of any earlier patch. See `nimble_moe.torchtitan.enable`."""
    check_internals()
    uninstall()
    stock_init, stock_parallelize = RoutedExperts.__init__, RoutedExperts.parallelize
    stock_save_ops = activation_checkpoint._get_default_save_ops

    @wraps(stock_init)
    def init(experts: Any, *args: Any, **kwargs: Any) -> None:
        # Every rank builds all layers before the pipeline is split. So all ranks raise here, and
        # layers of different stages get different names.
        stock_init(experts, *args, **kwargs)
        check_supported(experts.token_dispatcher, config.observe)
        experts.nimble_layer_name = next_layer_name()

    @wraps(stock_parallelize)
    def parallelize(experts: Any, parallel_dims: Any) -> None:
        if parallel_dims.ep_enabled and hasattr(experts, "nimble_layer_name"):
            group = parallel_dims.get_mesh("ep").get_group()
            if dist.get_backend(group) != "fake":
                experts.token_dispatcher = _build_dispatcher(experts, group, config)
        stock_parallelize(experts, parallel_dims)

    def get_save_ops() -> set:
        """Selective checkpointing keeps our exchanges' results, as it does for all-to-alls."""
        return stock_save_ops() | ops.FORWARD_OPS | lending.FORWARD_OPS

    # By the first optimizer step, every pipeline stage has parallelized its layers.
    warn_once = cache(lambda: _warn_if_unused(config))
    for patch in (
        patch_attribute(RoutedExperts, "__init__", init),
        patch_attribute(RoutedExperts, "parallelize", parallelize),
        patch_attribute(activation_checkpoint, "_get_default_save_ops", get_save_ops),
        reporting.patch_log(),
        register_optimizer_step_post_hook(lambda *_: warn_once()),
    ):
        _active_patches.enter_context(patch)
    if config.spare_experts and not config.observe:
        stock_get_class = pipeline_parallel.get_schedule_class

        def get_class(name: str) -> type:
            return check_schedule_for_lending(stock_get_class(name))

        patch = patch_attribute(pipeline_parallel, "get_schedule_class", get_class)
        _active_patches.enter_context(patch)


def uninstall() -> None:
    """Remove every patch that `install` has made."""
    _active_patches.close()


def _build_dispatcher(experts: Any, group: dist.ProcessGroup, config: Config) -> Any:
    """Build one layer's token dispatcher, and print the start-up line. Collective over `group`."""
    stock = experts.token_dispatcher
    name = experts.nimble_layer_name
    expert_size = parameters_per_expert(experts.inner_experts, stock.num_experts)
    dispatcher = Dispatcher(stock.num_experts, group, config, name, expert_size=expert_size)
    if _claim_start_up_line(config):
        note = "" if config.observe else f" (in place of {type(stock).__name__})"
        summary = context_for(transport_for(group), config).describe(note)
        print(f"nimble-moe: {summary}", flush=True)  # not logged, since most programs hide INFO
    if config.observe:
        return ObservingDispatcher(stock, dispatcher)
    if config.spare_experts:
        return lending.LendingDispatcher(stock, dispatcher, experts.inner_experts)
    dispatcher_class = DedupDispatcher if config.mode == "dedup" else ExactDispatcher
    return dispatcher_class(stock, dispatcher, stock.num_experts // group.size())


def _warn_if_unused(config: Config) -> None:
    """Warn in place of the start-up line, if no rank has printed that."""
    if _claim_start_up_line(config):
        log.warning(
            "nimble-moe: off, since no MoE layer that was built after torchtitan.enable() sends "
            "tokens to other ranks. Call it before the model is built, and set "
            "--parallelism.expert_parallel_degree above 1."
        )


def _claim_start_up_line(config: Config) -> bool:
    return reporting.is_first_to_say(f"torchtitan/{config.mode}/{config.observe}")
