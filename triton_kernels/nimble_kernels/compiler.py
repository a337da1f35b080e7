"""Triton, if it is installed. It comes with torch's GPU builds, under one name or another.

So it is no dependency of ours, which could only replace a vendor's. Without it, kernels are defined
and never launched.
"""

from typing import Any

__all__ = ["HAS_TRITON", "cdiv", "next_power_of_2", "tl", "triton"]


class _Absent:
    def __getattr__(self, name: str) -> Any:
        return None

    @staticmethod
    def jit(kernel: Any = None, **options: Any) -> Any:
        return kernel or _Absent.jit


try:
    import triton
    import triton.language as tl

    HAS_TRITON = True
except ImportError:
    triton = tl = _Absent()
    HAS_TRITON = False


def cdiv(count: int, tile: int) -> int:
    """Triton's own takes microseconds, in every launch. So does its next_power_of_2."""
    return -(-count // tile)


def next_power_of_2(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()
