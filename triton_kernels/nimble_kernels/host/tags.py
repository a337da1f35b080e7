"""Writes and checks the rows' tags, for CPU tensors.

These functions stop at the first wrong tag. Their callers then repeat the step with the torch
reference, which writes the NaNs.
"""

import numpy as np

from nimble_kernels.host.arrays import as_array
from nimble_kernels.host.jit import compiled
from nimble_kernels.host.windows import row_at, window_pointers
from nimble_kernels.row_map import TO_EXPERT, PassTensors, RowMap


def tag_arguments(tensors: PassTensors, row_map: RowMap) -> tuple:
    """Return the arguments of `scatter_tags` and `reduce_tags` before `first_item`."""
    arena = as_array(tensors.arena, np.int32)
    tag_column = tensors.wire.routes_offset // 4
    return arena, window_pointers(tensors), tag_column, tensors.tag, row_map.slots.numpy()


@compiled
def scatter_tags(
    arena: np.ndarray,  # [any, row bytes / 4] int32
    pointers: np.ndarray,  # [windows] int64
    tag_column: int,
    tag: int,
    slots: np.ndarray,  # [items, K + 1] int32
    first_item: int,
    num_items: int,
) -> bool:
    """Tag the items' copies in the arena. Return False if an item with a copy has a wrong tag."""
    for item in range(first_item, first_item + num_items):
        location = slots[item, -1]
        has_wrong_tag = location >= 0 and row_at(arena, pointers, location)[tag_column] != tag
        for slot in slots[item, :-1]:
            if slot >= 0 and has_wrong_tag:
                return False
            if slot >= 0 and not slot & TO_EXPERT:
                arena[slot >> 2, tag_column] = tag
    return True


@compiled
def reduce_tags(
    arena: np.ndarray,
    pointers: np.ndarray,
    tag_column: int,
    tag: int,
    slots: np.ndarray,
    first_item: int,
    num_items: int,
) -> bool:
    """Tag the items that are arena rows. Return False if a row in their slots has a wrong tag.

    The arguments are as for `scatter_tags`.
    """
    for item in range(first_item, first_item + num_items):
        for slot in slots[item, :-1]:
            if slot >= 0 and not slot & TO_EXPERT and arena[slot >> 2, tag_column] != tag:
                return False
        location = slots[item, -1]
        if location >= 0:
            row_at(arena, pointers, location)[tag_column] = tag
    return True
