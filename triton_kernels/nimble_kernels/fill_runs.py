"""Expand a few runs, written on the host, into the row-by-row tables that the data kernels read."""

import numpy as np
from torch import Tensor

from nimble_kernels.compiler import tl, triton
from nimble_kernels.tables import as_matrix, find_stretch, first_tiles, only_if, upload

RUN = np.dtype([(name, np.int64) for name in ("length", "value", "at", "stride", "index")])
NO_INDEX = -1
_TILE = 256


@triton.jit(do_not_specialize=["low", "high"])
def _fill_runs(
    table: tl.tensor, indices: tl.tensor, runs: tl.tensor, low: tl.tensor, high: tl.tensor,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    run = runs + find_stretch(runs, low, high, tl.program_id(0), 6) * 6
    i = (tl.program_id(0) - tl.load(run)) * TILE + tl.arange(0, TILE)
    inside = i < tl.load(run + 1)
    index = tl.load(run + 5)
    offsets = tl.load(indices + index + i, mask=only_if(index >= 0, inside), other=0)
    places = tl.load(run + 3) + i * tl.load(run + 4) + offsets
    tl.store(table + places, (tl.load(run + 2) + i).to(tl.int32), mask=inside)


def fill_runs(table: Tensor, indices: Tensor, runs: np.ndarray) -> None:
    """For each run and i below its length: table[at + i * stride + indices[index + i]] = value + i.

    Both tensors are flat int32. A run with NO_INDEX leaves the indices out.
    """
    tiles, columns = first_tiles(runs["length"], _TILE), np.empty((len(runs), 6), np.int64)
    if tiles[-1]:  # an empty run shares its first tile with the next, and so is never found
        columns[:, 0], columns[:, 1:] = tiles[:-1], as_matrix(runs)
        grid = (int(tiles[-1]),)
        _fill_runs[grid](table, indices, upload(columns, table.device), 0, len(runs), TILE=_TILE)


def fill_runs_reference(table: Tensor, indices: Tensor, runs: np.ndarray) -> None:
    lengths = runs["length"]
    i = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    value, at, stride, index = np.repeat(as_matrix(runs)[:, 1:], lengths, axis=0).T
    indexed = np.flatnonzero(index != NO_INDEX)
    places = upload(at + i * stride, table.device)
    offsets = indices[upload((index + i)[indexed], table.device)]
    places[upload(indexed, table.device)] += offsets
    table[places] = upload((value + i).astype(np.int32), table.device)
