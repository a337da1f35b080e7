"""Finds an item's row on a CPU, where it may lie in a local peer's window."""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from nimble_kernels.host.jit import compiled
from nimble_kernels.row_map import PassTensors
from nimble_kernels.windows import ROW_BITS, WINDOW_ROWS

_NO_WINDOWS = np.empty(0, np.int64)


def window_pointers(tensors: PassTensors) -> np.ndarray:
    """Return the windows' addresses, [windows] int64. It is empty if the pass uses no windows."""
    return _NO_WINDOWS if tensors.windows is None else tensors.windows.pointers.numpy()


@intrinsic
def _as_pointer(typing_context: Any, address: Any) -> tuple:
    """Cast an integer to a pointer in compiled code, for which numba has no function."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(address), generate


@compiled
def row_at(arena: np.ndarray, pointers: np.ndarray, location: int) -> np.ndarray:
    """Return a view of the row at `location`, with the length and dtype of a row of `arena`."""
    if location < WINDOW_ROWS or not len(pointers):
        return arena[location]
    row_bytes = arena.shape[1] * arena.itemsize
    address = pointers[location >> ROW_BITS] + location % WINDOW_ROWS * row_bytes
    return numba.carray(_as_pointer(address), arena.shape[1], arena.dtype)
