"""Fill an item's slots, from its token's expert ids or from the routes inside an arrived row.

This is the first half of scatter_rows' kernel in a forward dispatch. Later passes read the slots.

The host knows only counts, so it describes the items in *segments*: stretches of one source's rows
that are treated alike. A segment is a row of int32 with these columns:

    its first item
    its first row's address or, for TOKENS, its first turn in the order of the target lists
    its source
    its kind
    for RELAY, the arena row to which its first row is copied
    for FAN_OUT, one column for each GPU of this node: what to add to a place in that GPU's list
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nimble_kernels.compiler import tl, triton
from nimble_kernels.count_routes import EXPERT, GPU, NODE, block_of, keys_of, load_keys
from nimble_kernels.row_map import NEW_SUM, TO_EXPERT, RowMap, Rows, Step
from nimble_kernels.tables import find_stretch, only_if
from nimble_kernels.windows import load_rows, own_row

TOKENS, RELAY, FAN_OUT, LAND = range(4)
SEGMENT_HEAD = 4  # the columns that every kind has
OWN_GPU = -1


class Links(NamedTuple):
    """What the slots of one dispatch are made from."""

    expert_ids: Tensor  # [T, K] int64
    keys: Tensor  # [E] int32: the order of a token's slots, and so of its sum
    places: Tensor  # [3, T, K] int32, from count_routes
    before: Tensor  # [lists, blocks] int32, from pack_counts
    # [ranks, 3] int32. For each GPU: the target that our tokens take to reach it, or OWN_GPU; the
    # partial sum that it is part of at the source; its place in this node, or -1.
    gpus: Tensor
    # Flat int32, from the host. [ranks, local experts]: the first of the experts' rows for each
    # source and expert. [targets, blocks]: the arena row of each block of our lists. Then segments.
    table: Tensor
    stride: int  # of count_routes
    segment_width: int


@triton.jit
def link_item(
    item: tl.tensor,
    segment: tl.tensor,
    expert_ids: tl.tensor,
    keys: tl.tensor,
    places: tl.tensor,
    before: tl.tensor,
    gpus: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    arena: tl.tensor,
    pointers: tl.tensor,
    slots: tl.tensor,
    order: tl.tensor,
    K: tl.constexpr,
    WIDE_K: tl.constexpr,
    CHOICES: tl.constexpr,
    ROUTES_AT: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    local: tl.constexpr = EXPERTS // RANKS
    k, offset, kind = tl.arange(0, WIDE_K), item - tl.load(segment), tl.load(segment + 3)
    at = (tl.load(segment + 1) + offset).to(tl.int64)
    if kind == 0:  # TOKENS
        token = at * stride % count
        choice, level = token * K + k, count.to(tl.int64) * K
        ids = tl.load(expert_ids + choice, mask=k < K, other=-1)
        key, expert = load_keys(ids, keys, EXPERTS), ids.to(tl.int32)
        gpu, chosen = tl.maximum(expert, 0) // local, expert >= 0
        own_block, block = ((token + 1) * BLOCKS - 1) // count, ((at + 1) * BLOCKS - 1) // count
        in_expert = tl.load(places + choice, mask=chosen, other=0)
        in_expert += tl.load(before + expert * BLOCKS + own_block, mask=chosen, other=0)
        in_gpu = tl.load(places + level + choice, mask=chosen, other=0)
        in_gpu += tl.load(before + (EXPERTS + 1 + gpu) * BLOCKS + block)
        target, group = tl.load(gpus + gpu * 3), tl.load(gpus + gpu * 3 + 1)
        here, onward = chosen & (target < 0), chosen & (target >= 0)
        row = tl.load(places + (1 + (target >= RANKS)) * level + choice, mask=onward, other=0)
        row += tl.load(table + EXPERTS + target * BLOCKS + block, mask=onward, other=0)
        own = (-1 - token).to(tl.int32)
    else:
        routes = (own_row(arena, pointers, at, ROW_BYTES) + ROUTES_AT).to(tl.pointer_type(tl.int32))
        expert = tl.load(routes + k, mask=k < CHOICES, other=-1)
        in_expert = tl.load(routes + CHOICES + k, mask=k < CHOICES, other=0)
        in_gpu = tl.load(routes + 2 * CHOICES + k, mask=k < CHOICES, other=0)
        key, gpu, chosen = k, tl.maximum(expert, 0) // local, expert >= 0
        local_peer = tl.load(gpus + gpu * 3 + 2)
        here = only_if(kind != 1, chosen & (tl.load(gpus + gpu * 3) < 0))  # not RELAY
        fanned = only_if(kind == 2, chosen & (local_peer >= 0) & ~here)  # FAN_OUT
        onward = fanned | only_if(kind == 1, chosen)
        row = tl.load(segment + 4 + tl.where(fanned, local_peer, 0)) + tl.where(
            fanned, in_gpu, offset
        )
        group, own = tl.where(fanned | here, gpu, -1), at.to(tl.int32)

    # Pairs [choice, other choice] put the slots in order, and find each row's and sum's first.
    earlier = (key[None, :] < key[:, None]) | (
        (key[None, :] == key[:, None]) & (k[None, :] < k[:, None])
    )
    position = tl.sum(earlier.to(tl.int32), axis=1)
    same_row = earlier & onward[None, :] & (row[None, :] == row[:, None])
    leads = onward & (tl.sum(same_row.to(tl.int32), axis=1) == 0)
    same_sum = earlier & (here | onward)[None, :] & (group[None, :] == group[:, None])
    new_sum = (tl.sum(same_sum.to(tl.int32), axis=1) == 0) | (CHOICES < K)
    first_rows = table + tl.load(segment + 2) * local + expert % local
    landed = tl.load(first_rows, mask=here, other=0) + in_expert
    slot = tl.where(here, landed * 4 + 1, row * 4) + 2 * new_sum.to(tl.int32)
    slot = tl.where(here | leads, slot, tl.where(onward, -2 - row, -1))
    mine = slots + item.to(tl.int64) * (K + 1)
    tl.store(mine + position, slot, mask=k < K)
    tl.store(mine + K, own)
    tl.store(order + (-1 - own).to(tl.int64) * K + position, k, mask=only_if(own < 0, k < K))

    routes = (arena + row.to(tl.int64) * ROW_BYTES + ROUTES_AT).to(tl.pointer_type(tl.int32))
    if CHOICES == K:  # each copy carries all choices
        entries, carried = routes[:, None] + position[None, :], leads[:, None] & (k < K)[None, :]
        tl.store(entries, expert[None, :], mask=carried)
        tl.store(entries + K, in_expert[None, :], mask=carried)
        tl.store(entries + 2 * K, in_gpu[None, :], mask=carried)
    else:
        tl.store(routes, expert, mask=leads)
        tl.store(routes + 1, in_expert, mask=leads)
        tl.store(routes + 2, in_gpu, mask=leads)


@triton.jit
def find_segment(
    segments: tl.tensor, low: tl.tensor, high: tl.tensor, item: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    return segments + find_stretch(segments, low, high, item, WIDTH) * WIDTH


def segments_at(links: Links) -> int:
    """Where the segments begin in `links.table`."""
    experts, (lists, blocks) = links.keys.shape[0], links.before.shape
    return experts + (lists - experts - 1) * blocks


class _Choices(NamedTuple):
    """For the reference: some items' choices, each [items, K] in the order of their slots."""

    routes: tuple[Tensor, ...]  # as in a WireFormat
    here: Tensor  # it is for an expert of this GPU
    onward: Tensor  # it goes to the arena row `row`
    row: Tensor
    group: Tensor


def link_rows_reference(rows: Rows, row_map: RowMap, links: Links, step: Step) -> None:
    segments = links.table[segments_at(links) :].view(-1, links.segment_width).long()
    segments = segments[step.first_segment : step.end_segment]
    item = torch.arange(step.first_item, step.first_item + step.items, device=segments.device)
    segment = segments[torch.searchsorted(segments[:, 0].contiguous(), item, right=True) - 1]
    wire, top_k, local = rows.wire, row_map.order.shape[1], len(links.keys) // len(links.gpus)
    columns = slice(wire.routes_at, wire.routes_at + 12 * wire.choices)
    routes = rows.arena[:, columns].view(torch.int32)
    for of_tokens in (True, False):
        chosen = (segment[:, 3] == TOKENS) == of_tokens
        items, its = item[chosen], segment[chosen]
        at = its[:, 1] + items - its[:, 0]
        if of_tokens:
            token = at * links.stride % max(len(row_map.order), 1)
            order = keys_of(links.expert_ids[token], links.keys).argsort(dim=1, stable=True)
            row_map.order[token], row_map.slots[items, top_k] = order.int(), (-1 - token).int()
            choices = _of_tokens(links, at, token, order)
        else:
            row_map.slots[items, top_k] = at.int()
            arrived = load_rows(rows.arena, rows.windows, at, columns).view(-1).view(torch.int32)
            carried = arrived.view(len(at), 3, wire.choices).long()
            padded = torch.nn.functional.pad(carried, (0, top_k - wire.choices), value=-1)
            choices = _of_arrivals(links, padded.unbind(1), its, items - its[:, 0])
        (expert, in_expert, _), here, onward, row, group = choices
        leads = onward & _is_first(row, onward)
        new_sum = _is_first(group, here | onward) | (wire.choices < top_k)
        landed = links.table[its[:, 2, None] * local + expert % local] + in_expert
        slot = torch.where(here, landed * 4 + TO_EXPERT, row * 4) + NEW_SUM * new_sum
        slot = torch.where(here | leads, slot, torch.where(onward, -2 - row, -1))
        row_map.slots[items, :top_k] = slot.int()
        i, k = leads.nonzero(as_tuple=True)
        carried = torch.stack(choices.routes, dim=1).int()
        routes[row[i, k]] = carried[i].flatten(1) if wire.choices == top_k else carried[i, :, k]


def _is_first(labels: Tensor, counted: Tensor) -> Tensor:
    """[items, K]: whether no counted choice before this one has its label."""
    return ~((labels[:, :, None] == labels[:, None]) & counted[:, None]).tril(-1).any(2)


def _of_tokens(links: Links, turn: Tensor, token: Tensor, order: Tensor) -> _Choices:
    count, experts, ranks = len(links.expert_ids), len(links.keys), len(links.gpus)
    expert, blocks = links.expert_ids[token].gather(1, order), links.before.shape[1]
    places = links.places[:, token].gather(2, order.expand(3, -1, -1))
    gpu, chosen = expert.clamp(min=0) // (experts // ranks), expert >= 0
    own_block, block = (block_of(each, count, blocks)[:, None] for each in (token, turn))
    in_expert = (places[EXPERT] + links.before[expert, own_block]) * chosen
    in_gpu = (places[GPU] + links.before[experts + 1 + gpu, block]) * chosen
    target, group, _ = links.gpus[gpu].unbind(2)
    row = torch.where(target >= ranks, places[NODE], places[GPU])
    row += links.table[experts + target.clamp(min=0) * blocks + block]
    here = chosen & (target == OWN_GPU)
    return _Choices((expert, in_expert, in_gpu), here, chosen & ~here, row, group)


def _of_arrivals(
    links: Links, routes: tuple[Tensor, ...], segment: Tensor, offset: Tensor
) -> _Choices:
    (expert, _, in_gpu), kind = routes, segment[:, 3, None]
    gpu, chosen = expert.clamp(min=0) // (len(links.keys) // len(links.gpus)), expert >= 0
    target, _, local_peer = links.gpus[gpu].unbind(2)
    here = chosen & (target == OWN_GPU) & (kind != RELAY)
    fanned = chosen & (local_peer >= 0) & ~here & (kind == FAN_OUT)
    row = segment.gather(1, SEGMENT_HEAD + (local_peer * fanned).long())
    row += torch.where(fanned, in_gpu, offset[:, None])
    onward = fanned | (chosen & (kind == RELAY))
    return _Choices(routes, here, onward, row, torch.where(fanned | here, gpu, -1))
