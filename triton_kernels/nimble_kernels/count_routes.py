"""Count a rank's tokens by where they go, and give each choice its place among those counted.

A rank's tokens make up *lists*: one for each expert, one for ids that are out of range, and one for
each *target*, which is a GPU or a node. Experts are numbered by a *key* under which those of a GPU
and those of a node are neighbours, so every list is a range of keys. A distinct list holds a token
once, however many of its experts are in range.

Lists are counted in blocks of tokens, and block b of T tokens starts at b * T // blocks. An
expert's list takes the tokens in order. A target's list takes token `i * stride % T` as its i-th.
Every block is then a fair sample of the batch, even if each document prefers other experts, so
chunks of blocks load the links alike.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from nimble_kernels.compiler import cdiv, tl, triton

EXPERT, GPU, NODE = range(3)
_LIST_TILE, _TOKEN_TILE = 32, 32


class Lists(NamedTuple):
    keys: Tensor  # [E] int32. An id out of range has the key E, and the id -1 has E + 1.
    ranges: Tensor  # [lists, 4] int32: first key, last key + 1, level, whether it is distinct


@lru_cache(maxsize=256)
def token_stride(tokens: int) -> int:
    """A step that visits each of so many tokens once, and spreads its visits evenly."""
    stride = max(round(tokens * 0.618), 1)
    while math.gcd(stride, max(tokens, 1)) > 1:
        stride += 1
    return stride


@triton.jit
def load_keys(ids: tl.tensor, keys: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    key = tl.load(keys + ids, mask=(ids >= 0) & (ids < EXPERTS), other=EXPERTS)
    return tl.where(ids == -1, EXPERTS + 1, key)


@triton.jit(do_not_specialize=["count", "stride"])
def _count_routes(
    expert_ids: tl.tensor,
    keys: tl.tensor,
    ranges: tl.tensor,
    counts: tl.tensor,
    places: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    K: tl.constexpr,
    EXPERTS: tl.constexpr,
    LISTS: tl.constexpr,
    BLOCKS: tl.constexpr,
    LIST_TILE: tl.constexpr,
    TOKEN_TILE: tl.constexpr,
) -> None:
    expert_tiles: tl.constexpr = (EXPERTS + LIST_TILE) // LIST_TILE
    block, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    of_experts = tile < expert_tiles
    lists = tl.where(of_experts, tile * LIST_TILE, EXPERTS + 1 + (tile - expert_tiles) * LIST_TILE)
    lists += tl.arange(0, LIST_TILE)
    exists = lists < tl.where(of_experts, EXPERTS + 1, LISTS)
    low = tl.load(ranges + lists * 4, mask=exists, other=0)[None, :]
    high = tl.load(ranges + lists * 4 + 1, mask=exists, other=0)[None, :]
    level = tl.load(ranges + lists * 4 + 2, mask=exists, other=0).to(tl.int64)[None, :]
    distinct = (tl.load(ranges + lists * 4 + 3, mask=exists, other=0) != 0)[None, :]
    first, end = block * count // BLOCKS, (block + 1) * count // BLOCKS
    taken = tl.zeros([LIST_TILE], tl.int32)
    while first < end:
        turn = first + tl.arange(0, TOKEN_TILE)
        choices = tl.where(of_experts, turn, turn * stride % count) * K
        hits = tl.zeros([TOKEN_TILE, LIST_TILE], tl.int32)
        for k in range(K):  # unrolled, these loops would spill registers at a large top-k
            ids = tl.load(expert_ids + choices + k, mask=turn < end, other=-1)
            key = load_keys(ids, keys, EXPERTS)[:, None]
            hits += ((key >= low) & (key < high)).to(tl.int32)
        hits = tl.where(distinct, tl.minimum(hits, 1), hits)
        place = taken[None, :] + tl.cumsum(hits, axis=0) - hits
        for k in range(K):
            ids = tl.load(expert_ids + choices + k, mask=turn < end, other=-1)
            key = load_keys(ids, keys, EXPERTS)[:, None]
            hit = (key >= low) & (key < high)
            tl.store(places + level * count * K + choices[:, None] + k, place, mask=hit)
            place += (hit & ~distinct).to(tl.int32)
        taken += tl.sum(hits, axis=0)
        first += TOKEN_TILE
    tl.store(counts + lists * BLOCKS + block, taken, mask=exists)


def count_routes(expert_ids: Tensor, lists: Lists, blocks: int) -> tuple[Tensor, Tensor]:
    """Count the rows of each list.

    Args:
        expert_ids: [T, K] int64.
        lists: the lists to fill.
        blocks: the number of blocks into which the tokens are cut.

    Returns:
        counts: [lists, blocks] int32, the rows that each block adds to each list.
        places: [3, T, K] int32, each choice's place within its block, in the list that it joins at
            each level. Where it joins none, the entry is left unset.
    """
    (count, top_k), experts, size = expert_ids.shape, lists.keys.shape[0], lists.ranges.shape[0]
    counts, places = lists.keys.new_empty((size, blocks)), lists.keys.new_empty((3, count, top_k))
    tiles = cdiv(experts + 1, _LIST_TILE) + cdiv(size - experts - 1, _LIST_TILE)
    tensors, sizes = (expert_ids, *lists, counts, places), (top_k, experts, size, blocks)
    _count_routes[blocks, tiles](
        *tensors, count, token_stride(count), *sizes, _LIST_TILE, _TOKEN_TILE
    )
    return counts, places


def keys_of(expert_ids: Tensor, keys: Tensor) -> Tensor:
    known = (expert_ids >= 0) & (expert_ids < len(keys))
    return torch.where(known, keys[expert_ids * known], len(keys) + (expert_ids == -1))


def block_of(turn: Tensor, count: int, blocks: int) -> Tensor:
    return ((turn.long() + 1) * blocks - 1) // max(count, 1)


def count_routes_reference(expert_ids: Tensor, lists: Lists, blocks: int) -> tuple[Tensor, Tensor]:
    (count, top_k), size, device = expert_ids.shape, len(lists.ranges), expert_ids.device
    low, high, level, distinct = lists.ranges.T
    key = torch.arange(len(lists.keys) + 2, device=device)[:, None]
    covered, covering = ((key >= low) & (key < high)).nonzero(as_tuple=True)
    list_of_key = torch.full((3, len(key)), -1, device=device)
    list_of_key[level[covering], covered] = covering

    turn, k = torch.arange(count, device=device), torch.arange(top_k, device=device)
    counts, places = lists.keys.new_zeros(size * blocks), lists.keys.new_empty(3, count, top_k)
    for each in (EXPERT, GPU, NODE):
        token = turn if each == EXPERT else turn * token_stride(count) % max(count, 1)
        member = list_of_key[each, keys_of(expert_ids[token], lists.keys)]
        # In a distinct list, a choice shares the place of the token's first choice there.
        first = (member[:, :, None] == member[:, None]).byte().argmax(2)
        leader = torch.where(distinct.bool()[member], first, k)
        joins = (member >= 0) & (leader == k)
        cells = (member * blocks + block_of(turn, count, blocks)[:, None])[joins]
        added = cells.bincount(minlength=size * blocks)
        place = torch.zeros_like(member)
        place[joins] = cells.argsort(stable=True).argsort() - (added.cumsum(0) - added)[cells]
        places[each, token] = place.gather(1, leader).int()
        counts += added
    return counts.view(size, blocks), places
