"""Items that lie in another GPU's memory.

On the window route a rank's arena is its *window*, which the other GPUs of its node have mapped. An
item's own row may then lie in one of theirs: scatter_rows loads it from there, and reduce_rows
stores its sum there. Slots always point into this rank's memory.

Such a row's address is `window << ROW_BITS | row`, and window 0 is this rank's own.

Ranks that are in different passes would write over each other's rows, perhaps sparing the tags. So
each *stamps* its window with its pass's tag, and if any stamp differs, every item counts as spoilt.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nimble_kernels.compiler import tl, triton
from nimble_kernels.tables import as_bytes

ROW_BITS = 23
WINDOW_ROWS, MOST_WINDOWS = 1 << ROW_BITS, 1 << 31 - ROW_BITS
_ROW_BITS, _ROW_MASK = map(tl.constexpr or int, (ROW_BITS, WINDOW_ROWS - 1))  # Triton may be absent


class Windows(NamedTuple):
    """A node's windows as one rank sees them, with its own first."""

    buffers: list[Tensor]  # flat uint8, each on a 16-byte boundary
    pointers: Tensor  # [windows] int64: their addresses
    stamps: Tensor | None = None  # [windows] int32, in any pass but a forward dispatch


@triton.jit
def own_row(
    arena: tl.tensor, pointers: tl.tensor, own: tl.tensor, ROW_BYTES: tl.constexpr
) -> tl.tensor:
    """A pointer to the bytes of the row at an int64 address, which may be negative if unused."""
    if pointers is None:
        row = arena + own * ROW_BYTES
    else:
        window = tl.load(pointers + (tl.maximum(own, 0) >> _ROW_BITS))
        # Without this hint, loads and stores through a loaded pointer are not vectorised.
        start = tl.multiple_of(window.to(tl.pointer_type(tl.uint8)), 16)
        row = start + (own & _ROW_MASK) * ROW_BYTES
    return row


@triton.jit
def interleaved(turn: tl.tensor, spread: tl.tensor, items: tl.tensor) -> tl.tensor:
    """The item that a launch takes in that turn.

    Items are listed mate by mate. Taken in that order, all GPUs would queue at the same mate.
    """
    return (turn.to(tl.int64) * spread % items).to(tl.int32)


@triton.jit
def is_unused(mine: tl.tensor, K: tl.constexpr, WIDE_K: tl.constexpr) -> tl.tensor:
    """Whether the item is a row without slots, as the padding of a fixed capacity is."""
    k = tl.arange(0, WIDE_K)
    slots = tl.load(mine + k, mask=k < K, other=-1)
    return (tl.max(slots) < 0) & (tl.load(mine + K) >= 0)


@triton.jit
def check_stamps(stamps: tl.tensor, tag: tl.tensor, STAMPS: tl.constexpr) -> tl.tensor:
    """All bits set if any window has another stamp, and otherwise none."""
    i = tl.arange(0, 32 if STAMPS <= 32 else 256)
    return tl.min(tl.where(tl.load(stamps + i, mask=i < STAMPS, other=tag) == tag, 0, -1))


def window_arguments(windows: Windows | None) -> tuple[Tensor | None, Tensor | None, int]:
    """A kernel's `pointers`, `stamps` and `STAMPS`."""
    if windows is None:
        return None, None, 0
    return windows.pointers, windows.stamps, len(windows.buffers)


def stamps_differ(windows: Windows | None, tag: int) -> bool:
    return (
        windows is not None and windows.stamps is not None and bool((windows.stamps != tag).any())
    )


def load_rows(arena: Tensor, windows: Windows | None, addresses: Tensor, columns: slice) -> Tensor:
    """For the references: a copy of those bytes of the rows at `addresses`."""
    if windows is None:
        return arena[addresses, columns]
    rows = arena.new_empty(len(addresses), columns.stop - columns.start)
    for window, chosen in _by_window(arena, windows, addresses):
        rows[chosen] = window[addresses[chosen] % WINDOW_ROWS, columns]
    return rows


def store_rows(
    arena: Tensor, windows: Windows | None, addresses: Tensor, first: int, rows: Tensor
) -> None:
    """For the references: write `rows`, of any dtype, from each row's byte `first` on."""
    if not len(rows):
        return
    rows = as_bytes(rows.contiguous()).view(len(rows), -1)
    columns = slice(first, first + rows.shape[1])
    if windows is None:
        arena[addresses, columns] = rows
        return
    for window, chosen in _by_window(arena, windows, addresses):
        window[addresses[chosen] % WINDOW_ROWS, columns] = rows[chosen]


def as_arena(buffer: Tensor, row_bytes: int) -> Tensor:
    """A window as [rows, row_bytes]."""
    rows = len(buffer) // row_bytes
    return buffer[: rows * row_bytes].view(rows, row_bytes)


def _by_window(arena: Tensor, windows: Windows, addresses: Tensor) -> list[tuple[Tensor, Tensor]]:
    numbers = addresses >> ROW_BITS
    return [
        (as_arena(windows.buffers[each], arena.shape[1]), numbers == each)
        for each in torch.unique(numbers).tolist()
    ]
