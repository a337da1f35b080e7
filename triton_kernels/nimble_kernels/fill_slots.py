"""Fills an item's slots, from its token's expert ids or from the routes inside an arrived row.

This is the first half of the scatter_rows kernel in a forward dispatch. It also writes the routes
into the item's copies, so the next rank can do the same. row_map.py explains items, slots and
segments, and count_routes.py explains lists, places, keys and blocks.

A segment has one of four kinds:

    TOKENS    this rank's tokens, which go to its experts and to the send buffers
    RELAY     arrived rows that are all forwarded to one next hop
    FAN_OUT   rows that arrived from another node, and go to this rank's experts and to each local
              peer that needs them
    DELIVER   arrived rows that go only to this rank's experts

A segment is stored as a row of int32:

    column 0    its first item
    column 1    the location of that item or, for TOKENS, its position in the shuffled order
    column 2    the rank whose tokens these are
    column 3    its kind
    column 4    for RELAY, the arena row to which its first item is copied
    column 4+i  for FAN_OUT, the offset that turns a token's place in the list of this node's GPU i
                into the arena row to which it is copied
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nimble_kernels.compiler import tl, triton
from nimble_kernels.count_routes import EXPERT, GPU, NODE, block_of, keys_of, load_keys
from nimble_kernels.device_helpers import find_table_row, only_if
from nimble_kernels.row_map import NEW_SUM, TO_EXPERT, ItemRange, PassTensors, RowMap
from nimble_kernels.windows import load_rows, row_pointer

TOKENS, RELAY, FAN_OUT, DELIVER = range(4)  # the kinds of segment
FIRST_ITEM_COLUMN, START_COLUMN, SOURCE_COLUMN, KIND_COLUMN = range(4)
SEGMENT_HEAD = 4  # the number of columns that every kind has
OWN_GPU = -1  # in `SlotInputs.gpus`, the target of this rank's own GPU


class SlotInputs(NamedTuple):
    """Everything from which the kernel fills the slots of one dispatch.

    Attributes:
        expert_ids: [T, K] int64.
        keys: [E] int32. A token's slots are sorted by these keys, which fixes the order of its sum.
        places: [3, T, K] int32, from count_routes.
        rows_before: [lists, blocks] int32, from pack_counts.
        gpus: [ranks, 3] int32. For each GPU of the group: the target through which this rank's
            tokens reach it, or OWN_GPU; the partial sum that its rows belong to when this rank adds
            them up; and its index within this node, or -1 if it is on another node.
        table: [any] int32, which the host builds from the gathered counts. It has three parts.
            First [ranks, local experts]: for each source and local expert, the source's first row
            in the experts' input. Then [targets, blocks]: for each target's list, the arena row at
            which each block begins. Then the segments, [any, segment_width].
        stride: The stride of count_routes' shuffled order.
        segment_width: The number of columns in a segment.
    """

    expert_ids: Tensor
    keys: Tensor
    places: Tensor
    rows_before: Tensor
    gpus: Tensor
    table: Tensor
    stride: int
    segment_width: int


def segments_offset(inputs: SlotInputs) -> int:
    """Return the index in `inputs.table` at which the segments begin."""
    num_experts = inputs.keys.shape[0]
    num_lists, num_blocks = inputs.rows_before.shape
    num_targets = num_lists - num_experts - 1
    return num_experts + num_targets * num_blocks


@triton.jit
def find_segment(
    segments: tl.tensor,  # [any, WIDTH] int32
    first_segment: tl.tensor,
    end_segment: tl.tensor,
    item: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Return a pointer to the segment that holds `item`."""
    return segments + find_table_row(segments, first_segment, end_segment, item, WIDTH) * WIDTH


@triton.jit
def fill_item_slots(
    item: tl.tensor,
    segment: tl.tensor,  # [segment_width] int32, the item's segment
    expert_ids: tl.tensor,  # [T, K] int64
    keys: tl.tensor,  # [E] int32
    places: tl.tensor,  # [3, T, K] int32
    rows_before: tl.tensor,  # [lists, NUM_BLOCKS] int32
    gpus: tl.tensor,  # [NUM_RANKS, 3] int32
    table: tl.tensor,  # [any] int32
    num_tokens: tl.tensor,
    stride: tl.tensor,
    arena: tl.tensor,  # [any, ROW_BYTES] uint8, whose routes are read and written
    pointers: tl.tensor,  # [windows] int64, or None
    slots: tl.tensor,  # [items, K + 1] int32, written
    order: tl.tensor,  # [T, K] int32, written
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    CHOICES: tl.constexpr,
    ROUTES_OFFSET: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    NUM_RANKS: tl.constexpr,
    NUM_BLOCKS: tl.constexpr,
) -> None:
    """Fill one item's slots and location, and write the routes of its copies in the arena."""
    local_experts: tl.constexpr = NUM_EXPERTS // NUM_RANKS
    k = tl.arange(0, PADDED_K)
    offset = item - tl.load(segment)
    kind = tl.load(segment + 3)
    position = (tl.load(segment + 1) + offset).to(tl.int64)

    # Find where each choice goes. Both branches set the vectors that `_Choices` describes.
    if kind == 0:  # TOKENS
        token = position * stride % num_tokens
        choice = token * K + k
        level_stride = num_tokens.to(tl.int64) * K
        ids = tl.load(expert_ids + choice, mask=k < K, other=-1)
        key = load_keys(ids, keys, NUM_EXPERTS)
        expert = ids.to(tl.int32)
        gpu = tl.maximum(expert, 0) // local_experts
        has_expert = expert >= 0
        expert_block = ((token + 1) * NUM_BLOCKS - 1) // num_tokens
        target_block = ((position + 1) * NUM_BLOCKS - 1) // num_tokens
        expert_place = tl.load(places + choice, mask=has_expert, other=0)
        expert_place += tl.load(
            rows_before + expert * NUM_BLOCKS + expert_block, mask=has_expert, other=0
        )
        gpu_place = tl.load(places + level_stride + choice, mask=has_expert, other=0)
        gpu_place += tl.load(rows_before + (NUM_EXPERTS + 1 + gpu) * NUM_BLOCKS + target_block)
        target = tl.load(gpus + gpu * 3)
        sum_id = tl.load(gpus + gpu * 3 + 1)
        to_expert = has_expert & (target < 0)  # OWN_GPU
        to_arena = has_expert & (target >= 0)
        level = 1 + (target >= NUM_RANKS)  # GPU or NODE
        arena_row = tl.load(places + level * level_stride + choice, mask=to_arena, other=0)
        arena_row += tl.load(
            table + NUM_EXPERTS + target * NUM_BLOCKS + target_block, mask=to_arena, other=0
        )
        location = (-1 - token).to(tl.int32)
    else:
        item_row = row_pointer(arena, pointers, position, ROW_BYTES)
        item_routes = (item_row + ROUTES_OFFSET).to(tl.pointer_type(tl.int32))
        expert = tl.load(item_routes + k, mask=k < CHOICES, other=-1)
        expert_place = tl.load(item_routes + CHOICES + k, mask=k < CHOICES, other=0)
        gpu_place = tl.load(item_routes + 2 * CHOICES + k, mask=k < CHOICES, other=0)
        key = k  # the source has sorted the routes already
        gpu = tl.maximum(expert, 0) // local_experts
        has_expert = expert >= 0
        local_peer = tl.load(gpus + gpu * 3 + 2)
        to_expert = only_if(kind != 1, has_expert & (tl.load(gpus + gpu * 3) < 0))  # not RELAY
        to_peer = only_if(kind == 2, has_expert & (local_peer >= 0) & ~to_expert)  # FAN_OUT
        to_arena = to_peer | only_if(kind == 1, has_expert)  # RELAY
        arena_row = tl.load(segment + 4 + tl.where(to_peer, local_peer, 0))
        arena_row += tl.where(to_peer, gpu_place, offset)
        sum_id = tl.where(to_peer | to_expert, gpu, -1)
        location = position.to(tl.int32)

    # Compare all pairs [choice, other choice], to sort the choices by key and to find the first
    # choice of each arena row and of each partial sum.
    is_earlier = (key[None, :] < key[:, None]) | (
        (key[None, :] == key[:, None]) & (k[None, :] < k[:, None])
    )
    slot_index = tl.sum(is_earlier.to(tl.int32), axis=1)
    same_row = is_earlier & to_arena[None, :] & (arena_row[None, :] == arena_row[:, None])
    writes_row = to_arena & (tl.sum(same_row.to(tl.int32), axis=1) == 0)
    same_sum = is_earlier & (to_expert | to_arena)[None, :] & (sum_id[None, :] == sum_id[:, None])
    new_sum = (tl.sum(same_sum.to(tl.int32), axis=1) == 0) | (CHOICES < K)

    # Encode and store the slots. TO_EXPERT is 1 and NEW_SUM is 2.
    first_rows = table + tl.load(segment + 2) * local_experts + expert % local_experts
    expert_row = tl.load(first_rows, mask=to_expert, other=0) + expert_place
    slot = tl.where(to_expert, expert_row * 4 + 1, arena_row * 4) + 2 * new_sum.to(tl.int32)
    slot = tl.where(to_expert | writes_row, slot, tl.where(to_arena, -2 - arena_row, -1))
    item_slots = slots + item.to(tl.int64) * (K + 1)
    tl.store(item_slots + slot_index, slot, mask=k < K)
    tl.store(item_slots + K, location)
    token_order = order + (-1 - location).to(tl.int64) * K
    tl.store(token_order + slot_index, k, mask=only_if(location < 0, k < K))

    # Write the routes into the copies.
    copies = arena + arena_row.to(tl.int64) * ROW_BYTES
    routes = (copies + ROUTES_OFFSET).to(tl.pointer_type(tl.int32))
    if CHOICES == K:  # every copy carries all K choices
        entries = routes[:, None] + slot_index[None, :]
        mask = writes_row[:, None] & (k < K)[None, :]
        tl.store(entries, expert[None, :], mask=mask)
        tl.store(entries + K, expert_place[None, :], mask=mask)
        tl.store(entries + 2 * K, gpu_place[None, :], mask=mask)
    else:
        tl.store(routes, expert, mask=writes_row)
        tl.store(routes + 1, expert_place, mask=writes_row)
        tl.store(routes + 2, gpu_place, mask=writes_row)


class _Choices(NamedTuple):
    """Where the choices of N items go. Each tensor is [N, K], in the order of the slots."""

    expert: Tensor  # negative if the choice has none
    expert_place: Tensor  # the token's index in the source's whole list for that expert
    gpu_place: Tensor  # its index in the source's whole list for that expert's GPU
    to_expert: Tensor  # bool: the choice goes to an expert of this rank
    to_arena: Tensor  # bool: the choice goes to `arena_row`
    arena_row: Tensor
    sum_id: Tensor  # choices with the same id form one partial sum


def fill_slots_reference(
    tensors: PassTensors, row_map: RowMap, inputs: SlotInputs, step: ItemRange
) -> None:
    """Do what `fill_item_slots` does, in plain torch, for all items of one step."""
    table = inputs.table[segments_offset(inputs) :].view(-1, inputs.segment_width).long()
    table = table[step.first_segment : step.end_segment]
    step_items = torch.arange(step.first_item, step.first_item + step.items, device=table.device)
    first_items = table[:, FIRST_ITEM_COLUMN].contiguous()
    item_segments = table[torch.searchsorted(first_items, step_items, right=True) - 1]
    for are_tokens in (True, False):
        selected = (item_segments[:, KIND_COLUMN] == TOKENS) == are_tokens
        items, segments = step_items[selected], item_segments[selected]
        offset = items - segments[:, FIRST_ITEM_COLUMN]
        position = segments[:, START_COLUMN] + offset
        if are_tokens:
            token = position * inputs.stride % max(len(row_map.order), 1)
            order = keys_of(inputs.expert_ids[token], inputs.keys).argsort(dim=1, stable=True)
            row_map.order[token] = order.int()
            row_map.slots[items, -1] = (-1 - token).int()
            choices = _token_choices(inputs, position, token, order)
        else:
            row_map.slots[items, -1] = position.int()
            routes = _load_routes(tensors, position, row_map.order.shape[1])
            choices = _arrived_choices(inputs, routes, segments, offset)
        writes_row = choices.to_arena & _is_first(choices.arena_row, choices.to_arena)
        source = segments[:, SOURCE_COLUMN, None]
        slots = _encode_slots(inputs, choices, writes_row, source, tensors.wire.choices)
        row_map.slots[items, :-1] = slots
        _store_routes(tensors, choices, writes_row)


def _token_choices(inputs: SlotInputs, position: Tensor, token: Tensor, order: Tensor) -> _Choices:
    """Route the tokens `token` [N], which are at `position` [N] in the shuffled order."""
    num_tokens = len(inputs.expert_ids)
    num_experts = len(inputs.keys)
    num_ranks = len(inputs.gpus)
    num_blocks = inputs.rows_before.shape[1]
    expert = inputs.expert_ids[token].gather(1, order)
    places = inputs.places[:, token].gather(2, order.expand(3, -1, -1))
    gpu = expert.clamp(min=0) // (num_experts // num_ranks)
    has_expert = expert >= 0
    expert_block = block_of(token, num_tokens, num_blocks)[:, None]
    target_block = block_of(position, num_tokens, num_blocks)[:, None]
    expert_place = (places[EXPERT] + inputs.rows_before[expert, expert_block]) * has_expert
    gpu_place = (places[GPU] + inputs.rows_before[num_experts + 1 + gpu, target_block]) * has_expert
    target, sum_id, _ = inputs.gpus[gpu].unbind(2)
    arena_row = torch.where(target >= num_ranks, places[NODE], places[GPU])
    arena_row += inputs.table[num_experts + target.clamp(min=0) * num_blocks + target_block]
    to_expert = has_expert & (target == OWN_GPU)
    to_arena = has_expert & ~to_expert
    return _Choices(expert, expert_place, gpu_place, to_expert, to_arena, arena_row, sum_id)


def _arrived_choices(
    inputs: SlotInputs, routes: Tensor, segments: Tensor, offset: Tensor
) -> _Choices:
    """Route N arrived rows, given each row's routes, its segment and its offset in the segment."""
    expert, expert_place, gpu_place = routes.unbind(1)
    kind = segments[:, KIND_COLUMN, None]
    gpu = expert.clamp(min=0) // (len(inputs.keys) // len(inputs.gpus))
    has_expert = expert >= 0
    target, _, local_peer = inputs.gpus[gpu].unbind(2)
    to_expert = has_expert & (target == OWN_GPU) & (kind != RELAY)
    to_peer = has_expert & (local_peer >= 0) & ~to_expert & (kind == FAN_OUT)
    to_arena = to_peer | (has_expert & (kind == RELAY))
    arena_row = segments.gather(1, SEGMENT_HEAD + (local_peer * to_peer).long())
    arena_row += torch.where(to_peer, gpu_place, offset[:, None])
    sum_id = torch.where(to_peer | to_expert, gpu, -1)
    return _Choices(expert, expert_place, gpu_place, to_expert, to_arena, arena_row, sum_id)


def _encode_slots(
    inputs: SlotInputs, choices: _Choices, writes_row: Tensor, source: Tensor, row_choices: int
) -> Tensor:
    """Return the slots, [N, K] int32, of items that come from the ranks `source` [N, 1]."""
    expert, expert_place, _, to_expert, to_arena, arena_row, sum_id = choices
    local_experts = len(inputs.keys) // len(inputs.gpus)
    new_sum = _is_first(sum_id, to_expert | to_arena) | (row_choices < expert.shape[1])
    expert_row = inputs.table[source * local_experts + expert % local_experts] + expert_place
    slot = torch.where(to_expert, expert_row * 4 + TO_EXPERT, arena_row * 4) + NEW_SUM * new_sum
    no_copy = torch.where(to_arena, -2 - arena_row, -1)
    return torch.where(to_expert | writes_row, slot, no_copy).int()


def _load_routes(tensors: PassTensors, locations: Tensor, top_k: int) -> Tensor:
    """Return the routes of the rows at `locations` [N] as [N, 3, K] int64, padded with -1."""
    wire = tensors.wire
    columns = slice(wire.routes_offset, wire.routes_offset + 12 * wire.choices)
    routes = load_rows(tensors.arena, tensors.windows, locations, columns)
    routes = routes.view(-1).view(torch.int32).view(len(locations), 3, wire.choices).long()
    return torch.nn.functional.pad(routes, (0, top_k - wire.choices), value=-1)


def _store_routes(tensors: PassTensors, choices: _Choices, writes_row: Tensor) -> None:
    """Write the routes into the arena rows of the choices that are set in `writes_row` [N, K]."""
    wire = tensors.wire
    columns = slice(wire.routes_offset, wire.routes_offset + 12 * wire.choices)
    arena_routes = tensors.arena[:, columns].view(torch.int32)
    routes = torch.stack([choices.expert, choices.expert_place, choices.gpu_place], dim=1).int()
    item, k = writes_row.nonzero(as_tuple=True)
    if wire.choices == writes_row.shape[1]:  # every copy carries all K choices
        arena_routes[choices.arena_row[item, k]] = routes[item].flatten(1)
    else:
        arena_routes[choices.arena_row[item, k]] = routes[item, :, k]


def _is_first(labels: Tensor, is_counted: Tensor) -> Tensor:
    """Return [N, K] bool: whether no earlier counted choice of the item has the same label."""
    return ~((labels[:, :, None] == labels[:, None]) & is_counted[:, None]).tril(-1).any(2)
