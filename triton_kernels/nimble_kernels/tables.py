"""Helpers for the kernels: how tables reach the device, and views of tensors as plain words."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nimble_kernels.compiler import tl, triton

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def stack_records(dtype: np.dtype, parts: Sequence[tuple]) -> np.ndarray:
    """A table of `dtype` from parts that each give its columns, as arrays or as constants."""
    shapes = [np.broadcast(*columns) for columns in parts]
    table, at = np.empty((len(parts[0]), sum(shape.size for shape in shapes)), dtype[0]), 0
    for columns, shape in zip(parts, shapes, strict=True):
        part = table[:, at : at + shape.size].reshape(len(table), *shape.shape)
        for i, column in enumerate(columns):
            part[i] = column
        at += shape.size
    return table.T.copy().view(dtype)[:, 0]


def as_matrix(records: np.ndarray) -> np.ndarray:
    """[records, columns]: a view of records whose columns have one dtype."""
    column = records.dtype[0]
    return records.view(column).reshape(-1, records.itemsize // column.itemsize)


def upload(table: np.ndarray, device: torch.device) -> Tensor:
    """A host table on the device, without a sync. torch keeps pinned memory until it is read."""
    host = torch.from_numpy(np.ascontiguousarray(table))
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def download(tensor: Tensor) -> np.ndarray:
    """A tensor on the host, for which the host waits. Pinned memory makes the copy quicker."""
    if not tensor.is_cuda:
        return tensor.cpu().numpy()
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return host.copy_(tensor).numpy()


def stretches(starts: np.ndarray, lengths: np.ndarray, device: torch.device) -> Tensor:
    """`arange(start, start + length)` for each pair, end to end, on the device without a sync."""
    starts, lengths, total = starts.ravel(), lengths.ravel(), int(lengths.sum())
    shifts, repeats = upload(np.stack([starts - lengths.cumsum() + lengths, lengths]), device)
    return torch.arange(total, device=device) + shifts.repeat_interleave(repeats, output_size=total)


def pad_rows(rows: Tensor, places: Tensor, count: int) -> Tensor:
    """`count` rows: the given ones at their places, and zeros between."""
    return rows.new_zeros(count, *rows.shape[1:]).index_put_((places,), rows)


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous and on a 16-byte boundary. Another alignment would compile another kernel."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def as_bytes(tensor: Tensor) -> Tensor:
    """The memory of a contiguous tensor, flat. Its strides may be anything where a size is 1."""
    flat = tensor if tensor.stride() == (1,) else tensor.as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8)


def bytes_per_row(tensor: Tensor) -> int:
    return tensor.shape[1:].numel() * tensor.element_size()


def as_words(tensor: Tensor, words: tuple[torch.dtype, ...]) -> Tensor:
    """Rows of any dtype, as rows of the first of `words` that divides them."""
    if tensor.dtype is words[0]:
        return tensor
    row_bytes = tensor.shape[1] * tensor.element_size()
    word = next(word for word in words if row_bytes % word.itemsize == 0)
    shape = tensor.shape
    rows = tensor if tensor.stride() == (shape[1], 1) else tensor.as_strided(shape, (shape[1], 1))
    return rows.view(word)


def as_copied(tensor: Tensor) -> Tensor:
    """Rows as scatter_rows moves them."""
    return as_words(tensor, (torch.int32, torch.int8))


def as_integers(tensor: Tensor) -> Tensor:
    """The bits of a tensor whose elements have at most 8 bytes."""
    return tensor.view(_INTEGERS[tensor.element_size()])


def rows_in_cache(row_bytes: int) -> int:
    """How many rows a reference takes at a time, to keep its temporaries small."""
    return max((1 << 20) // row_bytes, 1)


def first_tiles(lengths: np.ndarray, tile: int) -> np.ndarray:
    """For stretches cut into tiles, the number of each one's first tile, and then their count."""
    firsts = np.zeros(len(lengths) + 1, np.int64)
    ((lengths + (tile - 1)) // tile).cumsum(out=firsts[1:])
    return firsts


@triton.jit
def only_if(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`mask & condition` for a scalar condition, which Triton's interpreter cannot broadcast."""
    return tl.where(condition, mask, False)


@triton.jit
def find_stretch(
    table: tl.tensor, low: tl.tensor, high: tl.tensor, tile: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The last of the table's rows low..high whose first column is at most `tile`."""
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle * WIDTH) <= tile
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low
