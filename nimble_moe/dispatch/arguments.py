"""Checks one rank's arguments, and lists the facts on which all ranks must agree."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nimble_kernels.fp8 import FP8_DTYPES
from nimble_kernels.reduce_rows import can_sum
from nimble_kernels.row_map import MOST_ROWS
from nimble_moe.errors import NimbleError
from nimble_moe.transport.tensor_forms import check_dense

_ID_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Signature(NamedTuple):
    """All of a dispatch's arguments that the ranks must agree on."""

    hidden: int
    top_k: int
    dtype: torch.dtype
    weight_dtype: torch.dtype
    # A rank that sat out the backward pass would hang the others.
    tokens_need_grad: bool
    weights_need_grad: bool

    def facts(self) -> dict[str, str]:
        names = "the hidden size", "top-k", "the dtype of tokens", "the dtype of weights"
        grads = "whether tokens need a gradient", "whether weights need a gradient"
        return dict(zip(names + grads, map(str, self), strict=True))


def check_num_experts(num_experts: object, ranks: int) -> None:
    if not isinstance(num_experts, int | np.integer) or num_experts < 1 or num_experts % ranks:
        raise NimbleError(
            f"num_experts is {num_experts!r}, which {ranks} ranks cannot share equally. "
            f"Use a positive multiple of {ranks}."
        )


def check_dispatch(
    tokens: Tensor, expert_ids: Tensor, weights: Tensor, fp8: bool, grad_enabled: bool
) -> Signature:
    """Raises NimbleError unless this rank's arguments fit each other."""
    count, hidden = check_matrix(tokens, "tokens", "[T, H]")
    shape, device = check_matrix(expert_ids, "expert_ids", "[T, K]"), tokens.device
    if check_matrix(weights, "weights", "[T, K]") != shape or shape[0] != count:
        raise NimbleError(
            f"The shapes are tokens {list(tokens.shape)}, expert_ids {list(shape)}, weights "
            f"{list(weights.shape)}. They must be [T, H], [T, K] and [T, K]."
        )
    for name, tensor in ("expert_ids", expert_ids), ("weights", weights):
        if tensor.device != device:
            raise NimbleError(f"{name} is on {tensor.device}. Move it to {device}.")
    if expert_ids.dtype not in _ID_DTYPES:
        raise NimbleError(f"expert_ids is {expert_ids.dtype}. Use an integer dtype, such as int64.")
    if fp8 and tokens.dtype not in FP8_DTYPES:
        raise NimbleError(f"Config.fp8 takes bf16, fp16 or fp32, not {tokens.dtype}. Turn it off.")
    if count * shape[1] >= MOST_ROWS:
        raise NimbleError(
            f"expert_ids holds {count * shape[1]} choices, and a rank may have fewer than "
            f"{MOST_ROWS}. Dispatch fewer tokens at once."
        )
    needs = tokens.requires_grad and grad_enabled, weights.requires_grad and grad_enabled
    return Signature(hidden, shape[1], tokens.dtype, weights.dtype, *needs)


def check_combine(
    rows: Tensor, count: int, device: torch.device, weights: Tensor | None
) -> dict[str, str]:
    """The facts of a combine, if `rows` fit a dispatch that brought `count` rows to `device`."""
    given, hidden = check_matrix(rows, "rows", "[R, H]")
    if given != count or rows.device != device:
        raise NimbleError(
            f"combine got {given} rows on {rows.device}, but dispatch brought {count} on "
            f"{device}. Pass one row for each of routed.tokens, without padding."
        )
    if not can_sum(rows.dtype):
        raise NimbleError(f"rows are {rows.dtype}, which cannot be added. Cast them first.")
    if weights is not None and not (rows.is_floating_point() and weights.shape == (count,)):
        raise NimbleError("weighted=True needs floating-point rows and one weight for each.")
    return {
        "the hidden size": str(hidden),
        "the dtype of rows": str(rows.dtype),
        "weighted": str(weights is not None),
        "whether rows need a gradient": str(rows.requires_grad and torch.is_grad_enabled()),
    }


def check_matrix(tensor: object, name: str, wanted: str) -> torch.Size:
    if not isinstance(tensor, Tensor):
        raise NimbleError(f"{name} is a {type(tensor).__name__}. Pass a tensor {wanted}.")
    check_dense(tensor, name)
    if len(shape := tensor.shape) != 2 or shape[1] == 0:
        raise NimbleError(f"{name} has shape {list(shape)}. Reshape it to {wanted}.")
    return shape
