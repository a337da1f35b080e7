"""Which of Megatron's settings are refused, and which dedup mode leaves to exact mode."""

from typing import Any

from nimble_moe.errors import NimbleError

_NEED_STOCKS_ROWS = {
    "moe_pad_expert_input_to_capacity": "fixes the rows that each rank sends",
    "batch_invariant_mode": "fixes Megatron's own order of sums",
    "moe_ep_invariant_combine": "fixes Megatron's own order of sums",
    "moe_training_matches_inference": "fixes Megatron's own order of sums",
}


def check_dispatcher_type(kind: str) -> None:
    if kind != "alltoall":
        raise NimbleError(
            f"The {kind} dispatcher conflicts with nimble-moe, which takes the place of alltoall. "
            "Set --moe-token-dispatcher-type alltoall."
        )


def check_supported(config: Any) -> None:
    """Refuse a TransformerConfig under which nimble-moe cannot work, or would not be called."""
    check_dispatcher_type(config.moe_token_dispatcher_type)
    if getattr(config, "moe_megakernel_backend", None):
        raise NimbleError("A megakernel does its own dispatch. Drop --moe-megakernel-backend.")
    flag, graphed = _graphed(config)
    if graphed & {"full", "full_iteration", "moe"}:
        raise NimbleError(
            "A CUDA graph of a whole MoE layer cannot hold a dispatch that is planned anew each "
            f"step. Use {flag} attn moe_router moe_preprocess, or --cuda-graph-impl none."
        )


def why_not_dedup(config: Any) -> str:
    """The setting that dedup mode cannot serve, and why. Empty if there is none."""
    for name, reason in _NEED_STOCKS_ROWS.items():
        if getattr(config, name, False):
            return f"--{name.replace('_', '-')} {reason}"
    flag, graphed = _graphed(config)
    if partial := sorted(graphed & {"moe_router", "moe_preprocess"}):
        return f"{flag} {' '.join(partial)} captures parts of Megatron's own dispatcher"
    return ""


def _graphed(config: Any) -> tuple[str, set[str]]:
    """The flag that lists what CUDA graphs capture, which was renamed, and the parts captured."""
    name = "cuda_graph_modules" if hasattr(config, "cuda_graph_modules") else "cuda_graph_scope"
    flag, parts = f"--{name.replace('_', '-')}", getattr(config, name)
    if config.cuda_graph_impl == "none":
        return flag, set()
    if config.cuda_graph_impl == "full_iteration" or not parts:
        return flag, {"full"}
    listed = parts if isinstance(parts, list) else [parts]
    return flag, {str(getattr(part, "name", part)) for part in listed}
