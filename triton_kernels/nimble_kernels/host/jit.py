"""The decorator that compiles the CPU kernels with numba, and caches them on disk.

Fast-math is off, so each product and sum is rounded as it is in torch.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))
_FINGERPRINT = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:8]


def compiled(function: Callable[..., Any]) -> Any:
    """Compile a function at its first call. It releases the GIL while it runs."""
    # numba notices edits to the function's own file only. The name is part of its cache's key.
    function.__qualname__ += f"-{_FINGERPRINT}"
    options = {"error_model": "numpy", "nogil": True}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # no folder can hold the cache, so each process compiles
        return numba.njit(**options)(function)
