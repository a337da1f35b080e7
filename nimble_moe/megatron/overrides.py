"""Changes a TransformerConfig that asks for the flex or allgather dispatcher to the alltoall one.

nimble-moe's dispatchers stand where alltoall does. The router, the experts and the schedules all
read the dispatcher's type from the config, and behave differently for flex. So the config itself
must change, and not only the class that a layer builds.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from typing import Any

from megatron.core.transformer.transformer_config import TransformerConfig

from nimble_moe.megatron.support import as_flag, why_not_dedup
from nimble_moe.patching import patch_attribute

# How the names of the fields begin that only the flex dispatcher's backends serve.
_FLEX_FIELD_PREFIXES = (
    "moe_enable_deepep",
    "moe_flex_",
    "moe_deepep_",
    "moe_hybridep_",
    "moe_ncclep_",
    "moe_permute_fusion_into_hybridep",
    "moe_dispatch_fwd_dtype",
    "moe_combine_bwd_dtype",
    "moe_expert_rank_capacity_factor",
    "moe_paged_stash",
    "moe_virtual_expert_load_balance",
)


def override_dispatcher(config: Any) -> list[str]:
    """Set the dispatcher's type to "alltoall", and the settings of flex to their defaults.

    Args:
        config: A TransformerConfig, which is changed in place.

    Returns:
        The settings that were overridden, written as flags, such as "--moe-enable-deepep".
    """
    new_values = {"moe_token_dispatcher_type": "alltoall"} | {
        field.name: field.default
        for field in fields(TransformerConfig)
        if field.name.startswith(_FLEX_FIELD_PREFIXES)
    }
    overridden = []
    for name, new_value in new_values.items():
        value = getattr(config, name)
        if value not in (new_value, None):
            overridden.append(as_flag(name) if value is True else f"{as_flag(name)} {value}")
            setattr(config, name, new_value)
    return overridden


@contextmanager
def allowing_preprocess_graphs(config: Any) -> Iterator[None]:
    """Let Megatron's checks accept a CUDA graph of moe_preprocess with fp8 padding or a capacity.

    They refuse that for alltoall, whose preprocessing then syncs with the host. Dedup mode's never
    does, and `support.check_stock_preprocess` still refuses it for exact mode.

    Args:
        config: The TransformerConfig whose `__post_init__` runs inside the `with` block.
    """
    with ExitStack() as patches:
        if config.moe_router_padding_for_fp8:  # the check knows only this older name of the field
            config.moe_router_padding_for_quantization = True
            patches.enter_context(patch_attribute(config, "moe_router_padding_for_fp8", False))
        # Other checks read the capacity, so it cannot be hidden. But flex is exempt from this one.
        has_capacity = config.moe_expert_capacity_factor is not None
        needs_alltoall = config.moe_shared_expert_overlap or why_not_dedup(config)
        if has_capacity and config.cuda_graph_impl != "none" and not needs_alltoall:
            patches.enter_context(patch_attribute(config, "moe_token_dispatcher_type", "flex"))
        yield
