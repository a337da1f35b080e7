"""Imports Triton, or a stand-in if it is not installed.

torch's GPU builds bring Triton with them, under various package names. nimble-moe does not list it
as a dependency, because pip could then replace a vendor's build. With the stand-in, the kernels'
modules can still be imported, and their kernels are never launched.
"""

from typing import Any

__all__ = ["HAS_TRITON", "cdiv", "next_power_of_2", "tl", "triton"]


class _MissingTriton:
    """Stands in for `triton` and `triton.language`. Every attribute but `jit` is None."""

    def __getattr__(self, name: str) -> Any:
        return None

    @staticmethod
    def jit(kernel: Any = None, **options: Any) -> Any:
        """Leave the function as it is, under both `@triton.jit` and `@triton.jit(...)`."""
        return kernel or _MissingTriton.jit


try:
    import triton
    import triton.language as tl

    HAS_TRITON = True
except ImportError:
    triton = tl = _MissingTriton()
    HAS_TRITON = False


def cdiv(count: int, tile: int) -> int:
    """Divide and round up. `triton.cdiv` would add microseconds to every launch."""
    return -(-count // tile)


def next_power_of_2(count: int) -> int:
    """Return the smallest power of two that is at least `count`, quicker than Triton does."""
    return 1 << max(count - 1, 0).bit_length()
