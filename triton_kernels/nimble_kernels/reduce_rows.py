"""The transpose of scatter_rows: each item becomes the sum of its slots.

One program owns each sum. It adds from left to right in fp32 (fp64 for fp64), and rounds each
partial sum and the total. There are no atomics and no fused multiply-adds, so the bits never vary.
"""

import torch
from torch import Tensor

from nimble_kernels.compiler import cdiv, next_power_of_2, tl, triton
from nimble_kernels.row_map import NEW_SUM, TO_EXPERT, RowMap, Rows, Step
from nimble_kernels.scatter_rows import Launch, weights_as_bytes
from nimble_kernels.tables import as_bytes, as_integers, only_if, rows_in_cache

SUM_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which rows are weighted and added. Integers are added as they are."""
    return torch.float32 if dtype.is_floating_point and dtype != torch.float64 else dtype


@triton.jit
def _return_weights(
    weights: tl.tensor,
    arena: tl.tensor,
    expert_weights: tl.tensor,
    mine: tl.tensor,
    order: tl.tensor,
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
    if own < 0:
        first = (-1 - own) * K
        tl.store(weights + first + tl.load(order + first + k, mask=k < K), weight, mask=k < K)
    else:
        out = (arena + own * ROW_BYTES + WEIGHTS_AT).to(weights.dtype)
        tl.store(out + k, weight, mask=k < CHOICES)


@triton.jit(do_not_specialize=["first_item"])
def _reduce_rows(
    first_item: tl.tensor,
    tokens: tl.tensor,
    arena: tl.tensor,
    expert_rows: tl.tensor,
    weights: tl.tensor,
    expert_weights: tl.tensor,
    slots: tl.tensor,
    order: tl.tensor,
    scales: tl.tensor,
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
    mine = slots + (first_item + tl.program_id(0) // tiles).to(tl.int64) * (K + 1)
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
    total += part.to(narrow).to(wide)
    own = tl.load(mine + K).to(tl.int64)
    target = tl.where(own < 0, tokens + (-1 - own) * H, numbers + own * pitch)
    tl.store(target + columns, total.to(narrow), mask=columns < H)
    if weights is not None:  # noqa: SIM102 (the first condition is known when it compiles)
        if tile == 0:
            _return_weights(
                weights,
                arena,
                expert_weights,
                mine,
                order,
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
    tokens, arena, expert_rows, wire, weights, expert_weights = rows
    if tokens.dtype not in SUM_DTYPES or (weights is not None and weights.element_size() > 8):
        return reduce_rows_reference(rows, row_map, scales)
    if weights is not None and expert_weights is not None:
        weights, expert_weights = as_integers(weights), as_integers(expert_weights)
    top_k, hidden = row_map.order.shape[1], tokens.shape[1]
    tile = min(next_power_of_2(hidden), 1024)
    shapes = *wire[2:], top_k, next_power_of_2(top_k), hidden, tile
    fixed = tokens, arena, expert_rows, weights, expert_weights, *row_map, scales, *shapes

    def launch(step: Step) -> None:
        _reduce_rows[step[1] * cdiv(hidden, tile),](step[0], *fixed, enable_fp_fusion=False)

    return launch


def reduce_rows_reference(rows: Rows, row_map: RowMap, scales: Tensor | None) -> Launch:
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
            tokens[-1 - own[own < 0]], payload[own[own >= 0]] = total[own < 0], total[own >= 0]
        if rows.weights is not None:
            _return_weights_reference(rows, row_map.order, items)

    return launch


def _return_weights_reference(rows: Rows, order: Tensor, items: Tensor) -> None:
    weights, carried, expert_weights = weights_as_bytes(rows)
    own, slots = items[:, -1], items[:, :-1]
    at, here = torch.where(slots >= 0, slots >> 2, -2 - slots), (slots >= 0) & (slots & 1 != 0)
    held, onward = carried.new_zeros(*slots.shape, weights.shape[2]), (slots != -1) & ~here
    held[here] = expert_weights[at[here]]
    held[onward] = carried[at[onward], onward.nonzero()[:, 1] % rows.wire.choices]
    token = -1 - own[own < 0]
    weights[token[:, None], order[token]] = held[own < 0]
    carried[own[own >= 0]] = held[own >= 0, : rows.wire.choices]
