"""Decides which of torchtitan's token dispatchers and settings are refused."""

import inspect
from typing import Any

import torch
from spmd_types import is_type_checking
from torchtitan import __version__
from torchtitan.models.common.token_dispatcher import (
    AllToAllTokenDispatcher,
    DeepEPTokenDispatcher,
    HybridEPTokenDispatcher,
    MinimalAsyncEPTokenDispatcher,
    TorchAOTokenDispatcher,
)

from nimble_moe.errors import NimbleError

# The methods that RoutedExperts calls on its token dispatcher, with their parameters.
_DISPATCHER_METHODS = {
    "wire_meshes": ["ep_mesh"],
    "dispatch": ["x_TD", "topk_scores_TK", "topk_expert_ids_TK", "num_local_tokens_per_expert_E"],
    "combine": ["routed_output_RD", "metadata", "x_TD"],
}
# These drop no token, and apply the scores after the experts. A subclass might do otherwise.
_REPLACEABLE = (
    AllToAllTokenDispatcher,
    TorchAOTokenDispatcher,
    DeepEPTokenDispatcher,
    HybridEPTokenDispatcher,
)
_UNSPLIT_SCHEDULES = (
    "ScheduleGPipe",
    "Schedule1F1B",
    "ScheduleInterleaved1F1B",
    "ScheduleLoopedBFS",
)


def check_internals() -> None:
    """Raise NimbleError unless a token dispatcher still has the methods that are relied on."""
    for name, parameters in _DISPATCHER_METHODS.items():
        method = getattr(AllToAllTokenDispatcher, name, lambda: None)
        if list(inspect.signature(method).parameters)[1:] != parameters:
            raise NimbleError(
                f"The internals of torchtitan {__version__} have moved: a token dispatcher's "
                f"{name} takes other arguments. Use release 0.3, or upgrade nimble-moe."
            )


def check_supported(stock: Any, observe: bool) -> None:
    """Raise NimbleError if nimble-moe cannot replace, or observe, this token dispatcher."""
    name = type(stock).__name__
    if (
        isinstance(stock, MinimalAsyncEPTokenDispatcher)
        or getattr(stock, "non_blocking_capacity_factor", None)  # HybridEP
        or getattr(stock, "cudagraphable", False)  # DeepEP
    ):
        raise NimbleError(
            f"This {name} is set up for CUDA graphs, which cannot hold a dispatch that is planned "
            'anew each step. Use moe_comm_backend="standard" and --training.disable_cuda_graphs.'
        )
    if not observe and type(stock) not in _REPLACEABLE:
        raise NimbleError(
            f"nimble-moe cannot replace a {name}, since it might lose what that class does. "
            'Use moe_comm_backend="standard", or do not call nimble_moe.torchtitan.enable().'
        )


def refuse_type_checking() -> None:
    """Raise NimbleError inside a forward pass whose SPMD types are being checked."""
    if is_type_checking():
        raise NimbleError(
            "SPMD type checking has no rules for nimble-moe's exchanges. "
            "Drop --debug.spmd_typechecking."
        )


def refuse_compiled_lending() -> None:
    """Raise NimbleError while Dynamo traces a layer that has spare slots."""
    if torch.compiler.is_compiling():
        raise NimbleError(
            "Experts cannot be lent in a block that is compiled as one graph. Leave the model out "
            "of --compile.components, or set spare_experts to 0."
        )


def check_schedule_for_lending(schedule: type) -> type:
    """Return a pipeline's schedule class, unless it splits the backward pass in two."""
    if schedule.__name__ not in _UNSPLIT_SCHEDULES:
        raise NimbleError(
            f"Experts cannot be lent under {schedule.__name__}, which may compute weight gradients "
            "apart from the others. Use 1F1B or Interleaved1F1B, or set spare_experts to 0."
        )
    return schedule
