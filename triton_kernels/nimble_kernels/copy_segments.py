"""Pack, forward and unpack plain bytes: any number of copies, for all peers, in one launch."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from nimble_kernels.compiler import tl, triton
from nimble_kernels.tables import as_matrix, find_stretch, first_tiles, upload

SEGMENT = np.dtype(
    [(name, np.int64) for name in ("step", "from_source", "read", "to_target", "write", "bytes")]
)
GRAINS = (16, 4, 1)
_TILE_BYTES = 8192


class Segments:
    """The copies of a whole exchange, by step.

    A segment reads from the source or else the arena, and writes to the target or else the arena.
    No two segments of one step write the same byte, and none reads what another writes.
    """

    def __init__(self, segments: np.ndarray, steps: int, device: torch.device) -> None:
        table = as_matrix(np.ascontiguousarray(segments))
        table = table[table[:, 5] > 0]
        self.first = [0, len(table)]
        if steps > 1:
            table = table[table[:, 0].argsort(kind="stable")]
            self.first = table[:, 0].searchsorted(np.arange(steps + 1)).tolist()
        self.table, self.tiles, self.device = table, first_tiles(table[:, 5], _TILE_BYTES), device
        _, _, read, _, write, length = np.bitwise_or.reduce(table).tolist()
        self.offset_bits = read | write | length

    @cached_property
    def on_device(self) -> Tensor:
        """The table, with each segment's first tile in the place of its step."""
        columns = self.table.copy()
        columns[:, 0] = self.tiles[:-1]
        return upload(columns, self.device)


@triton.jit(
    do_not_specialize=["low", "high"], do_not_specialize_on_alignment=["source", "arena", "target"]
)
def _copy_segments(
    source: tl.tensor, arena: tl.tensor, target: tl.tensor, table: tl.tensor, low: tl.tensor,
    high: tl.tensor,
    GRAIN: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    tile = tl.load(table + low * 6) + tl.program_id(0)
    segment = table + find_stretch(table, low, high, tile, 6) * 6
    read = tl.where(tl.load(segment + 1) != 0, source.to(tl.int64), arena.to(tl.int64))
    write = tl.where(tl.load(segment + 3) != 0, target.to(tl.int64), arena.to(tl.int64))
    done = (tile - tl.load(segment)) * TILE
    word: tl.constexpr = tl.int32 if GRAIN >= 4 else tl.int8
    size: tl.constexpr = 4 if GRAIN >= 4 else 1
    # Telling the compiler the grain lets it move 16 bytes at a time.
    read = tl.multiple_of((read + tl.load(segment + 2) + done).to(tl.pointer_type(word)), GRAIN)
    write = tl.multiple_of((write + tl.load(segment + 4) + done).to(tl.pointer_type(word)), GRAIN)
    grains = tl.minimum(tl.load(segment + 5) - done, TILE).to(tl.int32) // GRAIN
    words = tl.arange(0, TILE // size)
    inside = words < grains * (GRAIN // size)
    tl.store(write + words, tl.load(read + words, mask=inside), mask=inside)


def copy_segments(
    source: Tensor, arena: Tensor, target: Tensor, segments: Segments, step: int
) -> None:
    """Make one step's copies. The three tensors are flat uint8."""
    low, high = segments.first[step], segments.first[step + 1]
    if low == high:
        return
    bits = segments.offset_bits | source.data_ptr() | arena.data_ptr() | target.data_ptr()
    grain = next(grain for grain in GRAINS if bits % grain == 0)
    grid = (int(segments.tiles[high] - segments.tiles[low]),)
    _copy_segments[grid](
        source, arena, target, segments.on_device, low, high, GRAIN=grain, TILE=_TILE_BYTES
    )


def copy_segments_reference(
    source: Tensor, arena: Tensor, target: Tensor, segments: Segments, step: int
) -> None:
    reads, writes = [], []
    rows = segments.table[segments.first[step] : segments.first[step + 1]].tolist()
    for _, from_source, read, to_target, write, length in rows:
        reads.append((source if from_source else arena)[read : read + length])
        writes.append((target if to_target else arena)[write : write + length])
    if rows:
        torch._foreach_copy_(writes, reads)
