"""Pack, forward and deliver rows: each item is read once and written to all of its slots.

One program handles one item. In a forward dispatch it first fills the item's slots, so that a step
of the exchange costs one launch.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from nimble_kernels.compiler import next_power_of_2, tl, triton
from nimble_kernels.count_routes import token_stride
from nimble_kernels.fp8 import copy_as_fp8, quantise, restore
from nimble_kernels.link_rows import (
    Links,
    find_segment,
    link_item,
    link_rows_reference,
    segments_at,
)
from nimble_kernels.row_map import TO_EXPERT, RowMap, Rows, Step
from nimble_kernels.tables import (
    as_bytes,
    as_copied,
    as_integers,
    bytes_per_row,
    only_if,
    rows_in_cache,
)
from nimble_kernels.windows import (
    check_stamps,
    interleaved,
    is_unused,
    load_rows,
    own_row,
    stamps_differ,
    window_arguments,
)

Launch = Callable[[Step], None]
_NO_LINKS = (None,) * 6 + (0,) * 7


@triton.jit
def tag_of(row: tl.tensor, AT: tl.constexpr) -> tl.tensor:
    return (row + AT).to(tl.pointer_type(tl.int32))


@triton.jit
def _copy_tag(
    tag: tl.tensor,
    held: tl.tensor,
    arena: tl.tensor,
    mine: tl.tensor,
    spoilt: tl.tensor,
    K: tl.constexpr,
    WIDE_K: tl.constexpr,
    TAG_AT: tl.constexpr,
    ROW_BYTES: tl.constexpr,
) -> tl.tensor:
    """Returns the bits to set in the item's copies: all of them if it has another tag."""
    k, own = tl.arange(0, WIDE_K), tl.load(mine + K).to(tl.int64)
    slot = tl.load(mine + k, mask=k < K, other=-1).to(tl.int64)
    found = tl.load(tag_of(held, TAG_AT), mask=own >= 0, other=tag)
    spoilt, onward = tl.where(found == tag, spoilt, -1), (slot >= 0) & ((slot & 1) == 0)
    tl.store(tag_of(arena + (slot >> 2) * ROW_BYTES, TAG_AT), tag ^ spoilt, mask=onward)
    return spoilt


@triton.jit
def _copy_words(
    tokens: tl.tensor,
    held: tl.tensor,
    arena: tl.tensor,
    expert_rows: tl.tensor,
    mine: tl.tensor,
    spoilt: tl.tensor,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    arena = arena.to(tokens.dtype)
    pitch: tl.constexpr = ROW_BYTES * 8 // tokens.dtype.element_ty.primitive_bitwidth
    own = tl.load(mine + K).to(tl.int64)
    source = tl.where(own < 0, tokens + (-1 - own) * WIDTH, held.to(tokens.dtype))
    for first in range(0, WIDTH, TILE):
        columns = first + tl.arange(0, TILE)
        row = tl.load(source + columns, mask=columns < WIDTH)
        row |= spoilt.to(row.dtype)
        for k in range(K):
            slot = tl.load(mine + k).to(tl.int64)
            at = slot >> 2
            target = tl.where((slot & 1) != 0, expert_rows + at * WIDTH, arena + at * pitch)
            tl.store(target + columns, row, mask=only_if(slot >= 0, columns < WIDTH))


@triton.jit
def _copy_weights(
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
    if own < 0:
        first = (-1 - own) * K
        chosen = tl.load(order + first + k, mask=k < K, other=0)
        weight = tl.load(weights + first + chosen)
    else:
        carried = (held + WEIGHTS_AT).to(weights.dtype)
        weight = tl.load(carried + k, mask=k < CHOICES, other=0)
    weight |= spoilt.to(weight.dtype)
    onward = (slot >= 0) & ((slot & 1) == 0)
    tl.store(expert_weights + (slot >> 2), weight, mask=(slot >= 0) & ~onward)
    copies = (arena + (slot >> 2) * ROW_BYTES + WEIGHTS_AT).to(weights.dtype)
    if CHOICES == K:
        wanted = onward[:, None] & (k < K)[None, :]
        tl.store(copies[:, None] + k[None, :], weight[None, :], mask=wanted)
    else:
        tl.store(copies, weight, mask=onward)


@triton.jit(
    do_not_specialize=[
        "first_item",
        "first_segment",
        "end_segment",
        "spread",
        "tag",
        "count",
        "stride",
    ]
)
def _scatter_rows(
    first_item: tl.tensor,
    first_segment: tl.tensor,
    end_segment: tl.tensor,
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
    expert_ids: tl.tensor,
    keys: tl.tensor,
    places: tl.tensor,
    before: tl.tensor,
    gpus: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCKS: tl.constexpr,
    SEGMENTS_AT: tl.constexpr,
    SEGMENT_WIDTH: tl.constexpr,
    ROUTES_AT: tl.constexpr,
    WEIGHTS_AT: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    CHOICES: tl.constexpr,
    K: tl.constexpr,
    WIDE_K: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    FP8_LARGEST: tl.constexpr,
) -> None:
    item = first_item + tl.program_id(0)
    if pointers is not None:
        item = first_item + interleaved(tl.program_id(0), spread, tl.num_programs(0))
    if table is not None:
        link_item(
            item,
            find_segment(table + SEGMENTS_AT, first_segment, end_segment, item, SEGMENT_WIDTH),
            expert_ids,
            keys,
            places,
            before,
            gpus,
            table,
            count,
            stride,
            arena,
            pointers,
            slots,
            order,
            K,
            WIDE_K,
            CHOICES,
            ROUTES_AT,
            ROW_BYTES,
            EXPERTS,
            RANKS,
            BLOCKS,
        )
        tl.debug_barrier()  # every thread reads the slots that some have written
    mine = slots + item.to(tl.int64) * (K + 1)
    if pointers is not None:  # noqa: SIM102 (this is decided while compiling, and the next is not)
        if is_unused(mine, K, WIDE_K):
            return
    held, spoilt = own_row(arena, pointers, tl.load(mine + K).to(tl.int64), ROW_BYTES), tag * 0
    if stamps is not None:
        spoilt = check_stamps(stamps, tag, STAMPS)
    if table is None:
        spoilt = _copy_tag(tag, held, arena, mine, spoilt, K, WIDE_K, ROUTES_AT, ROW_BYTES)
    if weights is not None:
        _copy_weights(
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
    if FP8_LARGEST > 0:
        copy_as_fp8(tokens, held, arena, expert_rows, mine, K, WIDTH, ROW_BYTES, FP8_LARGEST)
    else:
        _copy_words(tokens, held, arena, expert_rows, mine, spoilt, K, WIDTH, ROW_BYTES, TILE)


def scatter_rows(rows: Rows, row_map: RowMap, links: Links | None, fp8: bool) -> Launch:
    """Prepare the copies of one pass.

    Args:
        rows: the tokens and weights to read, the arena, and the experts' tensors to write.
        row_map: the slots. With `links`, each step fills those of its items first.
        links: given in a forward dispatch, whose wire format must have room for routes.
        fp8: whether the arena holds fp8.

    Returns:
        A function that copies the items of one step, of which there is at least one.
    """
    tokens, arena, expert_rows, wire, weights, expert_weights, tag, windows = rows
    if weights is not None and expert_weights is not None:
        if weights.element_size() > 8:
            return scatter_rows_reference(rows, row_map, links, fp8)
        weights, expert_weights = as_integers(weights), as_integers(expert_weights)
    largest = torch.finfo(tokens.dtype).max if fp8 else 0
    if not fp8:
        tokens, expert_rows = as_copied(tokens), as_copied(expert_rows)
    (count, top_k), width = row_map.order.shape, tokens.shape[1]
    linking: tuple = _NO_LINKS
    if links is not None:
        sizes = links.keys.shape[0], links.gpus.shape[0], links.before.shape[1]
        linking = *links[:6], count, links.stride, *sizes, segments_at(links), links.segment_width
    shapes = top_k, next_power_of_2(top_k), width, min(next_power_of_2(width), 2048), largest
    fixed = (
        tag,
        *window_arguments(windows),
        tokens,
        arena,
        expert_rows,
        weights,
        expert_weights,
        *row_map,
        *linking,
        *wire[1:],
        *shapes,
    )

    def launch(step: Step) -> None:
        spread = 1 if windows is None else token_stride(step[1])
        _scatter_rows[step[1],](step[0], step[2], step[3], spread, *fixed)

    return launch


def scatter_rows_reference(rows: Rows, row_map: RowMap, links: Links | None, fp8: bool) -> Launch:
    def launch(step: Step) -> None:
        if links is not None:
            link_rows_reference(rows, row_map, links, step)
        copy_rows_reference(rows, row_map, step, fp8)
        if links is None:
            _copy_tags_reference(rows, row_map, step)

    return launch


def _copy_tags_reference(rows: Rows, row_map: RowMap, step: Step) -> None:
    items = row_map.slots[step.first_item : step.first_item + step.items].long()
    own, slots, tags, at = items[:, -1:], items[:, :-1], tags_of(rows), rows.wire.routes_at
    found = load_rows(rows.arena, rows.windows, own[:, 0].clamp(min=0), slice(at, at + 4))
    foreign = (own >= 0) & (found.view(torch.int32) != rows.tag)
    spoilt = (slots >= 0) & (foreign | stamps_differ(rows.windows, rows.tag))
    here, onward = (slots >= 0) & (slots & TO_EXPERT != 0), (slots >= 0) & (slots & TO_EXPERT == 0)
    tags[slots[onward] >> 2] = torch.where(spoilt[onward], ~rows.tag, rows.tag).int()
    landed, forwarded = slots[spoilt & here] >> 2, slots[spoilt & onward] >> 2
    as_bytes(rows.expert_rows).view(-1, bytes_per_row(rows.expert_rows))[landed] = 0xFF
    rows.arena[forwarded, : rows.wire.payload] = 0xFF
    if rows.weights is not None:
        _, carried, expert_weights = weights_as_bytes(rows)
        expert_weights[landed], carried[forwarded] = 0xFF, 0xFF


def tags_of(rows: Rows) -> Tensor:
    """A view of each arena row's tag."""
    return rows.arena.view(torch.int32)[:, rows.wire.routes_at // 4]


def copy_rows_reference(rows: Rows, row_map: RowMap, step: Step, fp8: bool) -> None:
    (_, hidden), dtype = rows.tokens.shape, rows.tokens.dtype
    tokens, expert_rows = (
        as_bytes(each).view(-1, hidden * dtype.itemsize) for each in (rows.tokens, rows.expert_rows)
    )
    items = row_map.slots[step.first_item : step.first_item + step.items].long()
    for some in items.split(rows_in_cache(tokens.shape[1])):
        own, slots = some[:, -1], some[:, :-1]
        is_token, token = own < 0, -1 - own[own < 0]
        packed = quantise(rows.tokens[token]) if fp8 else tokens[token]
        arrived = partial(load_rows, rows.arena, rows.windows, own.clamp(min=0))
        payload = arrived(slice(0, packed.shape[1]))
        payload[is_token] = packed
        landing = restore(payload, hidden, dtype).view(torch.uint8) if fp8 else payload
        onward = ((slots >= 0) & (slots & TO_EXPERT == 0)).nonzero(as_tuple=True)
        here = ((slots >= 0) & (slots & TO_EXPERT != 0)).nonzero(as_tuple=True)
        rows.arena[slots[onward] >> 2, : payload.shape[1]] = payload[onward[0]]
        expert_rows[slots[here] >> 2] = landing[here[0]]
        if rows.weights is not None:
            weights, carried, expert_weights = weights_as_bytes(rows)
            at, shape = rows.wire.weights_at, carried.shape[1:]
            held = arrived(slice(at, at + shape.numel())).unflatten(1, shape)
            held = held.expand(-1, slots.shape[1], -1).clone()
            held[is_token] = weights[token[:, None], row_map.order[token]]
            expert_weights[slots[here] >> 2] = held[here]
            all_choices = rows.wire.choices > 1
            carried[slots[onward] >> 2] = held[onward[0]] if all_choices else held[onward][:, None]


def weights_as_bytes(rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the tokens' weights [T, K, bytes], the arena's and the experts' [R, bytes]."""
    assert rows.weights is not None and rows.expert_weights is not None
    size, (*_, at, _, choices) = rows.weights.element_size(), rows.wire
    return (
        as_bytes(rows.weights).view(*rows.weights.shape, size),
        rows.arena[:, at : at + choices * size].unflatten(1, (choices, size)),
        as_bytes(rows.expert_weights).view(-1, size),
    )
