"""Builds small index tables with NumPy, and moves them between the host and the device.

A dispatch may make the host wait for the device only once. So everything here is asynchronous,
except `download`.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def stack_records(dtype: np.dtype, parts: Sequence[tuple]) -> np.ndarray:
    """Build a structured array from several runs of records.

    Args:
        dtype: A structured dtype whose fields all have the same type.
        parts: One tuple for each run, with an array or a constant for each field. The entries of
            a tuple are broadcast against each other and flattened.

    Returns:
        [records] of `dtype`, the runs end to end.
    """
    shapes = [np.broadcast(*columns) for columns in parts]
    table = np.empty((len(parts[0]), sum(shape.size for shape in shapes)), dtype[0])
    start = 0
    for columns, shape in zip(parts, shapes, strict=True):
        part = table[:, start : start + shape.size].reshape(len(table), *shape.shape)
        for i, column in enumerate(columns):
            part[i] = column
        start += shape.size
    return table.T.copy().view(dtype)[:, 0]


def as_matrix(records: np.ndarray) -> np.ndarray:
    """View a structured array as a plain matrix.

    Args:
        records: [N], contiguous, of a structured dtype whose fields all have the same type.

    Returns:
        [N, fields] of that type, in the same memory.
    """
    column = records.dtype[0]
    return records.view(column).reshape(-1, records.itemsize // column.itemsize)


def upload(table: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to a device without making the host wait.

    The copy goes through pinned memory, which torch keeps until the device has read it.

    Args:
        table: Any shape and dtype.
        device: Where the result is needed.

    Returns:
        A contiguous tensor of the same shape and dtype. On a CPU it may share `table`'s memory.
    """
    host = torch.from_numpy(np.ascontiguousarray(table))
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def download(tensor: Tensor) -> np.ndarray:
    """Copy a tensor to the host and wait for it. Pinned memory makes the copy quicker.

    Args:
        tensor: Any shape, of a dtype that NumPy has.

    Returns:
        An array of the same shape and dtype. It shares the memory of a CPU tensor.
    """
    if not tensor.is_cuda:
        return tensor.cpu().numpy()
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return host.copy_(tensor).numpy()


def concat_ranges(starts: np.ndarray, lengths: np.ndarray, device: torch.device) -> Tensor:
    """Concatenate `arange(start, start + length)` for each pair, without making the host wait.

    Args:
        starts: Integers of any shape, read in row-major order.
        lengths: Integers of the same shape.
        device: Where the result is needed.

    Returns:
        [lengths.sum()] int64. Starts (0, 10) with lengths (2, 3) give (0, 1, 10, 11, 12).
    """
    starts, lengths = starts.ravel(), lengths.ravel()
    total = int(lengths.sum())
    shifts, repeats = upload(np.stack([starts - lengths.cumsum() + lengths, lengths]), device)
    return torch.arange(total, device=device) + shifts.repeat_interleave(repeats, output_size=total)


def pad_rows(rows: Tensor, places: Tensor, count: int) -> Tensor:
    """Spread rows over a larger tensor of zeros. This is differentiable.

    Args:
        rows: [N, ...], any dtype.
        places: [N] int64, the distinct index in the result of each row.
        count: The number of rows in the result.

    Returns:
        [count, ...] in the dtype of `rows`.
    """
    return rows.new_zeros(count, *rows.shape[1:]).index_put_((places,), rows)
