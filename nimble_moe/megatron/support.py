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


def check_dispatcher_type(dispatcher_type: str) -> None:
    """Raise NimbleError unless the value of --moe-token-dispatcher-type is "alltoall"."""
    if dispatcher_type != "alltoall":
        raise NimbleError(
            f"The {dispatcher_type} dispatcher conflicts with nimble-moe, which takes the place of "
            "alltoall. Set --moe-token-dispatcher-type alltoall."
        )


def check_supported(config: Any) -> None:
    """Raise NimbleError if nimble-moe cannot work, or is bypassed, under a TransformerConfig."""
    check_dispatcher_type(config.moe_token_dispatcher_type)
    if getattr(config, "moe_megakernel_backend", None):
        raise NimbleError("A megakernel does its own dispatch. Drop --moe-megakernel-backend.")
    if _cuda_graph_scopes(config) & {"full", "full_iteration", "moe"}:
        flag = _as_flag(_cuda_graph_field(config))
        raise NimbleError(
            "A CUDA graph of a whole MoE layer cannot hold a dispatch that is planned anew each "
            f"step. Use {flag} attn moe_router moe_preprocess, or --cuda-graph-impl none."
        )


def why_not_dedup(config: Any) -> str:
    """Name the setting of a TransformerConfig that rules out dedup mode, or return "" if none."""
    for name, reason in _SETTINGS_THAT_NEED_EXACT_MODE.items():
        if getattr(config, name, False):
            return f"{_as_flag(name)} {reason}"
    if scopes := sorted(_cuda_graph_scopes(config) & {"moe_router", "moe_preprocess"}):
        flag = _as_flag(_cuda_graph_field(config))
        return f"{flag} {' '.join(scopes)} captures parts of Megatron's own dispatcher"
    return ""


def _as_flag(field: str) -> str:
    return f"--{field.replace('_', '-')}"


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
