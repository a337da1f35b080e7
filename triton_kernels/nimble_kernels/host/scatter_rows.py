"""scatter_rows for CPU tensors."""

import numpy as np

from nimble_kernels.fill_slots import SlotInputs
from nimble_kernels.host.arrays import as_array, copy_array
from nimble_kernels.host.fill_slots import fill_slots
from nimble_kernels.host.jit import compiled
from nimble_kernels.host.routing_weights import scatter_weights, weight_arguments
from nimble_kernels.host.tags import scatter_tags, tag_arguments
from nimble_kernels.host.windows import row_at, window_pointers
from nimble_kernels.row_map import TO_EXPERT, ItemRange, Launch, PassTensors, RowMap
from nimble_kernels.scatter_rows import copy_items_reference, scatter_rows_reference
from nimble_kernels.tags import stamps_differ


@compiled
def _scatter_payloads(
    tokens: np.ndarray,  # [T, payload bytes] uint8
    arena: np.ndarray,  # [any, row bytes] uint8
    expert_rows: np.ndarray,  # [R, payload bytes] uint8
    pointers: np.ndarray,  # [windows] int64
    slots: np.ndarray,  # [items, K + 1] int32
    first_item: int,
    num_items: int,
) -> None:
    """Copy each item's payload to its slots."""
    for item in range(first_item, first_item + num_items):
        location = slots[item, -1]
        if location < 0:
            payload = tokens[-1 - location]
        else:
            payload = row_at(arena, pointers, location)[: tokens.shape[1]]
        for slot in slots[item, :-1]:
            if slot >= 0:
                copy_array((expert_rows if slot & TO_EXPERT else arena)[slot >> 2], payload)


def scatter_rows(
    tensors: PassTensors, row_map: RowMap, slot_inputs: SlotInputs | None, fp8: bool
) -> Launch:
    """Return a function that copies one step's items to their slots."""
    if stamps_differ(tensors.windows, tensors.tag):
        return scatter_rows_reference(tensors, row_map, slot_inputs, fp8)
    fill = None if slot_inputs is None else fill_slots(tensors, row_map, slot_inputs)
    tag_args = tag_arguments(tensors, row_map) if slot_inputs is None else ()
    weight_args = None if tensors.weights is None else weight_arguments(tensors, row_map)
    payload_args = (
        as_array(tensors.tokens, np.uint8),
        as_array(tensors.arena, np.uint8),
        as_array(tensors.expert_rows, np.uint8),
        window_pointers(tensors),
        row_map.slots.numpy(),
    )

    def launch(step: ItemRange) -> None:
        if fill is not None:
            fill(step)
        elif fp8 or not scatter_tags(*tag_args, step.first_item, step.items):
            scatter_rows_reference(tensors, row_map, None, fp8)(step)
            return
        if fp8:
            copy_items_reference(tensors, row_map, step, fp8)
            return
        if weight_args is not None:
            scatter_weights(*weight_args, step.first_item, step.items)
        _scatter_payloads(*payload_args, step.first_item, step.items)

    return launch
