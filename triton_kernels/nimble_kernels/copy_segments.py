"""Copies any number of byte ranges in one launch, for the drop-in all-to-all.

One launch packs, forwards and unpacks the data of all peers for one step of an exchange. Each range
is cut into tiles of equal size and one program copies one tile, so uneven ranges load the GPU
evenly. A *byte segment* is one such range. It is unrelated to the segments of row_map.py.
"""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from nimble_kernels.compiler import tl, triton
from nimble_kernels.device_helpers import find_table_row
from nimble_kernels.tables import as_matrix, upload

BYTE_SEGMENT = np.dtype(
    [
        ("step", np.int64),  # the launch that makes this copy
        ("from_source", np.int64),  # 1 to read the source tensor, 0 to read the arena
        ("read", np.int64),  # the offset to read from
        ("to_target", np.int64),  # 1 to write the target tensor, 0 to write the arena
        ("write", np.int64),  # the offset to write to
        ("bytes", np.int64),  # the length
    ]
)
_STEP_COLUMN, _BYTES_COLUMN = 0, 5
ALIGNMENTS = (16, 4, 1)  # in bytes; the kernel is compiled once for each
_TILE_BYTES = 8192


class ByteSegments:
    """All copies of one exchange, grouped by step.

    Args:
        segments: [any] of `BYTE_SEGMENT`. Within a step, no two segments may write the same byte,
            and none may read a byte that another writes.
        steps: The number of steps in the exchange.
        device: The device of the tensors to copy.

    Attributes:
        table: [segments, 6] int64, the segments that are not empty, sorted by step.
        step_starts: Each step's first row of `table`, and then the number of rows.
        tile_starts: [segments + 1] int64, each segment's first tile, and then the number of tiles.
        offset_bits: The bitwise OR of all offsets and lengths, which shows their common alignment.
    """

    def __init__(self, segments: np.ndarray, steps: int, device: torch.device) -> None:
        table = as_matrix(np.ascontiguousarray(segments))
        table = table[table[:, _BYTES_COLUMN] > 0]
        self.step_starts = [0, len(table)]
        if steps > 1:
            table = table[table[:, _STEP_COLUMN].argsort(kind="stable")]
            self.step_starts = table[:, _STEP_COLUMN].searchsorted(np.arange(steps + 1)).tolist()
        self.table = table
        self.device = device
        self.tile_starts = np.zeros(len(table) + 1, np.int64)
        num_tiles = (table[:, _BYTES_COLUMN] + (_TILE_BYTES - 1)) // _TILE_BYTES
        num_tiles.cumsum(out=self.tile_starts[1:])
        _, _, read, _, write, length = np.bitwise_or.reduce(table).tolist()
        self.offset_bits = read | write | length

    @cached_property
    def on_device(self) -> Tensor:
        """[segments, 6] int64: the table for the kernel, with first tiles in the step's column."""
        table = self.table.copy()
        table[:, _STEP_COLUMN] = self.tile_starts[:-1]
        return upload(table, self.device)


@triton.jit(
    do_not_specialize=["first_segment", "end_segment"],
    do_not_specialize_on_alignment=["source", "arena", "target"],
)
def _copy_segments(
    source: tl.tensor,  # [any] uint8
    arena: tl.tensor,  # [any] uint8
    target: tl.tensor,  # [any] uint8
    table: tl.tensor,  # [segments, 6] int64: first tile, from_source, read, to_target, write, bytes
    first_segment: tl.tensor,
    end_segment: tl.tensor,
    ALIGNMENT: tl.constexpr,  # divides every address and length
    TILE: tl.constexpr,  # in bytes
) -> None:
    """Copy one tile of one segment. The grid is (tiles of this step,)."""
    tile = tl.load(table + first_segment * 6) + tl.program_id(0)
    segment = table + find_table_row(table, first_segment, end_segment, tile, 6) * 6
    read = tl.where(tl.load(segment + 1) != 0, source.to(tl.int64), arena.to(tl.int64))
    write = tl.where(tl.load(segment + 3) != 0, target.to(tl.int64), arena.to(tl.int64))
    tile_offset = (tile - tl.load(segment)) * TILE
    word: tl.constexpr = tl.int32 if ALIGNMENT >= 4 else tl.int8
    word_bytes: tl.constexpr = 4 if ALIGNMENT >= 4 else 1

    # If the compiler sees that addresses and lengths are aligned, it moves 16 bytes at a time.
    read = (read + tl.load(segment + 2) + tile_offset).to(tl.pointer_type(word))
    read = tl.multiple_of(read, ALIGNMENT)
    write = (write + tl.load(segment + 4) + tile_offset).to(tl.pointer_type(word))
    write = tl.multiple_of(write, ALIGNMENT)
    aligned_units = tl.minimum(tl.load(segment + 5) - tile_offset, TILE).to(tl.int32) // ALIGNMENT
    words = tl.arange(0, TILE // word_bytes)
    mask = words < aligned_units * (ALIGNMENT // word_bytes)
    tl.store(write + words, tl.load(read + words, mask=mask), mask=mask)


def copy_segments(
    source: Tensor, arena: Tensor, target: Tensor, segments: ByteSegments, step: int
) -> None:
    """Make the copies of one step of an exchange.

    Args:
        source: [any] uint8, the all-to-all's input. It is only read.
        arena: [any] uint8, the send and receive buffers. It is read and written.
        target: [any] uint8, the all-to-all's output. It is only written.
        segments: The copies of the whole exchange.
        step: The step whose copies to make.
    """
    first, end = segments.step_starts[step], segments.step_starts[step + 1]
    if first == end:
        return
    bits = segments.offset_bits | source.data_ptr() | arena.data_ptr() | target.data_ptr()
    alignment = next(alignment for alignment in ALIGNMENTS if bits % alignment == 0)
    grid = (int(segments.tile_starts[end] - segments.tile_starts[first]),)
    _copy_segments[grid](
        source, arena, target, segments.on_device, first, end, ALIGNMENT=alignment, TILE=_TILE_BYTES
    )


def copy_segments_reference(
    source: Tensor, arena: Tensor, target: Tensor, segments: ByteSegments, step: int
) -> None:
    """Do what `copy_segments` does, in plain torch."""
    reads, writes = [], []
    table = segments.table[segments.step_starts[step] : segments.step_starts[step + 1]].tolist()
    for _, from_source, read, to_target, write, length in table:
        reads.append((source if from_source else arena)[read : read + length])
        writes.append((target if to_target else arena)[write : write + length])
    if table:
        torch._foreach_copy_(writes, reads)
