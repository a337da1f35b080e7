"""Fills the slots of a forward dispatch, for CPU tensors.

While an item is handled, its choices are the columns of one scratch matrix, `choices` [5, K] int64,
in the order of its slots.
"""

import numpy as np

from nimble_kernels.count_routes import EXPERT, GPU, NODE
from nimble_kernels.fill_slots import (
    FAN_OUT,
    FIRST_ITEM_COLUMN,
    KIND_COLUMN,
    OWN_GPU,
    RELAY,
    SEGMENT_HEAD,
    SOURCE_COLUMN,
    START_COLUMN,
    TOKENS,
    SlotInputs,
    segments_offset,
)
from nimble_kernels.host.arrays import as_array
from nimble_kernels.host.counts import key_of
from nimble_kernels.host.jit import compiled
from nimble_kernels.host.windows import row_at, window_pointers
from nimble_kernels.row_map import NEW_SUM, TO_EXPERT, ItemRange, Launch, PassTensors, RowMap

# The rows of `choices`: the three parts of a route, the arena row that the choice goes to, and the
# partial sum that it belongs to.
_EXPERT, _EXPERT_PLACE, _GPU_PLACE, _ARENA_ROW, _SUM_ID = range(5)
_NOWHERE, _LOCAL_EXPERT = -1, -2  # the values of _ARENA_ROW for a choice that goes to no arena row
_GPU_TARGET, _GPU_SUM_ID, _GPU_LOCAL_INDEX = range(3)  # the columns of `SlotInputs.gpus`


@compiled
def _route_token(
    inputs: tuple, position: int, token: int, order: np.ndarray, choices: np.ndarray
) -> None:
    """Fill `order` [K] and `choices` for the token at `position` in the shuffled order."""
    expert_ids, keys, places, rows_before, gpus, table, _ = inputs
    num_tokens = len(expert_ids)
    num_experts = len(keys)
    num_blocks = rows_before.shape[1]
    for k in range(len(order)):  # an insertion sort by key
        key = key_of(expert_ids[token, k], keys)
        j = k
        while j and key_of(expert_ids[token, order[j - 1]], keys) > key:
            order[j] = order[j - 1]
            j -= 1
        order[j] = k

    expert_block = ((token + 1) * num_blocks - 1) // num_tokens
    target_block = ((position + 1) * num_blocks - 1) // num_tokens
    for j, k in enumerate(order):
        expert = expert_ids[token, k]
        choices[_EXPERT, j] = expert
        if expert < 0:
            continue
        gpu = expert // (num_experts // len(gpus))
        gpu_list = num_experts + 1 + gpu
        target = gpus[gpu, _GPU_TARGET]
        choices[_SUM_ID, j] = gpus[gpu, _GPU_SUM_ID]
        choices[_EXPERT_PLACE, j] = rows_before[expert, expert_block] + places[EXPERT, token, k]
        choices[_GPU_PLACE, j] = rows_before[gpu_list, target_block] + places[GPU, token, k]
        if target == OWN_GPU:
            choices[_ARENA_ROW, j] = _LOCAL_EXPERT
        else:
            place = places[NODE if target >= len(gpus) else GPU, token, k]
            choices[_ARENA_ROW, j] = table[num_experts + target * num_blocks + target_block] + place


@compiled
def _route_arrived_row(
    gpus: np.ndarray, local_experts: int, segment: np.ndarray, offset: int, choices: np.ndarray
) -> None:
    """Complete `choices`, which holds the routes of the row at `offset` within `segment`."""
    for j in range(choices.shape[1]):
        if choices[_EXPERT, j] < 0:
            continue
        gpu = choices[_EXPERT, j] // local_experts
        local_peer = gpus[gpu, _GPU_LOCAL_INDEX]
        choices[_SUM_ID, j] = gpu
        if segment[KIND_COLUMN] == RELAY:
            choices[_ARENA_ROW, j] = segment[SEGMENT_HEAD] + offset
        elif gpus[gpu, _GPU_TARGET] == OWN_GPU:
            choices[_ARENA_ROW, j] = _LOCAL_EXPERT
        elif segment[KIND_COLUMN] == FAN_OUT and local_peer >= 0:
            choices[_ARENA_ROW, j] = segment[SEGMENT_HEAD + local_peer] + choices[_GPU_PLACE, j]


@compiled
def _encode_slots(
    choices: np.ndarray, first_rows: np.ndarray, row_choices: int, item_slots: np.ndarray
) -> None:
    """Write one item's slots. Choices that share an arena row or a partial sum are adjacent."""
    last_row = last_sum_id = _NOWHERE
    for j in range(choices.shape[1]):
        row, sum_id = choices[_ARENA_ROW, j], choices[_SUM_ID, j]
        if row == _NOWHERE:
            item_slots[j] = -1
            continue
        flags = NEW_SUM if sum_id != last_sum_id or row_choices < choices.shape[1] else 0
        if row == _LOCAL_EXPERT:
            first_row = first_rows[choices[_EXPERT, j] % len(first_rows)]
            item_slots[j] = (first_row + choices[_EXPERT_PLACE, j]) * 4 + TO_EXPERT + flags
        else:
            item_slots[j] = -2 - row if row == last_row else row * 4 + flags
        last_row, last_sum_id = row, sum_id


@compiled
def _fill_slots(
    inputs: tuple,  # the fields of SlotInputs up to `stride`, with arrays for tensors
    arena: np.ndarray,  # [any, row bytes / 4] int32
    pointers: np.ndarray,  # [windows] int64
    routes_column: int,
    row_choices: int,  # WireFormat.choices
    slots: np.ndarray,  # [items, K + 1] int32, written
    order: np.ndarray,  # [T, K] int32, written
    segments: np.ndarray,  # [any, segment_width] int32, the segments of this step
    end_item: int,
) -> None:
    """Fill the slots of all items in `segments`, and write the routes of their copies."""
    _, keys, _, _, gpus, table, stride = inputs
    top_k = order.shape[1]
    local_experts = len(keys) // len(gpus)
    choices = np.zeros((5, top_k), np.int64)
    for i, segment in enumerate(segments):
        source = segment[SOURCE_COLUMN]
        first_rows = table[source * local_experts : (source + 1) * local_experts]
        first = segment[FIRST_ITEM_COLUMN]
        end = segments[i + 1, FIRST_ITEM_COLUMN] if i + 1 < len(segments) else end_item
        for item in range(first, end):
            position = segment[START_COLUMN] + item - first
            for j in range(top_k):
                choices[_EXPERT, j] = choices[_ARENA_ROW, j] = _NOWHERE
            if segment[KIND_COLUMN] == TOKENS:
                token = position * stride % len(order)
                _route_token(inputs, position, token, order[token], choices)
                slots[item, top_k] = -1 - token
            else:
                item_row = row_at(arena, pointers, position)
                for entry in range(3 * row_choices):
                    value = item_row[routes_column + entry]
                    choices[entry // row_choices, entry % row_choices] = value
                _route_arrived_row(gpus, local_experts, segment, item - first, choices)
                slots[item, top_k] = position
            _encode_slots(choices, first_rows, row_choices, slots[item])

            for j in range(top_k):  # write the routes into the copies
                if slots[item, j] >= 0 and not slots[item, j] & TO_EXPERT:
                    for part in range(3):
                        for k in range(row_choices):
                            column = routes_column + part * row_choices + k
                            value = choices[part, k if row_choices > 1 else j]
                            arena[choices[_ARENA_ROW, j], column] = value


def fill_slots(tensors: PassTensors, row_map: RowMap, inputs: SlotInputs) -> Launch:
    """Return a function that fills the slots of one step's items."""
    table = inputs.table.numpy()
    segments = table[segments_offset(inputs) :].reshape(-1, inputs.segment_width)
    input_arrays = (
        as_array(inputs.expert_ids, np.int64),
        inputs.keys.numpy(),
        inputs.places.numpy(),
        inputs.rows_before.numpy(),
        inputs.gpus.numpy(),
        table,
        inputs.stride,
    )
    pass_arguments = (
        input_arrays,
        as_array(tensors.arena, np.int32),
        window_pointers(tensors),
        tensors.wire.routes_offset // 4,
        tensors.wire.choices,
        row_map.slots.numpy(),
        row_map.order.numpy(),
    )

    def launch(step: ItemRange) -> None:
        step_segments = segments[step.first_segment : step.end_segment]
        _fill_slots(*pass_arguments, step_segments, step.first_item + step.items)

    return launch
