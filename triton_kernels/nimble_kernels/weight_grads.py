"""The backward pass of weighting rows, in one pass over them and with no fp32 copy."""

import torch
from torch import Tensor

from nimble_kernels.compiler import next_power_of_2, tl, triton
from nimble_kernels.reduce_rows import SUM_DTYPES
from nimble_kernels.tables import rows_in_cache


@triton.jit
def _weight_grads(
    grads: tl.tensor, rows: tl.tensor, weights: tl.tensor, weight_grads: tl.tensor,
    H: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    weight = tl.load(weights + row)
    dot = tl.zeros([TILE], weights.dtype.element_ty)
    for first in range(0, H, TILE):
        columns = first + tl.arange(0, TILE)
        inside = columns < H
        grad = tl.load(grads + row * H + columns, mask=inside, other=0.0).to(dot.dtype)
        dot += grad * tl.load(rows + row * H + columns, mask=inside, other=0.0).to(dot.dtype)
        tl.store(grads + row * H + columns, (grad * weight).to(grads.dtype.element_ty), mask=inside)
    tl.store(weight_grads + row, tl.sum(dot))


def weight_grads(grads: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Given the gradient of `rows * weights`, return the weights' and turn it into the rows'.

    Grads and rows are [R, H]. Weights are [R], in the accumulator's dtype. A dot product is added
    up in another order than the reference's, so here alone the two differ by rounding.
    """
    if rows.dtype not in SUM_DTYPES:
        return weight_grads_reference(grads, rows, weights)
    result = torch.empty_like(weights)
    if len(rows):
        tile = min(next_power_of_2(rows.shape[1]), 1024)
        _weight_grads[(len(rows),)](grads, rows, weights, result, H=rows.shape[1], TILE=tile)
    return result


def weight_grads_reference(grads: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    result = torch.empty_like(weights)
    chunk = rows_in_cache(rows.shape[1] * weights.element_size())
    for first in range(0, len(rows), chunk):
        part = slice(first, first + chunk)
        grad = grads[part].to(weights.dtype)
        result[part] = (grad * rows[part].to(weights.dtype)).sum(1)
        grads[part] = grad * weights[part, None]
    return result
