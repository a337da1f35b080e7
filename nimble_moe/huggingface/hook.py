"""Gives each experts module a nimble-moe exchange as transformers shards the model.

transformers exchanges tokens in its class AllToAllEP, under both the "auto" and the "all_to_all"
`ep_implementation`. That class is replaced while an experts module is being set up. So the user's
DistributedConfig, which is saved with the model, never names nimble-moe.
"""

import inspect
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from transformers import __version__, trainer_callback  # noqa: F401  (for `trainer.install`)
from transformers.distributed import expert_parallel
from transformers.distributed.expert_parallel import (
    AllToAllEP,
    EpDispatchExpertsParallel,
    EPImplementationInterface,
    _uses_megamoe,
)

from nimble_moe.config import Config
from nimble_moe.errors import NimbleError
from nimble_moe.group.log_once import is_first_in_job
from nimble_moe.group.registry import context_for, joining_group, transport_for
from nimble_moe.huggingface.dedup import DedupEP
from nimble_moe.huggingface.exact import ExactEP
from nimble_moe.huggingface.lending import LendingEP
from nimble_moe.huggingface.no_effect import EffectCheck
from nimble_moe.huggingface.observe import ObservingEP
from nimble_moe.patching import patch_attribute
from nimble_moe.wandb import trainer

# The methods of AllToAllEP that are relied on, each with the names that its code must still use.
_STOCK_METHODS = {
    "__call__": {"_dispatch_tokens", "experts_forward", "_combine_tokens"},
    "_dispatch_tokens": {"tp_mesh", "all_to_all_single", "all_to_all_single_autograd"},
    "_combine_tokens": {"tp_mesh", "all_to_all_single_autograd"},
}

_active_patches = ExitStack()


def install(config: Config) -> None:
    """Patch transformers, in place of any earlier patch. See `nimble_moe.huggingface.enable`."""
    _check_transformers_internals()
    uninstall()
    effect_check = _active_patches.enter_context(EffectCheck())
    stock_install_forward = EpDispatchExpertsParallel.install_forward

    @wraps(stock_install_forward)
    def install_forward(style: Any, experts: Any, *args: Any, **kwargs: Any) -> Any:
        if _uses_megamoe(experts):  # its kernel exchanges the tokens itself
            return stock_install_forward(style, experts, *args, **kwargs)
        is_auto = kwargs.get("ep_implementation", "auto") == "auto"
        build = partial(_build_exchange, config, effect_check, is_auto)
        implementations = EPImplementationInterface._global_mapping | {"all_to_all": build}
        with (
            patch_attribute(expert_parallel, "AllToAllEP", build),
            patch_attribute(EPImplementationInterface, "_global_mapping", implementations),
        ):
            return stock_install_forward(style, experts, *args, **kwargs)

    patch = patch_attribute(EpDispatchExpertsParallel, "install_forward", install_forward)
    _active_patches.enter_context(patch)


def uninstall() -> None:
    """Remove every patch that `install` has made."""
    _active_patches.close()


def _build_exchange(
    config: Config,
    effect_check: EffectCheck,
    is_auto: bool,
    experts: Any,
    ep_mesh: DeviceMesh,
    tp_mesh: DeviceMesh,
) -> AllToAllEP:
    """Build one layer's exchange from the stock class's arguments. Collective over `ep_mesh`."""
    transport = transport_for(ep_mesh)
    with joining_group(transport, config, "loading an MoE model"):  # the modes' own checks differ
        context = context_for(transport, config)
    exchange = _exchange_class(config)(config, experts, ep_mesh, tp_mesh)
    effect_check.num_layers += 1
    trainer.install()

    remark = ""
    if is_auto and exchange.shares_batch:  # then "auto" takes an all-reduce for the other calls
        remark = ' (only where tokens need a gradient; ep_implementation="all_to_all" covers all)'
    summary_key = f"huggingface/{config.mode}{remark}/{config.observe}/{transport.size}"
    if transport.rank == 0 and is_first_in_job(summary_key):
        summary = context.describe(remark)
        print(f"nimble-moe: {summary}", flush=True)  # not logged, since most programs hide INFO
    return exchange


def _exchange_class(config: Config) -> type:
    if config.observe:
        return ObservingEP
    if config.spare_experts:
        return LendingEP
    return DedupEP if config.mode == "dedup" else ExactEP


def _check_transformers_internals() -> None:
    """Raise NimbleError unless the stock exchange still works in the way that is relied on."""
    registered = EPImplementationInterface().get("all_to_all")
    if not (registered is expert_parallel.AllToAllEP is AllToAllEP):
        raise _unsupported_release_error("another plugin has replaced AllToAllEP")
    for name, used_names in _STOCK_METHODS.items():
        method = inspect.unwrap(vars(AllToAllEP).get(name, lambda: None))
        if missing := ", ".join(sorted(used_names - set(method.__code__.co_names))):
            raise _unsupported_release_error(f"AllToAllEP.{name} does not use {missing}")


def _unsupported_release_error(difference: str) -> NimbleError:
    return NimbleError(
        f"The internals of transformers {__version__} have moved: {difference}. Use release 5.27, "
        "upgrade nimble-moe, or do not call nimble_moe.huggingface.enable."
    )
