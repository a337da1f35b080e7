"""Checks one rank's arguments, and lists the facts about them on which all ranks must agree.

Nothing here communicates. A caller that has a count gather passes any error into it, so that all
ranks raise the error together and none is left waiting.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nimble_kernels.fp8 import FP8_DTYPES
from nimble_kernels.reduce_rows import can_sum
from nimble_kernels.row_map import MAX_SLOT_ROWS
from nimble_moe.config import MAX_SPARE_EXPERTS, Config
from nimble_moe.errors import NimbleError, quoted
from nimble_moe.transport.tensor_forms import check_dense

_ID_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class DispatchInputs(NamedTuple):
    """The tensors that a user passed to a dispatch."""

    tokens: Tensor  # [T, H]
    expert_ids: Tensor  # [T, K]
    weights: Tensor  # [T, K]


class CallSignature(NamedTuple):
    """The properties of a dispatch's inputs that must be the same on all ranks."""

    hidden: int
    top_k: int
    dtype: torch.dtype
    weight_dtype: torch.dtype
    # A rank that skipped the backward pass would hang the others.
    tokens_need_grad: bool
    weights_need_grad: bool

    def facts(self) -> dict[str, str]:
        """Return the fields under the names that an error gives them if the ranks disagree."""
        return {
            "the hidden size": str(self.hidden),
            "top-k": str(self.top_k),
            "the dtype of tokens": str(self.dtype),
            "the dtype of weights": str(self.weight_dtype),
            "whether tokens need a gradient": str(self.tokens_need_grad),
            "whether weights need a gradient": str(self.weights_need_grad),
        }


class Lending(NamedTuple):
    """A layer's terms for lending, which must be the same on all ranks."""

    spare_experts: int = 0
    expert_size: int | None = None  # the parameters of one expert, if they are known

    def facts(self) -> dict[str, str]:
        """Return the fields under the names that an error gives them if the ranks disagree."""
        return {name: str(value) for name, value in self._asdict().items()}


NO_LENDING = Lending()


def check_lending(spare_experts: object, expert_size: object, config: Config) -> Lending:
    """Check a Dispatcher's arguments of these names. None for the first takes the setting.

    Raises:
        NimbleError: on this rank only.
    """
    spare = config.spare_experts if spare_experts is None else spare_experts
    if not isinstance(spare, int | np.integer) or not 0 <= spare <= MAX_SPARE_EXPERTS:
        raise NimbleError(
            f"spare_experts is {quoted(spare)}. Use a whole number from 0 to {MAX_SPARE_EXPERTS}."
        )
    replace(config, spare_experts=int(spare))  # raises in exact mode
    if expert_size is None:
        return Lending(int(spare))
    if not isinstance(expert_size, int | np.integer) or not 0 < expert_size < 1 << 48:
        raise NimbleError(
            f"expert_size is {quoted(expert_size)}. Give the number of parameters of one expert."
        )
    return Lending(int(spare), int(expert_size))


def check_num_experts(num_experts: object, num_ranks: int) -> None:
    """Raise NimbleError unless the experts can be divided equally among the ranks."""
    if not isinstance(num_experts, int | np.integer) or num_experts < 1 or num_experts % num_ranks:
        raise NimbleError(
            f"num_experts is {num_experts!r}, which {num_ranks} ranks cannot share equally. "
            f"Use a positive multiple of {num_ranks}."
        )


def check_dispatch(inputs: DispatchInputs, fp8: bool, grad_enabled: bool) -> CallSignature:
    """Check a dispatch's inputs against each other and against `Config.fp8`.

    Args:
        inputs: what the user passed, which may not even be tensors.
        fp8: whether the tokens are to be quantised for the wire.
        grad_enabled: the user's grad mode, which an autograd function cannot see from inside.

    Returns:
        What the ranks must agree on.

    Raises:
        NimbleError: on this rank only.
    """
    tokens, expert_ids, weights = inputs
    num_tokens, hidden = _check_matrix(tokens, "tokens", "[T, H]")
    ids_shape = _check_matrix(expert_ids, "expert_ids", "[T, K]")
    weights_shape = _check_matrix(weights, "weights", "[T, K]")
    if weights_shape != ids_shape or ids_shape[0] != num_tokens:
        raise NimbleError(
            f"The shapes are tokens {list(tokens.shape)}, expert_ids {list(ids_shape)}, weights "
            f"{list(weights_shape)}. They must be [T, H], [T, K] and [T, K]."
        )
    device = tokens.device
    for name, tensor in ("expert_ids", expert_ids), ("weights", weights):
        if tensor.device != device:
            raise NimbleError(f"{name} is on {tensor.device}. Move it to {device}.")
    if expert_ids.dtype not in _ID_DTYPES:
        raise NimbleError(f"expert_ids is {expert_ids.dtype}. Use an integer dtype, such as int64.")
    if fp8 and tokens.dtype not in FP8_DTYPES:
        raise NimbleError(f"Config.fp8 takes bf16, fp16 or fp32, not {tokens.dtype}. Turn it off.")
    top_k = ids_shape[1]
    if num_tokens * top_k >= MAX_SLOT_ROWS:
        raise NimbleError(
            f"expert_ids holds {num_tokens * top_k} ids, but one rank must have fewer than "
            f"{MAX_SLOT_ROWS}. Dispatch fewer tokens at once."
        )
    tokens_need_grad = tokens.requires_grad and grad_enabled
    weights_need_grad = weights.requires_grad and grad_enabled
    return CallSignature(
        hidden, top_k, tokens.dtype, weights.dtype, tokens_need_grad, weights_need_grad
    )


def check_combine(
    rows: Tensor, num_rows: int, device: torch.device, weights: Tensor | None
) -> dict[str, str]:
    """Check a combine's inputs against the dispatch that it answers.

    Args:
        rows: what the user passed, which should be [num_rows, H].
        num_rows: the rows that the dispatch returned.
        device: the dispatch's.
        weights: [num_rows] if the combine is weighted, and otherwise None.

    Returns:
        The facts that the ranks must agree on, by name.

    Raises:
        NimbleError: on this rank only.
    """
    given_rows, hidden = _check_matrix(rows, "rows", "[R, H]")
    if given_rows != num_rows or rows.device != device:
        raise NimbleError(
            f"combine got {given_rows} rows on {rows.device}, but dispatch returned {num_rows} on "
            f"{device}. Pass one row for each of routed.tokens, without padding."
        )
    if not can_sum(rows.dtype):
        raise NimbleError(f"rows are {rows.dtype}, which cannot be added. Cast them first.")
    if weights is not None and not (rows.is_floating_point() and weights.shape == (num_rows,)):
        raise NimbleError("weighted=True needs floating-point rows and one weight for each row.")
    return {
        "the hidden size": str(hidden),
        "the dtype of rows": str(rows.dtype),
        "weighted": str(weights is not None),
        "whether rows need a gradient": str(rows.requires_grad and torch.is_grad_enabled()),
    }


def check_borrow(weights: object, num_local_experts: int, device: torch.device) -> dict[str, str]:
    """Check the weights of a borrow.

    Args:
        weights: what the user passed, which should be a sequence of ExpertWeight.
        num_local_experts: the experts of one rank, without its spare slots.
        device: the dispatch's.

    Returns:
        The facts that the ranks must agree on, by name.

    Raises:
        NimbleError: on this rank only.
    """
    if not isinstance(weights, Sequence) or not weights:
        raise NimbleError("start_borrow takes a list of at least one weight, such as [w1, w2].")
    facts = {"the number of weights": str(len(weights))}
    for i, weight in enumerate(weights):
        name = f"weight {i}" if len(weights) > 1 else "the weight"
        tensors = list(weight) if isinstance(weight, list | tuple) else [weight]
        for tensor in tensors:
            if not isinstance(tensor, Tensor):
                raise NimbleError(
                    f"borrow got a {type(tensor).__name__} for {name}. Pass a tensor "
                    "[local experts, ...], or a list with a tensor for each local expert."
                )
            check_dense(tensor, name)
            if tensor.device != device:
                raise NimbleError(f"borrow got {name} on {tensor.device}. Move it to {device}.")
        if len({(tensor.shape, tensor.dtype) for tensor in tensors}) > 1:
            raise NimbleError(f"The tensors of {name} differ in shape or dtype. Make them alike.")
        shape = list(weight.shape) if isinstance(weight, Tensor) else [len(tensors)]
        if shape[:1] != [num_local_experts]:
            raise NimbleError(
                f"borrow got {name} with shape {shape}, but its first dimension must be this "
                f"rank's {num_local_experts} local expert(s). Pass only their weights, without the "
                "spare slots."
            )
        one_expert = tensors[0].shape[1:] if isinstance(weight, Tensor) else tensors[0].shape
        facts[f"one expert's part of {name}"] = f"{list(one_expert)} {tensors[0].dtype}"
        facts[f"whether {name} needs a gradient"] = str(any(t.requires_grad for t in tensors))
    return facts


def _check_matrix(tensor: object, name: str, expected_shape: str) -> torch.Size:
    """Return the shape of a dense 2-D tensor that has at least one column, or else raise."""
    if not isinstance(tensor, Tensor):
        raise NimbleError(f"{name} is a {type(tensor).__name__}. Pass a tensor {expected_shape}.")
    check_dense(tensor, name)
    shape = tensor.shape
    if len(shape) != 2 or shape[1] == 0:
        raise NimbleError(f"{name} has shape {list(shape)}. Reshape it to {expected_shape}.")
    return shape
