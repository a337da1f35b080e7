"""The backward pass of multiplying the experts' rows by their routing weights.

One pass over the rows gives both gradients, and no fp32 copy of the rows is made.
"""

import torch
from torch import Tensor

from nimble_kernels.compiler import next_power_of_2, tl, triton
from nimble_kernels.reduce_rows import SUM_DTYPES
from nimble_kernels.views import rows_in_cache

_MAX_TILE = 1024  # the columns that a program takes at a time


@triton.jit
def _weight_grads(
    grads: tl.tensor,  # [R, H] floating point, read and overwritten
    rows: tl.tensor,  # [R, H], in the same dtype
    weights: tl.tensor,  # [R] fp32 or fp64
    weight_grads: tl.tensor,  # [R], in the dtype of `weights`, written
    H: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Compute both gradients for one row. The grid is (R,)."""
    row = tl.program_id(0).to(tl.int64)
    weight = tl.load(weights + row)
    dot = tl.zeros([TILE], weights.dtype.element_ty)
    for first in range(0, H, TILE):
        columns = first + tl.arange(0, TILE)
        mask = columns < H
        grad = tl.load(grads + row * H + columns, mask=mask, other=0.0).to(dot.dtype)
        dot += grad * tl.load(rows + row * H + columns, mask=mask, other=0.0).to(dot.dtype)
        tl.store(grads + row * H + columns, (grad * weight).to(grads.dtype.element_ty), mask=mask)
    tl.store(weight_grads + row, tl.sum(dot))


def weight_grads(grads: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Backpropagate through `rows * weights[:, None]`.

    The kernel adds each dot product in a different order than the reference. So this is the only
    operation whose result differs from its reference's, by rounding.

    Args:
        grads: [R, H], the gradient of the product. It is overwritten with the gradient of `rows`.
        rows: [R, H], in the dtype of `grads`.
        weights: [R], in `accumulator_dtype(rows.dtype)`.

    Returns:
        [R] in the dtype of `weights`: their gradient.
    """
    if rows.dtype not in SUM_DTYPES:
        return weight_grads_reference(grads, rows, weights)
    result = torch.empty_like(weights)
    num_rows, hidden = rows.shape
    if num_rows:
        tile = min(next_power_of_2(hidden), _MAX_TILE)
        _weight_grads[num_rows,](grads, rows, weights, result, H=hidden, TILE=tile)
    return result


def weight_grads_reference(grads: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Do what `weight_grads` does, in plain torch."""
    result = torch.empty_like(weights)
    batch_rows = rows_in_cache(rows.shape[1] * weights.element_size())
    for first in range(0, len(rows), batch_rows):
        batch = slice(first, first + batch_rows)
        grad = grads[batch].to(weights.dtype)
        result[batch] = (grad * rows[batch].to(weights.dtype)).sum(1)
        grads[batch] = grad * weights[batch, None]
    return result
