"""Carries the routing weights, and their gradients, inside the rows.

This saves a collective for the weights. An arena row holds `wire.choices` weights at
`wire.weights_offset`, in the order of its token's slots. Weights are only moved and never added, so
the kernels get them as integers of the same size. The Triton functions here are inlined into
scatter_rows and reduce_rows.
"""

import torch
from torch import Tensor

from nimble_kernels.compiler import tl, triton
from nimble_kernels.row_map import TO_EXPERT, PassTensors
from nimble_kernels.views import as_bytes
from nimble_kernels.windows import load_rows, store_rows

MAX_WEIGHT_BYTES = 8  # no integer holds a wider weight, so those take the torch references


@triton.jit
def scatter_weights(
    weights: tl.tensor,  # [T, K] integers
    item_row: tl.tensor,  # [ROW_BYTES] uint8, read unless the item is a token
    arena: tl.tensor,  # [any, ROW_BYTES] uint8, written
    expert_weights: tl.tensor,  # [R] integers, written
    item_slots: tl.tensor,  # [K + 1] int32
    order: tl.tensor,  # [T, K] int32
    nan_mask: tl.tensor,  # see tags.py
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    CHOICES: tl.constexpr,
    WEIGHTS_OFFSET: tl.constexpr,
    ROW_BYTES: tl.constexpr,
) -> None:
    """Copy one item's weights to its slots."""
    k = tl.arange(0, PADDED_K)
    location = tl.load(item_slots + K).to(tl.int64)
    slot = tl.load(item_slots + k, mask=k < K, other=-1).to(tl.int64)
    if location < 0:
        first_choice = (-1 - location) * K
        choice = tl.load(order + first_choice + k, mask=k < K, other=0)
        weight = tl.load(weights + first_choice + choice)
    else:
        row_weights = (item_row + WEIGHTS_OFFSET).to(weights.dtype)
        weight = tl.load(row_weights + k, mask=k < CHOICES, other=0)
    weight |= nan_mask.to(weight.dtype)
    to_arena = (slot >= 0) & ((slot & 1) == 0)  # not TO_EXPERT
    tl.store(expert_weights + (slot >> 2), weight, mask=(slot >= 0) & ~to_arena)
    copies = (arena + (slot >> 2) * ROW_BYTES + WEIGHTS_OFFSET).to(weights.dtype)
    if CHOICES == K:  # every copy carries all K weights
        mask = to_arena[:, None] & (k < K)[None, :]
        tl.store(copies[:, None] + k[None, :], weight[None, :], mask=mask)
    else:
        tl.store(copies, weight, mask=to_arena)


@triton.jit
def gather_weights(
    weights: tl.tensor,  # [T, K] integers, written if the item is a token
    item_row: tl.tensor,  # [ROW_BYTES] uint8, written otherwise
    arena: tl.tensor,  # [any, ROW_BYTES] uint8
    expert_weights: tl.tensor,  # [R] integers
    item_slots: tl.tensor,  # [K + 1] int32
    order: tl.tensor,  # [T, K] int32
    nan_mask: tl.tensor,  # see tags.py
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    CHOICES: tl.constexpr,
    WEIGHTS_OFFSET: tl.constexpr,
    ROW_BYTES: tl.constexpr,
) -> None:
    """Copy the weight of each slot back into one item. A slot that goes nowhere gives 0."""
    k = tl.arange(0, PADDED_K)
    location = tl.load(item_slots + K).to(tl.int64)
    slot = tl.load(item_slots + k, mask=k < K, other=-1).to(tl.int64)
    to_expert = (slot >= 0) & ((slot & 1) != 0)  # TO_EXPERT
    row = tl.where(slot >= 0, slot >> 2, -2 - slot)
    in_arena = (arena + row * ROW_BYTES + WEIGHTS_OFFSET).to(weights.dtype) + k % CHOICES
    weight = tl.load(tl.where(to_expert, expert_weights + row, in_arena), mask=slot != -1, other=0)
    weight |= nan_mask.to(weight.dtype)
    if location < 0:
        first_choice = (-1 - location) * K
        token_weights = weights + first_choice
        tl.store(token_weights + tl.load(order + first_choice + k, mask=k < K), weight, mask=k < K)
    else:
        row_weights = (item_row + WEIGHTS_OFFSET).to(weights.dtype)
        tl.store(row_weights + k, weight, mask=k < CHOICES)


def scatter_weights_reference(tensors: PassTensors, order: Tensor, items: Tensor) -> None:
    """Do what `scatter_weights` does, for `items` [N, K + 1] int64 from `RowMap.slots`."""
    token_weights, arena_weights, expert_weights = weights_as_bytes(tensors)
    slots, location = items[:, :-1], items[:, -1]
    shape = arena_weights.shape[1:]
    columns = slice(tensors.wire.weights_offset, tensors.wire.weights_offset + shape.numel())
    arrived = load_rows(tensors.arena, tensors.windows, location.clamp(min=0), columns)
    weight = arrived.unflatten(1, shape).expand(-1, slots.shape[1], -1).clone()
    token = -1 - location[location < 0]
    weight[location < 0] = token_weights[token[:, None], order[token]]

    to_expert = ((slots >= 0) & (slots & TO_EXPERT != 0)).nonzero(as_tuple=True)
    to_arena = ((slots >= 0) & (slots & TO_EXPERT == 0)).nonzero(as_tuple=True)
    expert_weights[slots[to_expert] >> 2] = weight[to_expert]
    if tensors.wire.choices > 1:  # every copy carries all K weights
        arena_weights[slots[to_arena] >> 2] = weight[to_arena[0]]
    else:
        arena_weights[slots[to_arena] >> 2] = weight[to_arena][:, None]


def gather_weights_reference(tensors: PassTensors, order: Tensor, items: Tensor) -> None:
    """Do what `gather_weights` does, for `items` [N, K + 1] int64 from `RowMap.slots`."""
    token_weights, arena_weights, expert_weights = weights_as_bytes(tensors)
    wire = tensors.wire
    slots, location = items[:, :-1], items[:, -1]
    row = torch.where(slots >= 0, slots >> 2, -2 - slots)
    to_expert = (slots >= 0) & (slots & TO_EXPERT != 0)
    to_arena = (slots != -1) & ~to_expert
    weight = arena_weights.new_zeros(*slots.shape, token_weights.shape[2])
    weight[to_expert] = expert_weights[row[to_expert]]
    weight[to_arena] = arena_weights[row[to_arena], to_arena.nonzero()[:, 1] % wire.choices]

    is_token = location < 0
    token = -1 - location[is_token]
    token_weights[token[:, None], order[token]] = weight[is_token]
    returned = weight[~is_token, : wire.choices]
    store_rows(tensors.arena, tensors.windows, location[~is_token], wire.weights_offset, returned)


def weights_as_bytes(tensors: PassTensors) -> tuple[Tensor, Tensor, Tensor]:
    """View the weights of a pass that carries them as uint8, with one weight's bytes last.

    Returns:
        The tokens' weights [T, K, bytes], the arena's [rows, choices, bytes] and the experts'
        [R, bytes].
    """
    assert tensors.weights is not None and tensors.expert_weights is not None
    size = tensors.weights.element_size()
    offset, choices = tensors.wire.weights_offset, tensors.wire.choices
    return (
        as_bytes(tensors.weights).view(*tensors.weights.shape, size),
        tensors.arena[:, offset : offset + choices * size].unflatten(1, (choices, size)),
        as_bytes(tensors.expert_weights).view(-1, size),
    )
