"""numba, set up for kernels. Without fast-math it rounds each product and sum, as torch does."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(function: Callable[..., Any]) -> Any:
    options = {"error_model": "numpy", "nogil": True}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # nowhere to write the cache: compile in each process instead
        return numba.njit(**options)(function)
