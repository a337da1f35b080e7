"""From expert ids and segments to slots: link_rows."""

import numpy as np
from torch import Tensor

from nimble_kernels.count_routes import EXPERT, GPU, NODE
from nimble_kernels.host.arrays import borrow
from nimble_kernels.host.counts import key_of
from nimble_kernels.host.jit import compiled
from nimble_kernels.host.windows import own_row, pointers_of
from nimble_kernels.link_rows import (
    FAN_OUT,
    OWN_GPU,
    RELAY,
    SEGMENT_HEAD,
    TOKENS,
    Links,
    segments_at,
)
from nimble_kernels.row_map import NEW_SUM, TO_EXPERT, RowMap, Rows, Step
from nimble_kernels.scatter_rows import Launch

# An item's choices are the columns of one matrix: their routes, the arena row that each goes to,
# and the partial sum that each is part of.
_EXPERT, _IN_EXPERT, _IN_GPU, _ROW, _GROUP = range(5)
_NOWHERE, _HERE = -1, -2  # in the place of an arena row


@compiled
def _of_token(links: tuple, turn: int, token: int, order: np.ndarray, choices: np.ndarray) -> None:
    ids, keys, places, before, gpus, table, _ = links
    count, experts, blocks = len(ids), len(keys), before.shape[1]
    for k in range(len(order)):  # an insertion sort by key
        slot = k
        while slot and key_of(ids[token, order[slot - 1]], keys) > key_of(ids[token, k], keys):
            order[slot], slot = order[slot - 1], slot - 1
        order[slot] = k
    own_block, block = ((token + 1) * blocks - 1) // count, ((turn + 1) * blocks - 1) // count
    for slot, k in enumerate(order):
        expert = choices[_EXPERT, slot] = ids[token, k]
        if expert >= 0:
            gpu = expert // (experts // len(gpus))
            target, choices[_GROUP, slot] = gpus[gpu, 0], gpus[gpu, 1]
            choices[_IN_EXPERT, slot] = before[expert, own_block] + places[EXPERT, token, k]
            choices[_IN_GPU, slot] = before[experts + 1 + gpu, block] + places[GPU, token, k]
            choices[_ROW, slot] = _HERE
            if target != OWN_GPU:
                place = places[NODE if target >= len(gpus) else GPU, token, k]
                choices[_ROW, slot] = table[experts + target * blocks + block] + place


@compiled
def _of_arrival(
    gpus: np.ndarray, local: int, segment: np.ndarray, offset: int, choices: np.ndarray
) -> None:
    for slot in range(choices.shape[1]):
        if choices[_EXPERT, slot] < 0:
            continue
        gpu = choices[_GROUP, slot] = choices[_EXPERT, slot] // local
        if segment[3] == RELAY:
            choices[_ROW, slot] = segment[SEGMENT_HEAD] + offset
        elif gpus[gpu, 0] == OWN_GPU:
            choices[_ROW, slot] = _HERE
        elif segment[3] == FAN_OUT and gpus[gpu, 2] >= 0:
            choices[_ROW, slot] = segment[SEGMENT_HEAD + gpus[gpu, 2]] + choices[_IN_GPU, slot]


@compiled
def _fill_slots(
    choices: np.ndarray, first_rows: np.ndarray, carried: int, slots: np.ndarray
) -> None:
    """The choices of one row, and those of one sum, are neighbours."""
    last_row = last_group = _NOWHERE
    for slot in range(choices.shape[1]):
        row, group = choices[_ROW, slot], choices[_GROUP, slot]
        new_sum = NEW_SUM * (group != last_group or carried < choices.shape[1])
        if row == _NOWHERE:
            slots[slot] = -1
            continue
        if row == _HERE:
            first = first_rows[choices[_EXPERT, slot] % len(first_rows)]
            slots[slot] = (first + choices[_IN_EXPERT, slot]) * 4 + TO_EXPERT + new_sum
        else:
            slots[slot] = -2 - row if row == last_row else row * 4 + new_sum
        last_row, last_group = row, group


@compiled
def _link(
    links: tuple,
    arena: np.ndarray,
    pointers: np.ndarray,
    routes_at: int,
    carried: int,
    slots: np.ndarray,
    order: np.ndarray,
    segments: np.ndarray,
    end: int,
) -> None:
    _, keys, _, _, gpus, table, stride = links
    top_k, local = order.shape[1], len(keys) // len(gpus)
    choices = np.zeros((5, top_k), np.int64)
    for i, segment in enumerate(segments):
        first_rows = table[segment[2] * local : (segment[2] + 1) * local]
        for item in range(segment[0], segments[i + 1, 0] if i + 1 < len(segments) else end):
            at = segment[1] + item - segment[0]
            for slot in range(top_k):
                choices[_EXPERT, slot] = choices[_ROW, slot] = _NOWHERE
            if segment[3] == TOKENS:
                token = at * stride % len(order)
                _of_token(links, at, token, order[token], choices)
                slots[item, top_k] = -1 - token
            else:
                held = own_row(arena, pointers, at)
                for entry in range(3 * carried):
                    choices[entry // carried, entry % carried] = held[routes_at + entry]
                _of_arrival(gpus, local, segment, item - segment[0], choices)
                slots[item, top_k] = at
            _fill_slots(choices, first_rows, carried, slots[item])
            for slot in range(top_k):
                if slots[item, slot] >= 0 and not slots[item, slot] & TO_EXPERT:
                    for part in range(3):
                        for k in range(carried):
                            value = choices[part, k if carried > 1 else slot]
                            arena[choices[_ROW, slot], routes_at + part * carried + k] = value


def link_rows(rows: Rows, row_map: RowMap, links: Links) -> Launch:
    arrays = borrow(links.expert_ids, np.int64), *map(Tensor.numpy, links[1:6]), links.stride
    segments = links.table.numpy()[segments_at(links) :].reshape(-1, links.segment_width)
    wire = pointers_of(rows), rows.wire.routes_at // 4, rows.wire.choices
    fixed = arrays, borrow(rows.arena, np.int32), *wire, *map(Tensor.numpy, row_map)

    def launch(step: Step) -> None:
        _link(*fixed, segments[step.first_segment : step.end_segment], step.first_item + step.items)

    return launch
