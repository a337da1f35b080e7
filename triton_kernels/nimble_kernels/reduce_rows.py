"""Sums each item's slots into the item: the kernel of a combine, and of a dispatch's backward pass.

It is the transpose of scatter_rows. One program computes one tile of one item's sum. It adds the
slots from first to last in fp32 (fp64 for fp64 rows), and rounds each partial sum and the total to
the rows' dtype. There are no atomics and no fused multiply-adds, so the bits never vary.

row_map.py explains items, slots and partial sums.
"""

import torch
from torch import Tensor

from nimble_kernels.compiler import cdiv, next_power_of_2, tl, triton
from nimble_kernels.count_routes import token_stride
from nimble_kernels.device_helpers import only_if
from nimble_kernels.routing_weights import (
    MAX_WEIGHT_BYTES,
    gather_weights,
    gather_weights_reference,
)
from nimble_kernels.row_map import NEW_SUM, TO_EXPERT, ItemRange, Launch, PassTensors, RowMap
from nimble_kernels.tags import check_slot_tags, check_stamps, reduce_tags_reference, tag_pointer
from nimble_kernels.views import as_bytes, as_integers, rows_in_cache
from nimble_kernels.windows import (
    is_padding,
    row_pointer,
    shuffle_item,
    store_rows,
    window_arguments,
)

SUM_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)  # the kernel adds these
# The reference adds these as they are.
_REFERENCE_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_REFERENCE_DTYPES |= {torch.complex32, torch.complex64, torch.complex128}
_REFERENCE_DTYPES |= {getattr(torch, name) for name in dir(torch) if name.startswith("float8_")}
# torch cannot add these, so the reference adds them as signed integers, which gives the same bits.
_UNSIGNED_DTYPES = (torch.uint16, torch.uint32, torch.uint64)
_MAX_TILE = 1024  # the columns that one program sums


def can_sum(dtype: torch.dtype) -> bool:
    """Return whether rows of `dtype` can be combined. Packed dtypes, such as fp4, cannot."""
    return dtype in SUM_DTYPES or dtype in _UNSIGNED_DTYPES or dtype in _REFERENCE_DTYPES


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which rows are weighted and added: fp32 for floats under 64 bits."""
    return torch.float32 if dtype.is_floating_point and dtype != torch.float64 else dtype


@triton.jit(do_not_specialize=["first_item", "item_stride", "tag"])
def _reduce_rows(
    # The step. Only these arguments change between the launches of a pass.
    first_item: tl.tensor,
    item_stride: tl.tensor,  # for shuffle_item
    # PassTensors, RowMap and the scales.
    tag: tl.tensor,
    pointers: tl.tensor,  # [NUM_WINDOWS] int64, or None
    stamps: tl.tensor,  # [NUM_WINDOWS] int32, or None
    NUM_WINDOWS: tl.constexpr,
    tokens: tl.tensor,  # [T, H], one of SUM_DTYPES, written
    arena: tl.tensor,  # [any, ROW_BYTES] uint8, read and written
    expert_rows: tl.tensor,  # [R, H], in the dtype of `tokens`
    weights: tl.tensor,  # [T, K] integers, written, or None
    expert_weights: tl.tensor,  # [R] integers, or None
    slots: tl.tensor,  # [items, K + 1] int32
    order: tl.tensor,  # [T, K] int32
    scales: tl.tensor,  # [R] fp32 or fp64, or None
    # WireFormat.
    TAG_OFFSET: tl.constexpr,
    WEIGHTS_OFFSET: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    CHOICES: tl.constexpr,
    # Sizes.
    K: tl.constexpr,
    PADDED_K: tl.constexpr,  # K, rounded up to a power of two
    H: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Sum one tile of columns for one item. The grid is (items of this step * tiles,)."""
    num_tiles: tl.constexpr = (H + TILE - 1) // TILE
    row_dtype: tl.constexpr = tokens.dtype.element_ty
    sum_dtype: tl.constexpr = tl.float64 if row_dtype == tl.float64 else tl.float32
    arena_stride: tl.constexpr = ROW_BYTES * 8 // row_dtype.primitive_bitwidth
    index = tl.program_id(0) // num_tiles
    if pointers is not None:
        index = shuffle_item(index, item_stride, tl.num_programs(0) // num_tiles)
    item_slots = slots + (first_item + index).to(tl.int64) * (K + 1)
    if pointers is not None:  # noqa: SIM102 (decided at compile time, unlike the next test)
        if is_padding(item_slots, K, PADDED_K):
            return

    tile = tl.program_id(0) % num_tiles
    arena_values = arena.to(tokens.dtype)
    columns = tile * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], sum_dtype)
    partial_sum = tl.zeros([TILE], sum_dtype)
    for k in tl.static_range(K):  # with masks instead of branches, all loads are in flight at once
        slot = tl.load(item_slots + k).to(tl.int64)
        row = slot >> 2
        to_expert = (slot >= 0) & ((slot & 1) != 0)  # TO_EXPERT
        source = tl.where(to_expert, expert_rows + row * H, arena_values + row * arena_stride)
        term = tl.load(source + columns, mask=only_if(slot >= 0, columns < H), other=0.0)
        term = term.to(sum_dtype)
        if scales is not None:
            term *= tl.load(scales + row, mask=to_expert, other=1.0)
        new_sum = (slot >= 0) & ((slot & 2) != 0)  # NEW_SUM
        total += tl.where(new_sum, partial_sum.to(row_dtype).to(sum_dtype), 0.0)
        partial_sum = tl.where(new_sum, 0.0, partial_sum) + term

    nan_mask = check_slot_tags(tag, arena, item_slots, K, PADDED_K, TAG_OFFSET, ROW_BYTES)
    if stamps is not None:
        nan_mask |= check_stamps(stamps, tag, NUM_WINDOWS)
    total = tl.where(nan_mask == 0, total + partial_sum.to(row_dtype).to(sum_dtype), float("nan"))
    location = tl.load(item_slots + K).to(tl.int64)
    item_row = row_pointer(arena, pointers, location, ROW_BYTES)
    target = tl.where(location < 0, tokens + (-1 - location) * H, item_row.to(tokens.dtype))
    tl.store(target + columns, total.to(row_dtype), mask=columns < H)

    if tile == 0:  # one of the item's programs also writes its tag and weights
        tl.store(tag_pointer(item_row, TAG_OFFSET), tag ^ nan_mask, mask=location >= 0)
        if weights is not None:
            gather_weights(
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


def reduce_rows(tensors: PassTensors, row_map: RowMap, scales: Tensor | None) -> Launch:
    """Prepare the launches of one pass from the experts back to the tokens.

    Args:
        tensors: The kernel reads `expert_rows` and `expert_weights`, writes `tokens` and `weights`,
            and both reads and writes the arena. A choice with no expert gets the weight 0.
        row_map: The slots, as the forward dispatch filled them.
        scales: [R] in `accumulator_dtype(tensors.tokens.dtype)`, or None. Each of the experts' rows
            is multiplied by its scale as it is read.

    Returns:
        A function that sums the items of one step. The step must have at least one item.
    """
    tokens, arena, expert_rows, wire, weights, expert_weights, tag, windows = tensors
    if tokens.dtype not in SUM_DTYPES:
        return reduce_rows_reference(tensors, row_map, scales)
    if weights is not None and expert_weights is not None:
        if weights.element_size() > MAX_WEIGHT_BYTES:
            return reduce_rows_reference(tensors, row_map, scales)
        weights, expert_weights = as_integers(weights), as_integers(expert_weights)
    top_k = row_map.order.shape[1]
    hidden = tokens.shape[1]
    tile = min(next_power_of_2(hidden), _MAX_TILE)
    num_tiles = cdiv(hidden, tile)
    pass_arguments = (
        tag,
        *window_arguments(windows),
        tokens,
        arena,
        expert_rows,
        weights,
        expert_weights,
        *row_map,
        scales,
        wire.routes_offset,
        wire.weights_offset,
        wire.row_bytes,
        wire.choices,
        top_k,
        next_power_of_2(top_k),
        hidden,
        tile,
    )

    def launch(step: ItemRange) -> None:
        first_item, num_items, _, _ = step
        item_stride = 1 if windows is None else token_stride(num_items)
        _reduce_rows[num_items * num_tiles,](
            first_item, item_stride, *pass_arguments, enable_fp_fusion=False
        )

    return launch


def reduce_rows_reference(tensors: PassTensors, row_map: RowMap, scales: Tensor | None) -> Launch:
    """Do what `reduce_rows` does, in plain torch, for every dtype that `can_sum`."""
    if tensors.tokens.dtype in _UNSIGNED_DTYPES:
        tensors = tensors._replace(
            tokens=as_integers(tensors.tokens), expert_rows=as_integers(tensors.expert_rows)
        )
    hidden, dtype = tensors.tokens.shape[1], tensors.tokens.dtype
    tokens = as_bytes(tensors.tokens).view(-1, hidden * dtype.itemsize)
    batch_rows = rows_in_cache(hidden * accumulator_dtype(dtype).itemsize)

    def launch(step: ItemRange) -> None:
        items = row_map.slots[step.first_item : step.first_item + step.items].long()
        for batch in items.split(batch_rows):
            slots, location = batch[:, :-1], batch[:, -1]
            sums = _sum_slots(tensors, slots, scales)
            is_token = location < 0
            tokens[-1 - location[is_token]] = sums[is_token]
            store_rows(tensors.arena, tensors.windows, location[~is_token], 0, sums[~is_token])
        if tensors.weights is not None:
            gather_weights_reference(tensors, row_map.order, items)
        reduce_tags_reference(tensors, items)

    return launch


def _sum_slots(tensors: PassTensors, slots: Tensor, scales: Tensor | None) -> Tensor:
    """Sum the rows in `slots` [N, K] int64, and return the sums as [N, payload bytes] uint8."""
    hidden, row_dtype = tensors.tokens.shape[1], tensors.tokens.dtype
    sum_dtype = accumulator_dtype(row_dtype)
    payloads = tensors.arena[:, : hidden * row_dtype.itemsize]
    total, partial_sum = tensors.tokens.new_zeros(2, len(slots), hidden, dtype=sum_dtype)
    for slot in slots.T:
        new_sum = (slot >= 0) & (slot & NEW_SUM != 0)
        total[new_sum] += partial_sum[new_sum].to(row_dtype).to(sum_dtype)
        partial_sum[new_sum] = 0

        to_expert = (slot >= 0) & (slot & TO_EXPERT != 0)
        row = slot[to_expert] >> 2
        terms = tensors.expert_rows.index_select(0, row).to(sum_dtype)
        partial_sum[to_expert] += terms if scales is None else terms * scales[row, None]

        to_arena = (slot >= 0) & ~to_expert
        terms = payloads[slot[to_arena] >> 2].view(-1).view(row_dtype).view(-1, hidden)
        partial_sum[to_arena] += terms.to(sum_dtype)
    sums = (total + partial_sum.to(row_dtype).to(sum_dtype)).to(row_dtype)
    return as_bytes(sums).view(len(slots), -1)
