"""Counts a rank's tokens by destination, and numbers each choice within its destination.

The numbers later become row offsets, so a dispatch never sorts its tokens.

A *list* is the sequence of this rank's tokens that go to one destination. There is a list for each
expert, then one for ids that are out of range, and then one for each *target*, which is a GPU or a
node. A list's *level* says which of these it is for: EXPERT, GPU or NODE. A choice joins at most
one list at each level. A *distinct* list holds a token once, however many of the token's choices
join it.

A *key* renumbers the experts so that the experts of each GPU, and of each node, are consecutive.
Every list is then a range of keys.

Lists are counted in *blocks*. Block b of T tokens starts at position b * T // blocks. An expert's
list takes the tokens in their natural order. A target's list takes them in a *shuffled order*, in
which position i holds token `i * stride % T`. Each block is then a fair sample of the batch, even
if each document prefers different experts, so all chunks put a similar load on the links.

A choice's *place* is its index among the rows that its block adds to the list.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from nimble_kernels.compiler import cdiv, tl, triton

EXPERT, GPU, NODE = range(3)  # the levels
_LIST_TILE = 32  # the lists that one program counts
_TOKEN_TILE = 32  # the tokens that it takes at a time


class TokenLists(NamedTuple):
    """The definition of a rank's lists. It is the same in every call.

    Attributes:
        keys: [E] int32, each expert's key. The kernels give the key E to an id that is out of
            range, and the key E + 1, which is in no list, to the id -1.
        ranges: [lists, 4] int32. For each list: its first key, its last key + 1, its level, and 1
            if it is distinct.
    """

    keys: Tensor
    ranges: Tensor


@lru_cache(maxsize=256)
def token_stride(tokens: int) -> int:
    """Choose the stride of the shuffled order.

    Args:
        tokens: The number of tokens to shuffle.

    Returns:
        A stride that is coprime to `tokens`, so the order has each token once. It is near `tokens`
        divided by the golden ratio, which spreads any run of positions evenly over the tokens.
    """
    stride = max(round(tokens * 0.618), 1)
    while math.gcd(stride, max(tokens, 1)) > 1:
        stride += 1
    return stride


@triton.jit
def load_keys(ids: tl.tensor, keys: tl.tensor, NUM_EXPERTS: tl.constexpr) -> tl.tensor:
    """Return the key of each expert id, as described at `TokenLists.keys`."""
    key = tl.load(keys + ids, mask=(ids >= 0) & (ids < NUM_EXPERTS), other=NUM_EXPERTS)
    return tl.where(ids == -1, NUM_EXPERTS + 1, key)


@triton.jit(do_not_specialize=["num_tokens", "stride"])
def _count_routes(
    expert_ids: tl.tensor,  # [T, K] int64
    keys: tl.tensor,  # [E] int32
    ranges: tl.tensor,  # [lists, 4] int32
    counts: tl.tensor,  # [lists, blocks] int32, written
    places: tl.tensor,  # [3, T, K] int32, written
    num_tokens: tl.tensor,
    stride: tl.tensor,  # of the shuffled order
    K: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    NUM_LISTS: tl.constexpr,
    NUM_BLOCKS: tl.constexpr,
    LIST_TILE: tl.constexpr,
    TOKEN_TILE: tl.constexpr,
) -> None:
    """Count one block of tokens for one tile of lists. The grid is (blocks, tiles).

    Experts' lists and targets' lists take the tokens in different orders, so they share no tile.
    """
    num_expert_tiles: tl.constexpr = (NUM_EXPERTS + LIST_TILE) // LIST_TILE
    block = tl.program_id(0).to(tl.int64)
    tile = tl.program_id(1)
    is_expert_tile = tile < num_expert_tiles
    lists = tl.where(
        is_expert_tile, tile * LIST_TILE, NUM_EXPERTS + 1 + (tile - num_expert_tiles) * LIST_TILE
    )
    lists += tl.arange(0, LIST_TILE)
    list_mask = lists < tl.where(is_expert_tile, NUM_EXPERTS + 1, NUM_LISTS)
    first_key = tl.load(ranges + lists * 4, mask=list_mask, other=0)[None, :]
    end_key = tl.load(ranges + lists * 4 + 1, mask=list_mask, other=0)[None, :]
    level = tl.load(ranges + lists * 4 + 2, mask=list_mask, other=0).to(tl.int64)[None, :]
    distinct = (tl.load(ranges + lists * 4 + 3, mask=list_mask, other=0) != 0)[None, :]

    first = block * num_tokens // NUM_BLOCKS
    end = (block + 1) * num_tokens // NUM_BLOCKS
    counted = tl.zeros([LIST_TILE], tl.int32)
    while first < end:
        position = first + tl.arange(0, TOKEN_TILE)
        first_choice = tl.where(is_expert_tile, position, position * stride % num_tokens) * K

        # Count the rows that each token adds to each list.
        added = tl.zeros([TOKEN_TILE, LIST_TILE], tl.int32)
        for k in range(K):  # if unrolled, the loops over K would spill registers at a large top-k
            ids = tl.load(expert_ids + first_choice + k, mask=position < end, other=-1)
            key = load_keys(ids, keys, NUM_EXPERTS)[:, None]
            added += ((key >= first_key) & (key < end_key)).to(tl.int32)
        added = tl.where(distinct, tl.minimum(added, 1), added)

        # Give each choice its place. In a distinct list, a token's choices share one place.
        place = counted[None, :] + tl.cumsum(added, axis=0) - added
        for k in range(K):
            ids = tl.load(expert_ids + first_choice + k, mask=position < end, other=-1)
            key = load_keys(ids, keys, NUM_EXPERTS)[:, None]
            joins = (key >= first_key) & (key < end_key)
            tl.store(places + level * num_tokens * K + first_choice[:, None] + k, place, mask=joins)
            place += (joins & ~distinct).to(tl.int32)
        counted += tl.sum(added, axis=0)
        first += TOKEN_TILE
    tl.store(counts + lists * NUM_BLOCKS + block, counted, mask=list_mask)


def count_routes(expert_ids: Tensor, lists: TokenLists, blocks: int) -> tuple[Tensor, Tensor]:
    """Count the rows of each list, block by block.

    Args:
        expert_ids: [T, K] int64. The id -1 means no expert.
        lists: The lists to count.
        blocks: The number of blocks into which the tokens are cut.

    Returns:
        counts: [lists, blocks] int32, the rows that each block adds to each list.
        places: [3, T, K] int32. For each level, each choice's place in the list that it joins. The
            entry is not initialised where the choice joins no list.
    """
    keys, ranges = lists
    num_tokens, top_k = expert_ids.shape
    num_experts, num_lists = keys.shape[0], ranges.shape[0]
    counts = keys.new_empty((num_lists, blocks))
    places = keys.new_empty((3, num_tokens, top_k))
    num_tiles = cdiv(num_experts + 1, _LIST_TILE) + cdiv(num_lists - num_experts - 1, _LIST_TILE)
    _count_routes[blocks, num_tiles](
        expert_ids,
        keys,
        ranges,
        counts,
        places,
        num_tokens,
        token_stride(num_tokens),
        top_k,
        num_experts,
        num_lists,
        blocks,
        _LIST_TILE,
        _TOKEN_TILE,
    )
    return counts, places


def count_routes_reference(
    expert_ids: Tensor, lists: TokenLists, blocks: int
) -> tuple[Tensor, Tensor]:
    """Do what `count_routes` does, in plain torch."""
    num_tokens, top_k = expert_ids.shape
    num_lists = len(lists.ranges)
    device = expert_ids.device
    first_key, end_key, list_level, distinct = lists.ranges.T
    all_keys = torch.arange(len(lists.keys) + 2, device=device)[:, None]
    key, its_list = ((all_keys >= first_key) & (all_keys < end_key)).nonzero(as_tuple=True)
    list_of_key = torch.full((3, len(all_keys)), -1, device=device)
    list_of_key[list_level[its_list], key] = its_list

    position = torch.arange(num_tokens, device=device)
    shuffled = position * token_stride(num_tokens) % max(num_tokens, 1)
    block = block_of(position, num_tokens, blocks)[:, None]
    k = torch.arange(top_k, device=device)
    counts = lists.keys.new_zeros(num_lists * blocks)
    places = lists.keys.new_empty(3, num_tokens, top_k)
    for level in (EXPERT, GPU, NODE):
        token = position if level == EXPERT else shuffled
        joined = list_of_key[level, keys_of(expert_ids[token], lists.keys)]
        # In a distinct list, a choice shares the place of the token's first choice in that list.
        first_in_list = (joined[:, :, None] == joined[:, None]).byte().argmax(2)
        place_owner = torch.where(distinct.bool()[joined], first_in_list, k)
        adds_row = (joined >= 0) & (place_owner == k)
        cells = (joined * blocks + block)[adds_row]  # indices into the flat `counts`
        added = cells.bincount(minlength=num_lists * blocks)
        place = torch.zeros_like(joined)
        place[adds_row] = cells.argsort(stable=True).argsort() - (added.cumsum(0) - added)[cells]
        places[level, token] = place.gather(1, place_owner).int()
        counts += added
    return counts.view(num_lists, blocks), places


def keys_of(expert_ids: Tensor, keys: Tensor) -> Tensor:
    """Return the key of each expert id, as `load_keys` does."""
    in_range = (expert_ids >= 0) & (expert_ids < len(keys))
    return torch.where(in_range, keys[expert_ids * in_range], len(keys) + (expert_ids == -1))


def block_of(position: Tensor, num_tokens: int, blocks: int) -> Tensor:
    """Return the block that holds each position, as int64."""
    return ((position.long() + 1) * blocks - 1) // max(num_tokens, 1)
