"""copy_segments for CPU tensors."""

import numpy as np
from torch import Tensor

from nimble_kernels.copy_segments import ByteSegments
from nimble_kernels.host.arrays import as_array, copy_array
from nimble_kernels.host.jit import compiled


@compiled
def _copy_segments(
    source: np.ndarray,  # [any] uint8
    arena: np.ndarray,  # [any] uint8
    target: np.ndarray,  # [any] uint8
    table: np.ndarray,  # [segments, 6] int64: step, from_source, read, to_target, write, bytes
) -> None:
    for i in range(len(table)):
        read, write, length = table[i, 2], table[i, 4], table[i, 5]
        read_from = source if table[i, 1] else arena
        write_to = target if table[i, 3] else arena
        copy_array(write_to[write : write + length], read_from[read : read + length])


def copy_segments(
    source: Tensor, arena: Tensor, target: Tensor, segments: ByteSegments, step: int
) -> None:
    """Make the copies of one step of an exchange."""
    table = segments.table[segments.step_starts[step] : segments.step_starts[step + 1]]
    if len(table):
        _copy_segments(*(as_array(tensor, np.uint8) for tensor in (source, arena, target)), table)
