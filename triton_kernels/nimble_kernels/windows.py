"""Lets the row kernels reach items that lie in a local peer's memory.

On the window route a rank's arena is its *window*: a buffer that the other GPUs of its node have
mapped. An item may then lie in a local peer's window. scatter_rows loads the item from there, and
reduce_rows stores its sum there. Slots always point into this rank's memory.

The location of such an item is `window << ROW_BITS | row`, where window 0 is this rank's.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nimble_kernels.compiler import tl, triton
from nimble_kernels.views import as_bytes

ROW_BITS = 23
WINDOW_ROWS = 1 << ROW_BITS  # the rows of one window that a location can address
MAX_WINDOWS = 1 << (31 - ROW_BITS)
# A kernel can read a global only if it is a constexpr. Without Triton, `tl.constexpr` is None.
_ROW_BITS, _ROW_MASK = map(tl.constexpr or int, (ROW_BITS, WINDOW_ROWS - 1))


class MappedWindows(NamedTuple):
    """The windows of one node, as one rank has mapped them.

    Attributes:
        buffers: One flat uint8 tensor for each window, on a 16-byte boundary. This rank's is first.
        pointers: [windows] int64, the addresses of `buffers`.
        stamps: [windows] int32, the tag of the pass that each window's owner is in (see tags.py).
            It is None in a forward dispatch.
    """

    buffers: list[Tensor]
    pointers: Tensor
    stamps: Tensor | None = None


@triton.jit
def row_pointer(
    arena: tl.tensor,  # [any, ROW_BYTES] uint8
    pointers: tl.tensor,  # [windows] int64, or None without windows
    location: tl.tensor,  # int64
    ROW_BYTES: tl.constexpr,
) -> tl.tensor:
    """Return a uint8 pointer to the row at `location`. It is invalid if `location` is negative."""
    if pointers is None:
        row = arena + location * ROW_BYTES
    else:
        window = tl.load(pointers + (tl.maximum(location, 0) >> _ROW_BITS))
        # Without this hint, loads and stores through a loaded pointer are not vectorised.
        start = tl.multiple_of(window.to(tl.pointer_type(tl.uint8)), 16)
        row = start + (location & _ROW_MASK) * ROW_BYTES
    return row


@triton.jit
def shuffle_item(index: tl.tensor, item_stride: tl.tensor, num_items: tl.tensor) -> tl.tensor:
    """Return which of a launch's items is handled `index`-th.

    Items are sorted by local peer. In that order, all GPUs would access the same peer at once.
    """
    return (index.to(tl.int64) * item_stride % num_items).to(tl.int32)


@triton.jit
def is_padding(item_slots: tl.tensor, K: tl.constexpr, PADDED_K: tl.constexpr) -> tl.tensor:
    """Return whether the item is an arena row that goes nowhere, such as unused fixed capacity."""
    k = tl.arange(0, PADDED_K)
    slots = tl.load(item_slots + k, mask=k < K, other=-1)
    return (tl.max(slots) < 0) & (tl.load(item_slots + K) >= 0)


def window_arguments(windows: MappedWindows | None) -> tuple[Tensor | None, Tensor | None, int]:
    """Return the row kernels' arguments `pointers`, `stamps` and `NUM_WINDOWS`."""
    if windows is None:
        return None, None, 0
    return windows.pointers, windows.stamps, len(windows.buffers)


def as_arena(buffer: Tensor, row_bytes: int) -> Tensor:
    """View a window as rows.

    Args:
        buffer: [any] uint8, one of `MappedWindows.buffers`.
        row_bytes: The length of a row in this pass.

    Returns:
        [rows, row_bytes] uint8, with as many whole rows as fit.
    """
    num_rows = len(buffer) // row_bytes
    return buffer[: num_rows * row_bytes].view(num_rows, row_bytes)


def load_rows(
    arena: Tensor, windows: MappedWindows | None, locations: Tensor, columns: slice
) -> Tensor:
    """Copy some bytes out of the rows at `locations`, for the torch references.

    Args:
        arena: [any, row bytes] uint8.
        windows: The node's windows, on the window route.
        locations: [N] int64, none of them negative.
        columns: The bytes to take from each row.

    Returns:
        [N, bytes] uint8.
    """
    if windows is None:
        return arena[locations, columns]
    rows = arena.new_empty(len(locations), columns.stop - columns.start)
    for window, is_inside in _group_by_window(arena, windows, locations):
        rows[is_inside] = window[locations[is_inside] % WINDOW_ROWS, columns]
    return rows


def store_rows(
    arena: Tensor, windows: MappedWindows | None, locations: Tensor, offset: int, values: Tensor
) -> None:
    """Write values into the rows at `locations`, for the torch references.

    Args:
        arena: [any, row bytes] uint8.
        windows: The node's windows, on the window route.
        locations: [N] int64, none of them negative.
        offset: The byte of each row at which to begin.
        values: [N, ...], any dtype.
    """
    if not len(values):
        return
    values = as_bytes(values.contiguous()).view(len(values), -1)
    columns = slice(offset, offset + values.shape[1])
    if windows is None:
        arena[locations, columns] = values
        return
    for window, is_inside in _group_by_window(arena, windows, locations):
        window[locations[is_inside] % WINDOW_ROWS, columns] = values[is_inside]


def _group_by_window(
    arena: Tensor, windows: MappedWindows, locations: Tensor
) -> list[tuple[Tensor, Tensor]]:
    """Return each window that `locations` refer to, as rows, with a mask of its locations."""
    window_ids = locations >> ROW_BITS
    return [
        (as_arena(windows.buffers[window], arena.shape[1]), window_ids == window)
        for window in torch.unique(window_ids).tolist()
    ]
