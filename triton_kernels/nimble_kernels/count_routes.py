"""Count a rank's tokens by where they go, for each block of tokens.

A rank's tokens make up *lists*, each in the order of the tokens: one for each expert, one for each
GPU and one for each node. Experts are numbered by a *key* under which those of a GPU and those of
a node are neighbours, so every list is a range of keys. A distinct list holds a token once,
however many of its experts are in range. Of T tokens, block b starts at b * T // blocks.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nimble_kernels.compiler import cdiv, tl, triton

EXPERT, GPU, NODE = range(3)
LIST_TILE, TOKEN_TILE = 32, 64


class Lists(NamedTuple):
    keys: Tensor  # [E] int32. An id out of range has the key E, and the id -1 has E + 1.
    ranges: Tensor  # [lists, 4] int32: first key, last key + 1, level, whether it is distinct


@triton.jit
def load_keys(
    expert_ids: tl.tensor, keys: tl.tensor, places: tl.tensor, inside: tl.tensor,
    EXPERTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    ids = tl.load(expert_ids + places, mask=inside, other=-1)
    key = tl.load(keys + ids, mask=(ids >= 0) & (ids < EXPERTS), other=EXPERTS)
    return tl.where(ids == -1, EXPERTS + 1, key)


@triton.jit
def load_ranges(ranges: tl.tensor, lists: tl.tensor, LISTS: tl.constexpr) -> tuple[tl.tensor, ...]:
    low = tl.load(ranges + lists * 4, mask=lists < LISTS, other=0)
    high = tl.load(ranges + lists * 4 + 1, mask=lists < LISTS, other=0)
    distinct = tl.load(ranges + lists * 4 + 3, mask=lists < LISTS, other=0) != 0
    return low[None, :], high[None, :], distinct[None, :]


@triton.jit
def count_hits(
    expert_ids: tl.tensor, keys: tl.tensor, tokens: tl.tensor, inside: tl.tensor, low: tl.tensor,
    high: tl.tensor, distinct: tl.tensor,
    K: tl.constexpr, EXPERTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[tokens, lists]: how many places each token takes in each list."""
    hits = tl.zeros([tokens.shape[0], low.shape[1]], tl.int32)
    for k in tl.static_range(K):
        key = load_keys(expert_ids, keys, tokens * K + k, inside, EXPERTS)[:, None]
        hits += ((key >= low) & (key < high)).to(tl.int32)
    return tl.where(distinct, tl.minimum(hits, 1), hits)


@triton.jit(do_not_specialize=["count"])
def _count_routes(
    expert_ids: tl.tensor, keys: tl.tensor, ranges: tl.tensor, counts: tl.tensor, count: tl.tensor,
    K: tl.constexpr, EXPERTS: tl.constexpr, LISTS: tl.constexpr, BLOCKS: tl.constexpr,
    LIST_TILE: tl.constexpr, TOKEN_TILE: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(0).to(tl.int64)
    lists = tl.program_id(1) * LIST_TILE + tl.arange(0, LIST_TILE)
    low, high, distinct = load_ranges(ranges, lists, LISTS)
    first, end = block * count // BLOCKS, (block + 1) * count // BLOCKS
    total = tl.zeros([LIST_TILE], tl.int32)
    while first < end:
        tokens = first + tl.arange(0, TOKEN_TILE)
        hits = count_hits(expert_ids, keys, tokens, tokens < end, low, high, distinct, K, EXPERTS)
        total += tl.sum(hits, axis=0)
        first += TOKEN_TILE
    tl.store(counts + lists * BLOCKS + block, total, mask=lists < LISTS)


def count_routes(expert_ids: Tensor, lists: Lists, blocks: int) -> Tensor:
    """[lists, blocks] int32: what each block adds to each list. The ids are int64 [T, K]."""
    size = len(lists.ranges)
    counts = expert_ids.new_empty((size, blocks), dtype=torch.int32)
    _count_routes[(blocks, cdiv(size, LIST_TILE))](
        expert_ids, *lists, counts, len(expert_ids),
        K=expert_ids.shape[1], EXPERTS=len(lists.keys), LISTS=size, BLOCKS=blocks,
        LIST_TILE=LIST_TILE, TOKEN_TILE=TOKEN_TILE,
    )  # fmt: skip
    return counts


def keys_of(expert_ids: Tensor, lists: Lists) -> Tensor:
    experts = len(lists.keys)
    known = (expert_ids >= 0) & (expert_ids < experts)
    return torch.where(known, lists.keys[expert_ids * known], experts + (expert_ids == -1))


def memberships(sorted_keys: Tensor, lists: Lists) -> tuple[Tensor, Tensor]:
    """Two [3, T, K]: each choice's list at each level or -1, and whether it takes a place there."""
    low, high, level, distinct = lists.ranges.T
    key = torch.arange(len(lists.keys) + 2, device=low.device)[:, None]
    covered, covering = ((key >= low) & (key < high)).nonzero(as_tuple=True)
    list_of_key = torch.full((3, len(key)), -1, device=low.device)
    list_of_key[level[covering], covered] = covering
    member = list_of_key[:, sorted_keys]
    repeat = torch.zeros_like(member, dtype=torch.bool)
    repeat[:, :, 1:] = member[:, :, 1:] == member[:, :, :-1]
    return member, (member >= 0) & ~(repeat & distinct.bool()[member])


def count_routes_reference(expert_ids: Tensor, lists: Lists, blocks: int) -> Tensor:
    member, takes_place = memberships(keys_of(expert_ids, lists).sort(1).values, lists)
    count, size = len(expert_ids), len(lists.ranges)
    block = (torch.arange(1, count + 1, device=member.device) * blocks - 1) // max(count, 1)
    cells = (member * blocks + block[:, None])[takes_place]
    return cells.bincount(minlength=size * blocks).view(size, blocks).int()
