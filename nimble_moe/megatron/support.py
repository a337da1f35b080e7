"""Decides which of Megatron's settings nimble-moe refuses, and which ones need exact mode."""

from typing import Any

from nimble_moe.errors import NimbleError

# Fields of TransformerConfig that depend on the stock dispatcher's rows, each with the reason.
_SETTINGS_THAT_NEED_EXACT_MODE = {
    "moe_pad_expert_input_to_capacity": "fixes the rows that each rank sends",
    "batch_invariant_mode": "fixes Megatron's own order of sums",
    "moe_ep_invariant_combine": "fixes Megatron's own order of sums",
    "moe_training_matches_inference": "fixes Megatron's own order of sums",
}

# Fields of TransformerConfig under which experts cannot be lent, each with the reason.
_QUANTIZES = "keeps scaling state for each expert, which a borrower would lack"
_DELAYS_GRADIENTS = "computes weight gradients after the borrowers' have to be returned"
_OFFLOADS = "expects the same activations of the experts in every step"
_FUSES = "runs all experts in one operation, which has no place for a borrowed one"
_SETTINGS_THAT_RULE_OUT_LENDING = {
    "fp8": _QUANTIZES,
    "fp4": _QUANTIZES,
    "quant_recipe": _QUANTIZES,
    "moe_router_padding_for_quantization": "pads only the local experts' rows",
    "overlap_moe_expert_parallel_comm": "cuts autograd's graph between the experts and the combine",
    "delay_wgrad_compute": _DELAYS_GRADIENTS,
    "overlap_dispatch_backward_with_experts_wgrad": _DELAYS_GRADIENTS,
    "fine_grained_activation_offloading": _OFFLOADS,
    "cpu_offloading": _OFFLOADS,
    "moe_paged_stash": _OFFLOADS,
    "use_transformer_engine_op_fuser": _FUSES,
    "moe_use_grouped_tensor": _FUSES,
}
_IRREGULAR_FLAGS = {
    "fp8": "--fp8-format",
    "fp4": "--fp4-format",
    "quant_recipe": "--te-precision-config-file",
    "cpu_offloading": "--cpu-offloading-num-layers",
}


def check_supported(config: Any) -> None:
    """Raise NimbleError if nimble-moe cannot work, or is bypassed, under a TransformerConfig."""
    if getattr(config, "moe_megakernel_backend", None):
        raise NimbleError("A megakernel does its own dispatch. Drop --moe-megakernel-backend.")
    if _cuda_graph_scopes(config) & {"full", "full_iteration", "moe"}:
        flag = as_flag(_cuda_graph_field(config))
        raise NimbleError(
            "A CUDA graph of a whole MoE layer cannot hold a dispatch that is planned anew each "
            f"step. Use {flag} attn moe_router moe_preprocess, or --cuda-graph-impl none."
        )


def check_lending(config: Any) -> None:
    """Raise NimbleError if experts cannot be lent under a TransformerConfig."""
    obstacles = [
        f"{as_flag(name)} {reason}"
        for name, reason in _SETTINGS_THAT_RULE_OUT_LENDING.items()
        if getattr(config, name, False)
    ]
    if (config.expert_tensor_parallel_size or 1) > 1:
        obstacles.append("with --expert-tensor-parallel-size, each shard would make other loans")
    if obstacle := why_not_dedup(config) or next(iter(obstacles), ""):
        raise NimbleError(
            f"Experts cannot be lent, because {obstacle}. Drop that, or --nimble-spare-experts."
        )


def expert_size(config: Any) -> int:
    """The number of one expert's weights on one rank, under a TransformerConfig."""
    width = getattr(config, "moe_latent_size", None) or config.hidden_size
    shard = config.moe_ffn_hidden_size // (config.expert_tensor_parallel_size or 1)
    return (3 if config.gated_linear_unit else 2) * width * shard


def check_stock_preprocess(config: Any) -> None:
    """Raise NimbleError if a CUDA graph would capture a host sync of the alltoall dispatcher."""
    has_capacity = config.moe_expert_capacity_factor is not None
    syncs = has_capacity or config.moe_router_padding_for_quantization
    if syncs and not config.moe_pad_expert_input_to_capacity and captures_preprocess(config):
        raise NimbleError(
            "Exact mode runs Megatron's own preprocessing, which a CUDA graph cannot capture with "
            "router padding or a capacity factor. Use dedup mode, or leave moe_preprocess out of "
            f"{as_flag(_cuda_graph_field(config))}."
        )


def captures_preprocess(config: Any) -> bool:
    """Whether a CUDA graph captures the dispatcher's `dispatch_preprocess`."""
    return "moe_preprocess" in _cuda_graph_scopes(config)


def why_not_dedup(config: Any) -> str:
    """Name the setting of a TransformerConfig that rules out dedup mode, or return "" if none."""
    for name, reason in _SETTINGS_THAT_NEED_EXACT_MODE.items():
        if getattr(config, name, False):
            return f"{as_flag(name)} {reason}"
    return ""


def as_flag(field: str) -> str:
    """The command-line flag for a field of TransformerConfig."""
    return _IRREGULAR_FLAGS.get(field, f"--{field.replace('_', '-')}")


def _cuda_graph_field(config: Any) -> str:
    """The name of the field that lists what CUDA graphs capture. Newer releases renamed it."""
    return "cuda_graph_modules" if hasattr(config, "cuda_graph_modules") else "cuda_graph_scope"


def _cuda_graph_scopes(config: Any) -> set[str]:
    """The names of the parts of a layer that CUDA graphs capture. "full" is the whole layer."""
    scopes = getattr(config, _cuda_graph_field(config))
    if config.cuda_graph_impl == "none":
        return set()
    if config.cuda_graph_impl == "full_iteration" or not scopes:
        return {"full"}
    if not isinstance(scopes, list):
        scopes = [scopes]
    return {str(getattr(scope, "name", scope)) for scope in scopes}  # an enum or a string
