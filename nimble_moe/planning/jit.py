"""numba, set up so that every rank computes the same bits.

Compiled code keeps to + - * / on float64 without fast-math, which IEEE 754 fixes on any CPU.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    try:
        return numba.njit(cache=True, error_model="numpy")(function)
    except RuntimeError:  # nowhere to write the cache: compile in each process instead
        return numba.njit(error_model="numpy")(function)
