"""Copies each item to its slots: the kernel of a dispatch, and of a combine's backward pass.

The same kernel packs tokens into send buffers, forwards rows that have arrived, and delivers rows
to the experts. One program reads one item once and writes all of its copies. In a forward dispatch
the program first fills the item's slots, so that a step of the exchange costs one launch.

row_map.py explains items and slots.
"""

import torch
from torch import Tensor

from nimble_kernels.compiler import next_power_of_2, tl, triton
from nimble_kernels.count_routes import token_stride
from nimble_kernels.device_helpers import only_if
from nimble_kernels.fill_slots import (
    SlotInputs,
    fill_item_slots,
    fill_slots_reference,
    find_segment,
    segments_offset,
)
from nimble_kernels.fp8 import quantise, restore, scatter_fp8_payload
from nimble_kernels.routing_weights import (
    MAX_WEIGHT_BYTES,
    scatter_weights,
    scatter_weights_reference,
)
from nimble_kernels.row_map import TO_EXPERT, ItemRange, Launch, PassTensors, RowMap
from nimble_kernels.tags import check_stamps, scatter_tag, scatter_tags_reference
from nimble_kernels.views import as_bytes, as_integers, as_words, rows_in_cache
from nimble_kernels.windows import (
    is_padding,
    load_rows,
    row_pointer,
    shuffle_item,
    window_arguments,
)

_MAX_TILE = 2048  # the words that a program copies at a time
# The kernel's arguments from `expert_ids` to `SEGMENT_WIDTH`, for a pass that fills no slots.
_NO_SLOT_INPUTS = (None,) * 6 + (0,) * 7


@triton.jit
def _scatter_payload(
    tokens: tl.tensor,  # [T, WIDTH] int32 or int8
    item_row: tl.tensor,  # [ROW_BYTES] uint8, read unless the item is a token
    arena: tl.tensor,  # [any, ROW_BYTES] uint8, written
    expert_rows: tl.tensor,  # [R, WIDTH], in the dtype of `tokens`, written
    item_slots: tl.tensor,  # [K + 1] int32
    nan_mask: tl.tensor,  # see tags.py
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Copy one item's payload to its slots, bit for bit."""
    arena = arena.to(tokens.dtype)
    arena_stride: tl.constexpr = ROW_BYTES * 8 // tokens.dtype.element_ty.primitive_bitwidth
    location = tl.load(item_slots + K).to(tl.int64)
    source = tl.where(location < 0, tokens + (-1 - location) * WIDTH, item_row.to(tokens.dtype))
    for first in range(0, WIDTH, TILE):
        columns = first + tl.arange(0, TILE)
        words = tl.load(source + columns, mask=columns < WIDTH)
        words |= nan_mask.to(words.dtype)
        for k in range(K):
            slot = tl.load(item_slots + k).to(tl.int64)
            row = slot >> 2
            to_expert = (slot & 1) != 0  # TO_EXPERT
            target = tl.where(to_expert, expert_rows + row * WIDTH, arena + row * arena_stride)
            tl.store(target + columns, words, mask=only_if(slot >= 0, columns < WIDTH))


@triton.jit(
    do_not_specialize=[
        "first_item",
        "first_segment",
        "end_segment",
        "item_stride",
        "tag",
        "num_tokens",
        "stride",
    ]
)
def _scatter_rows(
    # The step. Only these arguments change between the launches of a pass.
    first_item: tl.tensor,
    first_segment: tl.tensor,
    end_segment: tl.tensor,
    item_stride: tl.tensor,  # for shuffle_item
    # PassTensors and RowMap.
    tag: tl.tensor,
    pointers: tl.tensor,  # [NUM_WINDOWS] int64, or None
    stamps: tl.tensor,  # [NUM_WINDOWS] int32, or None
    NUM_WINDOWS: tl.constexpr,
    tokens: tl.tensor,  # [T, WIDTH] int32 or int8; with fp8, in their real dtype
    arena: tl.tensor,  # [any, ROW_BYTES] uint8, read and written
    expert_rows: tl.tensor,  # [R, WIDTH], in the dtype of `tokens`, written
    weights: tl.tensor,  # [T, K] integers, or None
    expert_weights: tl.tensor,  # [R] integers, written, or None
    slots: tl.tensor,  # [items, K + 1] int32, written in a forward dispatch
    order: tl.tensor,  # [T, K] int32, written in a forward dispatch
    # SlotInputs. Outside a forward dispatch, the tensors are None.
    expert_ids: tl.tensor,  # [T, K] int64
    keys: tl.tensor,  # [E] int32
    places: tl.tensor,  # [3, T, K] int32
    rows_before: tl.tensor,  # [lists, NUM_BLOCKS] int32
    gpus: tl.tensor,  # [NUM_RANKS, 3] int32
    table: tl.tensor,  # [any] int32
    num_tokens: tl.tensor,
    stride: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    NUM_RANKS: tl.constexpr,
    NUM_BLOCKS: tl.constexpr,
    SEGMENTS_OFFSET: tl.constexpr,
    SEGMENT_WIDTH: tl.constexpr,
    # WireFormat.
    ROUTES_OFFSET: tl.constexpr,  # also the offset of the tag
    WEIGHTS_OFFSET: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    CHOICES: tl.constexpr,
    # Sizes.
    K: tl.constexpr,
    PADDED_K: tl.constexpr,  # K, rounded up to a power of two
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    FP8_MAX_VALUE: tl.constexpr,  # the largest value of the tokens' dtype, or 0 without fp8
) -> None:
    """Copy one item to its slots. The grid is (items of this step,)."""
    item = first_item + tl.program_id(0)
    if pointers is not None:
        item = first_item + shuffle_item(tl.program_id(0), item_stride, tl.num_programs(0))
    if table is not None:
        fill_item_slots(
            item,
            find_segment(table + SEGMENTS_OFFSET, first_segment, end_segment, item, SEGMENT_WIDTH),
            expert_ids,
            keys,
            places,
            rows_before,
            gpus,
            table,
            num_tokens,
            stride,
            arena,
            pointers,
            slots,
            order,
            K,
            PADDED_K,
            CHOICES,
            ROUTES_OFFSET,
            ROW_BYTES,
            NUM_EXPERTS,
            NUM_RANKS,
            NUM_BLOCKS,
        )
        tl.debug_barrier()  # a few threads have written the slots, and all threads read them
    item_slots = slots + item.to(tl.int64) * (K + 1)
    if pointers is not None:  # noqa: SIM102 (decided at compile time, unlike the next test)
        if is_padding(item_slots, K, PADDED_K):
            return

    item_row = row_pointer(arena, pointers, tl.load(item_slots + K).to(tl.int64), ROW_BYTES)
    nan_mask = tag * 0
    if stamps is not None:
        nan_mask = check_stamps(stamps, tag, NUM_WINDOWS)
    if table is None:
        nan_mask = scatter_tag(
            tag, item_row, arena, item_slots, nan_mask, K, PADDED_K, ROUTES_OFFSET, ROW_BYTES
        )
    if weights is not None:
        scatter_weights(
            weights,
            item_row,
            arena,
            expert_weights,
            item_slots,
            order,
            nan_mask,
            K,
            PADDED_K,
            CHOICES,
            WEIGHTS_OFFSET,
            ROW_BYTES,
        )
    if FP8_MAX_VALUE > 0:
        scatter_fp8_payload(
            tokens, item_row, arena, expert_rows, item_slots, K, WIDTH, ROW_BYTES, FP8_MAX_VALUE
        )
    else:
        _scatter_payload(
            tokens, item_row, arena, expert_rows, item_slots, nan_mask, K, WIDTH, ROW_BYTES, TILE
        )


def scatter_rows(
    tensors: PassTensors, row_map: RowMap, slot_inputs: SlotInputs | None, fp8: bool
) -> Launch:
    """Prepare the launches of one pass from the tokens to the experts.

    The arguments that all steps share are built once here, to keep each launch cheap for the host.

    Args:
        tensors: The kernel reads `tokens` and `weights`, writes `expert_rows` and `expert_weights`,
            and both reads and writes the arena.
        row_map: The slots. With `slot_inputs`, each launch first fills the slots of its items.
        slot_inputs: Given only in a forward dispatch, whose wire format must have room for routes.
        fp8: Whether the arena holds payloads in fp8.

    Returns:
        A function that copies the items of one step. The step must have at least one item.
    """
    tokens, arena, expert_rows, wire, weights, expert_weights, tag, windows = tensors
    if weights is not None and expert_weights is not None:
        if weights.element_size() > MAX_WEIGHT_BYTES:
            return scatter_rows_reference(tensors, row_map, slot_inputs, fp8)
        weights, expert_weights = as_integers(weights), as_integers(expert_weights)
    if not fp8:
        tokens, expert_rows = as_words(tokens), as_words(expert_rows)
    num_tokens, top_k = row_map.order.shape
    width = tokens.shape[1]
    pass_arguments = (
        tag,
        *window_arguments(windows),
        tokens,
        arena,
        expert_rows,
        weights,
        expert_weights,
        *row_map,
        *(_NO_SLOT_INPUTS if slot_inputs is None else _slot_arguments(slot_inputs, num_tokens)),
        wire.routes_offset,
        wire.weights_offset,
        wire.row_bytes,
        wire.choices,
        top_k,
        next_power_of_2(top_k),
        width,
        min(next_power_of_2(width), _MAX_TILE),
        torch.finfo(tokens.dtype).max if fp8 else 0,
    )

    def launch(step: ItemRange) -> None:
        first_item, num_items, first_segment, end_segment = step
        item_stride = 1 if windows is None else token_stride(num_items)
        _scatter_rows[num_items,](
            first_item, first_segment, end_segment, item_stride, *pass_arguments
        )

    return launch


def _slot_arguments(inputs: SlotInputs, num_tokens: int) -> tuple:
    """Return the kernel's arguments from `expert_ids` to `SEGMENT_WIDTH`."""
    return (
        inputs.expert_ids,
        inputs.keys,
        inputs.places,
        inputs.rows_before,
        inputs.gpus,
        inputs.table,
        num_tokens,
        inputs.stride,
        inputs.keys.shape[0],
        inputs.gpus.shape[0],
        inputs.rows_before.shape[1],
        segments_offset(inputs),
        inputs.segment_width,
    )


def scatter_rows_reference(
    tensors: PassTensors, row_map: RowMap, slot_inputs: SlotInputs | None, fp8: bool
) -> Launch:
    """Do what `scatter_rows` does, in plain torch."""

    def launch(step: ItemRange) -> None:
        if slot_inputs is not None:
            fill_slots_reference(tensors, row_map, slot_inputs, step)
        copy_items_reference(tensors, row_map, step, fp8)
        if slot_inputs is None:
            items = row_map.slots[step.first_item : step.first_item + step.items].long()
            scatter_tags_reference(tensors, items)

    return launch


def copy_items_reference(tensors: PassTensors, row_map: RowMap, step: ItemRange, fp8: bool) -> None:
    """Copy the payloads and weights of one step's items to their slots, which are filled."""
    items = row_map.slots[step.first_item : step.first_item + step.items].long()
    token_bytes = tensors.tokens.shape[1] * tensors.tokens.element_size()
    for batch in items.split(rows_in_cache(token_bytes)):
        _scatter_payloads_reference(tensors, batch, fp8)
        if tensors.weights is not None:
            scatter_weights_reference(tensors, row_map.order, batch)


def _scatter_payloads_reference(tensors: PassTensors, items: Tensor, fp8: bool) -> None:
    """Copy the payloads of `items`, which are [N, K + 1] int64 from `RowMap.slots`."""
    hidden, dtype = tensors.tokens.shape[1], tensors.tokens.dtype
    tokens = as_bytes(tensors.tokens).view(-1, hidden * dtype.itemsize)
    expert_rows = as_bytes(tensors.expert_rows).view(-1, hidden * dtype.itemsize)
    slots, location = items[:, :-1], items[:, -1]
    token = -1 - location[location < 0]
    token_payloads = quantise(tensors.tokens[token]) if fp8 else tokens[token]
    columns = slice(0, token_payloads.shape[1])
    payloads = load_rows(tensors.arena, tensors.windows, location.clamp(min=0), columns)
    payloads[location < 0] = token_payloads
    restored = restore(payloads, hidden, dtype).view(torch.uint8) if fp8 else payloads

    item, k = ((slots >= 0) & (slots & TO_EXPERT == 0)).nonzero(as_tuple=True)
    tensors.arena[slots[item, k] >> 2, columns] = payloads[item]
    item, k = ((slots >= 0) & (slots & TO_EXPERT != 0)).nonzero(as_tuple=True)
    expert_rows[slots[item, k] >> 2] = restored[item]
