"""numba, set up so that every rank computes the same bits.

Compiled code keeps to + - * / on float64 without fast-math, which IEEE 754 fixes on any CPU.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# numba renews a cached function when its own file changes, but not when one that it calls does.
_SOURCES = hashlib.sha256(
    b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))
)
_INNER = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}


def compiled(function: Function) -> Function:
    """For a function that Python calls, or that allocates."""
    function.__qualname__ += f"-{_SOURCES.hexdigest()[:8]}"  # it names the cache's files
    with suppress(RuntimeError):  # nowhere to write the cache: compile in each process instead
        return numba.njit(cache=True, error_model="numpy")(function)
    return numba.njit(error_model="numpy")(function)


def inner(function: Function) -> Function:
    """For one that only compiled code calls and that allocates nothing, so counts no references."""
    return numba.njit(error_model="numpy", **_INNER)(function)


def inlined(function: Function) -> Function:
    """For a small `inner` one in a hot loop, where passing its arrays costs more than its work."""
    return numba.njit(error_model="numpy", forceinline=True, **_INNER)(function)
