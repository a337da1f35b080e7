"""Small Triton functions that several kernels call."""

from nimble_kernels.compiler import tl, triton


@triton.jit
def only_if(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return `mask & condition`. Triton's interpreter cannot broadcast a scalar `condition`."""
    return tl.where(condition, mask, False)


@triton.jit
def find_table_row(
    table: tl.tensor,  # [any, WIDTH] integers, sorted by the first column
    low: tl.tensor,
    high: tl.tensor,
    value: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Binary search: return the last row in [low, high) whose first column is at most `value`."""
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle * WIDTH) <= value
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low
