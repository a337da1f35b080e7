"""The transpose of scatter_rows: each item becomes the sum of its slots.

One program owns each sum. It adds from left to right in fp32 (fp64 for fp64), and rounds each
partial sum and the total. There are no atomics and no fused multiply-adds, so the bits never vary.
"""

from functools import partial

import torch
from torch import Tensor

from nimble_kernels.compiler import cdiv, next_power_of_2, tl, triton
from nimble_kernels.count_routes import token_stride
from nimble_kernels.row_map import NEW_SUM, TO_EXPERT, RowMap, Rows, Step
from nimble_kernels.scatter_rows import Launch, tag_of, tags_of, weights_as_bytes
from nimble_kernels.tables import as_bytes, as_integers, only_if, rows_in_cache
from nimble_kernels.windows import (
    check_stamps,
    interleaved,
    is_unused,
    own_row,
    stamps_differ,
    store_rows,
    window_arguments,
)

SUM_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# torch cannot add these. Signed integers have the same sums, bit for bit.
_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_REFERENCE_ONLY = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_REFERENCE_ONLY |= {torch.complex32, torch.complex64, torch.complex128}
_REFERENCE_ONLY |= {getattr(torch, name) for name in dir(torch) if name.startswith("float8_")}


def can_sum(dtype: torch.dtype) -> bool:
    """False for dtypes that only hold bits, such as packed fp4."""
    return dtype in SUM_DTYPES or dtype in _UNSIGNED or dtype in _REFERENCE_ONLY


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which rows are weighted and added. Integers are added as they are."""
    return torch.float32 if dtype.is_floating_point and dtype != torch.float64 else dtype


@triton.jit
def _check_tags(
    tag: tl.tensor,
    arena: tl.tensor,
    mine: tl.tensor,
    K: tl.constexpr,
    WIDE_K: tl.constexpr,
    TAG_AT: tl.constexpr,
    ROW_BYTES: tl.constexpr,
) -> tl.tensor:
    """All bits set if any of the item's rows has another tag, and otherwise none."""
    k = tl.arange(0, WIDE_K)
    slot = tl.load(mine + k, mask=k < K, other=-1).to(tl.int64)
    arrived = (slot >= 0) & ((slot & 1) == 0)
    found = tl.load(tag_of(arena + (slot >> 2) * ROW_BYTES, TAG_AT), mask=arrived, other=tag)
    return tl.min(tl.where(found == tag, 0, -1))


@triton.jit
def _return_weights(
    weights: tl.tensor,
    held: tl.tensor,
    arena: tl.tensor,
    expert_weights: tl.tensor,
    mine: tl.tensor,
    order: tl.tensor,
    spoilt: tl.tensor,
    K: tl.constexpr,
    WIDE_K: tl.constexpr,
    CHOICES: tl.constexpr,
    WEIGHTS_AT: tl.constexpr,
    ROW_BYTES: tl.constexpr,
) -> None:
    k, own = tl.arange(0, WIDE_K), tl.load(mine + K).to(tl.int64)
    slot = tl.load(mine + k, mask=k < K, other=-1).to(tl.int64)
    here, at = (slot >= 0) & ((slot & 1) != 0), tl.where(slot >= 0, slot >> 2, -2 - slot)
    carried = (arena + at * ROW_BYTES + WEIGHTS_AT).to(weights.dtype) + k % CHOICES
    weight = tl.load(tl.where(here, expert_weights + at, carried), mask=slot != -1, other=0)
    weight |= spoilt.to(weight.dtype)
    if own < 0:
        first = (-1 - own) * K
        tl.store(weights + first + tl.load(order + first + k, mask=k < K), weight, mask=k < K)
    else:
        out = (held + WEIGHTS_AT).to(weights.dtype)
        tl.store(out + k, weight, mask=k < CHOICES)


@triton.jit(do_not_specialize=["first_item", "spread", "tag"])
def _reduce_rows(
    first_item: tl.tensor,
    spread: tl.tensor,
    tag: tl.tensor,
    pointers: tl.tensor,
    stamps: tl.tensor,
    STAMPS: tl.constexpr,
    tokens: tl.tensor,
    arena: tl.tensor,
    expert_rows: tl.tensor,
    weights: tl.tensor,
    expert_weights: tl.tensor,
    slots: tl.tensor,
    order: tl.tensor,
    scales: tl.tensor,
    TAG_AT: tl.constexpr,
    WEIGHTS_AT: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    CHOICES: tl.constexpr,
    K: tl.constexpr,
    WIDE_K: tl.constexpr,
    H: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tiles: tl.constexpr = (H + TILE - 1) // TILE
    narrow: tl.constexpr = tokens.dtype.element_ty
    wide: tl.constexpr = tl.float64 if narrow == tl.float64 else tl.float32
    pitch: tl.constexpr = ROW_BYTES * 8 // narrow.primitive_bitwidth
    turn = tl.program_id(0) // tiles
    if pointers is not None:
        turn = interleaved(turn, spread, tl.num_programs(0) // tiles)
    mine = slots + (first_item + turn).to(tl.int64) * (K + 1)
    if pointers is not None:  # noqa: SIM102 (this is decided while compiling, and the next is not)
        if is_unused(mine, K, WIDE_K):
            return
    tile, numbers = tl.program_id(0) % tiles, arena.to(tokens.dtype)
    columns = tile * TILE + tl.arange(0, TILE)
    total, part = tl.zeros([TILE], wide), tl.zeros([TILE], wide)
    for k in tl.static_range(K):  # masks, not branches, so that all the loads are in flight at once
        slot = tl.load(mine + k).to(tl.int64)
        at, here = slot >> 2, (slot >= 0) & ((slot & 1) != 0)
        source = tl.where(here, expert_rows + at * H, numbers + at * pitch)
        term = tl.load(source + columns, mask=only_if(slot >= 0, columns < H), other=0.0).to(wide)
        if scales is not None:
            term *= tl.load(scales + at, mask=here, other=1.0)
        new_sum = (slot >= 0) & ((slot & 2) != 0)
        total += tl.where(new_sum, part.to(narrow).to(wide), 0.0)
        part = tl.where(new_sum, 0.0, part) + term
    spoilt = _check_tags(tag, arena, mine, K, WIDE_K, TAG_AT, ROW_BYTES)
    if stamps is not None:
        spoilt |= check_stamps(stamps, tag, STAMPS)
    total = tl.where(spoilt == 0, total + part.to(narrow).to(wide), float("nan"))
    own = tl.load(mine + K).to(tl.int64)
    held = own_row(arena, pointers, own, ROW_BYTES)
    target = tl.where(own < 0, tokens + (-1 - own) * H, held.to(tokens.dtype))
    tl.store(target + columns, total.to(narrow), mask=columns < H)
    if tile == 0:
        tl.store(tag_of(held, TAG_AT), tag ^ spoilt, mask=own >= 0)
        if weights is not None:
            _return_weights(
                weights,
                held,
                arena,
                expert_weights,
                mine,
                order,
                spoilt,
                K,
                WIDE_K,
                CHOICES,
                WEIGHTS_AT,
                ROW_BYTES,
            )


def reduce_rows(rows: Rows, row_map: RowMap, scales: Tensor | None) -> Launch:
    """Prepare the sums of one pass.

    Args:
        rows: the experts' tensors to read, the arena, and the tokens and weights to write. A
            choice of no expert gets the weight 0.
        row_map: the slots.
        scales: [R] in the accumulator's dtype. They multiply the experts' rows as those are read.

    Returns:
        A function that sums the items of one step, of which there is at least one.
    """
    tokens, arena, expert_rows, wire, weights, expert_weights, tag, windows = rows
    if tokens.dtype not in SUM_DTYPES or (weights is not None and weights.element_size() > 8):
        return reduce_rows_reference(rows, row_map, scales)
    if weights is not None and expert_weights is not None:
        weights, expert_weights = as_integers(weights), as_integers(expert_weights)
    top_k, hidden = row_map.order.shape[1], tokens.shape[1]
    tile = min(next_power_of_2(hidden), 1024)
    shapes = *wire[1:], top_k, next_power_of_2(top_k), hidden, tile
    tensors = tokens, arena, expert_rows, weights, expert_weights, *row_map, scales
    fixed = tag, *window_arguments(windows), *tensors, *shapes

    def launch(step: Step) -> None:
        spread = 1 if windows is None else token_stride(step[1])
        _reduce_rows[step[1] * cdiv(hidden, tile),](step[0], spread, *fixed, enable_fp_fusion=False)

    return launch


def reduce_rows_reference(rows: Rows, row_map: RowMap, scales: Tensor | None) -> Launch:
    if rows.tokens.dtype in _UNSIGNED:
        tokens, expert_rows = as_integers(rows.tokens), as_integers(rows.expert_rows)
        rows = rows._replace(tokens=tokens, expert_rows=expert_rows)
    hidden, narrow = rows.tokens.shape[1], rows.tokens.dtype
    wide, payload = accumulator(narrow), rows.arena[:, : hidden * narrow.itemsize]
    tokens = as_bytes(rows.tokens).view(-1, payload.shape[1])

    def sums(slots: Tensor) -> Tensor:
        total, part = rows.tokens.new_zeros(2, len(slots), hidden, dtype=wide)
        for slot in slots.T:
            new_sum = (slot >= 0) & (slot & NEW_SUM != 0)
            total[new_sum] += part[new_sum].to(narrow).to(wide)
            part[new_sum] = 0
            here = (slot >= 0) & (slot & TO_EXPERT != 0)
            onward, at = (slot >= 0) & ~here, slot[here] >> 2
            terms = rows.expert_rows.index_select(0, at).to(wide)
            part[here] += terms if scales is None else terms * scales[at, None]
            part[onward] += (
                payload[slot[onward] >> 2].view(-1).view(narrow).view(-1, hidden).to(wide)
            )
        return as_bytes((total + part.to(narrow).to(wide)).to(narrow)).view(len(slots), -1)

    def launch(step: Step) -> None:
        items = row_map.slots[step.first_item : step.first_item + step.items].long()
        for some in items.split(rows_in_cache(hidden * wide.itemsize)):
            own, total = some[:, -1], sums(some[:, :-1])
            tokens[-1 - own[own < 0]] = total[own < 0]
            store_rows(rows.arena, rows.windows, own[own >= 0], 0, total[own >= 0])
        if rows.weights is not None:
            _return_weights_reference(rows, row_map.order, items)
        _check_tags_reference(rows, items)

    return launch


def _check_tags_reference(rows: Rows, items: Tensor) -> None:
    own, slots, tags = items[:, -1], items[:, :-1], tags_of(rows)
    arrived = (slots >= 0) & (slots & TO_EXPERT == 0)
    spoilt = (arrived & (tags[(slots >> 2) * arrived] != rows.tag)).any(1)
    spoilt |= stamps_differ(rows.windows, rows.tag)
    store, wire = partial(store_rows, rows.arena, rows.windows), rows.wire
    store(own[own >= 0], wire.routes_at, torch.where(spoilt[own >= 0], ~rows.tag, rows.tag).int())
    token, forwarded = -1 - own[spoilt & (own < 0)], own[spoilt & (own >= 0)]
    as_bytes(rows.tokens).view(-1, wire.payload)[token] = 0xFF
    store(forwarded, 0, rows.arena.new_full((len(forwarded), wire.payload), 0xFF))
    if rows.weights is not None:
        weights, carried, _ = weights_as_bytes(rows)
        weights[token] = 0xFF
        store(
            forwarded, wire.weights_at, carried.new_full((len(forwarded), *carried.shape[1:]), 0xFF)
        )


def _return_weights_reference(rows: Rows, order: Tensor, items: Tensor) -> None:
    weights, carried, expert_weights = weights_as_bytes(rows)
    own, slots = items[:, -1], items[:, :-1]
    at, here = torch.where(slots >= 0, slots >> 2, -2 - slots), (slots >= 0) & (slots & 1 != 0)
    held, onward = carried.new_zeros(*slots.shape, weights.shape[2]), (slots != -1) & ~here
    held[here] = expert_weights[at[here]]
    held[onward] = carried[at[onward], onward.nonzero()[:, 1] % rows.wire.choices]
    token = -1 - own[own < 0]
    weights[token[:, None], order[token]] = held[own < 0]
    returned = held[own >= 0, : rows.wire.choices]
    store_rows(rows.arena, rows.windows, own[own >= 0], rows.wire.weights_at, returned)
