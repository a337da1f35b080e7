"""Give each of a token's choices its place in the lists of count_routes, laid end to end."""

import torch
from torch import Tensor

from nimble_kernels.compiler import cdiv, tl, triton
from nimble_kernels.count_routes import (
    LIST_TILE,
    TOKEN_TILE,
    Lists,
    count_hits,
    keys_of,
    load_keys,
    load_ranges,
    memberships,
)


@triton.jit(do_not_specialize=["count"])
def _place_routes(
    expert_ids: tl.tensor, keys: tl.tensor, ranges: tl.tensor, ends: tl.tensor, places: tl.tensor,
    count: tl.tensor,
    K: tl.constexpr, EXPERTS: tl.constexpr, LISTS: tl.constexpr, BLOCKS: tl.constexpr,
    LIST_TILE: tl.constexpr, TOKEN_TILE: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(0).to(tl.int64)
    lists = tl.program_id(1) * LIST_TILE + tl.arange(0, LIST_TILE)
    low, high, distinct = load_ranges(ranges, lists, LISTS)
    level = tl.load(ranges + lists * 4 + 2, mask=lists < LISTS, other=0).to(tl.int64)[None, :]
    first, end = block * count // BLOCKS, (block + 1) * count // BLOCKS
    cell = lists * BLOCKS + block  # it starts where the one before it ends
    taken = tl.load(ends + cell - 1, mask=(lists < LISTS) & (cell > 0), other=0)
    while first < end:
        tokens = first + tl.arange(0, TOKEN_TILE)
        hits = count_hits(expert_ids, keys, tokens, tokens < end, low, high, distinct, K, EXPERTS)
        place = taken[None, :] + tl.cumsum(hits, axis=0) - hits
        for k in tl.static_range(K):
            key = load_keys(expert_ids, keys, tokens * K + k, tokens < end, EXPERTS)[:, None]
            hit = (key >= low) & (key < high)
            tl.store(places + (level * count + tokens[:, None]) * K + k, place, mask=hit)
            place += (hit & ~distinct).to(tl.int32)
        taken += tl.sum(hits, axis=0)
        first += TOKEN_TILE


def place_routes(expert_ids: Tensor, lists: Lists, counts: Tensor) -> Tensor:
    """[3, T, K] int32: each choice's place at each level, or -1.

    Choices that a distinct list holds once share their place.
    """
    size, blocks = counts.shape
    ends = counts.view(-1).cumsum(0, dtype=torch.int32)
    places = counts.new_full((3, *expert_ids.shape), -1)
    _place_routes[(blocks, cdiv(size, LIST_TILE))](
        expert_ids, *lists, ends, places, len(expert_ids),
        K=expert_ids.shape[1], EXPERTS=len(lists.keys), LISTS=size, BLOCKS=blocks,
        LIST_TILE=LIST_TILE, TOKEN_TILE=TOKEN_TILE,
    )  # fmt: skip
    return places


def place_routes_reference(expert_ids: Tensor, lists: Lists, counts: Tensor) -> Tensor:
    keys, order = keys_of(expert_ids, lists).sort(dim=1, stable=True)
    member, takes_place = memberships(keys, lists)
    # Back to the router's order, in which a token's choices stand within one list.
    undo = order.argsort(1).expand_as(member)
    chosen, placed = member.gather(2, undo), takes_place.gather(2, undo)
    places = torch.full_like(member, -1)
    places[placed] = chosen[placed].argsort(stable=True).argsort()
    # A repeat shares the place of the nearest choice before it that took one.
    k = torch.arange(keys.shape[1], device=keys.device)
    leader = (k * takes_place).cummax(2).values
    shared = places.gather(2, order.expand_as(member)).gather(2, leader)
    return torch.where(member >= 0, shared, -1).gather(2, undo).int()
