"""An item's own row, which may lie in another rank's window."""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from nimble_kernels.host.jit import compiled
from nimble_kernels.row_map import Rows
from nimble_kernels.windows import ROW_BITS, WINDOW_ROWS

_NO_WINDOWS = np.empty(0, np.int64)


def pointers_of(rows: Rows) -> np.ndarray:
    return _NO_WINDOWS if rows.windows is None else rows.windows.pointers.numpy()


@intrinsic
def _as_pointer(typing_context: Any, address: Any) -> tuple:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(address), generate


@compiled
def own_row(arena: np.ndarray, pointers: np.ndarray, own: int) -> np.ndarray:
    if own < WINDOW_ROWS or not len(pointers):
        return arena[own]
    address = pointers[own >> ROW_BITS] + own % WINDOW_ROWS * arena.shape[1] * arena.itemsize
    return numba.carray(_as_pointer(address), arena.shape[1], arena.dtype)
