"""The transpose of scatter_rows: each row becomes the sum of its copies.

One program owns each sum and adds its slots from left to right, in fp32 (fp64 for fp64), then
rounds once. There are no atomics and no fused multiply-adds, so the bits never vary.
"""

import torch
from torch import Tensor

from nimble_kernels.compiler import cdiv, next_power_of_2, tl, triton
from nimble_kernels.tables import RowTree, Step, as_wide_words, only_if, rows_in_cache

SUM_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which rows are weighted and added. Integers are added as they are."""
    return torch.float32 if dtype.is_floating_point and dtype != torch.float64 else dtype


@triton.jit(do_not_specialize=["start", "relays", "landings"])
def _reduce_rows(
    tokens: tl.tensor, arena: tl.tensor, rows: tl.tensor, address: tl.tensor, entry: tl.tensor,
    slots: tl.tensor, start: tl.tensor, relays: tl.tensor, landings: tl.tensor, weights: tl.tensor,
    K: tl.constexpr, H: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    tiles: tl.constexpr = (H + TILE - 1) // TILE
    wide: tl.constexpr = tl.float64 if rows.dtype.element_ty == tl.float64 else tl.float32
    item = start + tl.program_id(0) // tiles
    columns = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    inside = columns < H
    source = tl.where(item < landings, arena, rows)
    target = tl.where(item < relays, tokens, arena) + tl.load(address + item).to(tl.int64) * H
    mine = slots + tl.load(entry + item).to(tl.int64) * K
    total = tl.zeros([TILE], wide)
    for k in tl.static_range(K):  # masks, not branches, so that all the loads are in flight at once
        slot = tl.load(mine + k).to(tl.int64)
        used = only_if(slot >= 0, inside)
        copy = tl.load(source + slot * H + columns, mask=used, other=0.0).to(wide)
        if weights is not None:
            copy *= tl.load(weights + slot, mask=(slot >= 0) & (item >= landings), other=1.0)
        total += copy
    tl.store(target + columns, total.to(rows.dtype.element_ty), mask=inside)


def reduce_rows(
    tokens: Tensor, arena: Tensor, rows: Tensor, tree: RowTree, step: Step, weights: Tensor | None
) -> None:
    """Sum the slots of each of the step's rows.

    `weights` [R], in the accumulator's dtype, scale the experts' rows [R, H] as they are read.
    """
    if rows.dtype not in SUM_DTYPES:
        return reduce_rows_reference(tokens, arena, rows, tree, step, weights)
    if step.start == step.stop:
        return None
    hidden = rows.shape[1]
    tile = min(next_power_of_2(hidden), 1024)
    grid = ((step.stop - step.start) * cdiv(hidden, tile),)
    _reduce_rows[grid](
        tokens, arena, rows, *tree, *step[:3], weights,
        K=tree.slots.shape[1], H=hidden, TILE=tile, enable_fp_fusion=False,
    )  # fmt: skip
    return None


def reduce_rows_reference(
    tokens: Tensor, arena: Tensor, rows: Tensor, tree: RowTree, step: Step, weights: Tensor | None
) -> None:
    wide, hidden = accumulator(rows.dtype), rows.shape[1]
    chunk = rows_in_cache(hidden * wide.itemsize)
    for items, target, source in step.parts(tokens, arena, rows):
        # With used slots moved left and the fullest rows first, each term is one dense addition.
        slots = tree.slots[tree.entry[items]]
        slots = slots.gather(1, (slots < 0).byte().argsort(dim=1, stable=True))
        order = (slots < 0).sum(1).argsort(stable=True)
        address, slots = tree.address[items][order].long(), slots[order]
        words = as_wide_words(target)
        for at, mine in zip(address.split(chunk), slots.split(chunk), strict=True):
            total = torch.zeros(len(at), hidden, dtype=wide, device=rows.device)
            for column, used in zip(mine.T, (mine >= 0).sum(0).tolist(), strict=True):
                if used == 0:
                    break
                copies = source.index_select(0, column[:used]).to(wide)
                if weights is not None and source is rows:
                    copies *= weights[column[:used], None]
                total[:used].add_(copies)
            words.index_copy_(0, at, total.to(target.dtype).view(words.dtype))
