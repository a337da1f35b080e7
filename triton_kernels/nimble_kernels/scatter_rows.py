"""Pack, fan out and land tokens: each row is read once and written to all of its copies."""

from torch import Tensor

from nimble_kernels.compiler import cdiv, next_power_of_2, tl, triton
from nimble_kernels.tables import RowTree, Step, as_copied, as_wide_words, only_if, rows_in_cache


@triton.jit(do_not_specialize=["start", "relays", "landings"])
def _scatter_rows(
    tokens: tl.tensor, arena: tl.tensor, rows: tl.tensor, address: tl.tensor, entry: tl.tensor,
    slots: tl.tensor, start: tl.tensor, relays: tl.tensor, landings: tl.tensor,
    K: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    tiles: tl.constexpr = (WIDTH + TILE - 1) // TILE
    item = start + tl.program_id(0) // tiles
    columns = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    source = tl.where(item < relays, tokens, arena)
    target = tl.where(item < landings, arena, rows)
    mine = slots + tl.load(entry + item).to(tl.int64) * K
    row = tl.load(source + tl.load(address + item).to(tl.int64) * WIDTH + columns, mask=inside)
    for k in tl.static_range(K):
        slot = tl.load(mine + k).to(tl.int64)
        tl.store(target + slot * WIDTH + columns, row, mask=only_if(slot >= 0, inside))


def scatter_rows(tokens: Tensor, arena: Tensor, rows: Tensor, tree: RowTree, step: Step) -> None:
    """Copy each of the step's rows to its slots. Tokens [T, H], arena [A, H], rows [R, H]."""
    if step.start == step.stop:
        return
    words = as_copied(tokens), as_copied(arena), as_copied(rows)
    width = words[0].shape[1]
    tile = min(next_power_of_2(width), 1024)
    grid = ((step.stop - step.start) * cdiv(width, tile),)
    _scatter_rows[grid](*words, *tree, *step[:3], K=tree.slots.shape[1], WIDTH=width, TILE=tile)


def scatter_part(source: Tensor, address: Tensor, target: Tensor, slots: Tensor) -> None:
    """target[slots[i, k]] = source[address[i]], for the slots that are in use."""
    source, target = as_wide_words(source), as_wide_words(target)
    item, k = (slots >= 0).nonzero(as_tuple=True)
    chunk = rows_in_cache(source.shape[1] * source.element_size())
    reads, writes = address[item].split(chunk), slots[item, k].long().split(chunk)
    for read, write in zip(reads, writes, strict=True):
        target.index_copy_(0, write, source.index_select(0, read))


def scatter_rows_reference(
    tokens: Tensor, arena: Tensor, rows: Tensor, tree: RowTree, step: Step
) -> None:
    for items, source, target in step.parts(tokens, arena, rows):
        scatter_part(source, tree.address[items], target, tree.slots[tree.entry[items]])
