"""The arguments of an all-to-all: checked on one rank, then against those of all the others."""

import operator
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nimble_kernels.tables import bytes_per_row
from nimble_moe.errors import NimbleError
from nimble_moe.transport.tensor_forms import check_dense

SplitSizes = Iterable[int] | None
_USUAL = {torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.uint8}
_MEMORY_FORMATS = torch.contiguous_format, torch.channels_last, torch.channels_last_3d


class Side(NamedTuple):
    """One rank's input or output: how many rows for each peer, and the size of a row."""

    splits: list[int]
    row_bytes: int

    @property
    def bytes(self) -> list[int]:
        return [rows * self.row_bytes for rows in self.splits]


def check_tensor(tensor: object, name: str) -> None:
    if not isinstance(tensor, Tensor) or tensor.dim() == 0:
        raise NimbleError(f"{name} must be a dense tensor with at least one dimension.")
    check_dense(tensor, name)


def whole_numbers(sizes: SplitSizes, name: str) -> list[int]:
    """Split sizes from a list, an array or a tensor. None, or none at all, means equal splits."""
    listed = sizes.tolist() if isinstance(sizes, np.ndarray | Tensor) else sizes
    try:
        numbers = [] if listed is None else [operator.index(size) for size in listed]
        if all(0 <= number < 1 << 62 for number in numbers):
            return numbers
    except TypeError:
        pass
    raise NimbleError(f"{name}_split_sizes must list whole numbers, none negative: got {listed}.")


def side_of(tensor: Tensor, sizes: SplitSizes, size: int, name: str) -> Side:
    check_tensor(tensor, name)
    splits, rows = whole_numbers(sizes, name), len(tensor)
    if not splits and rows % size:
        raise NimbleError(
            f"{name} has {rows} rows, which {size} ranks cannot share equally. "
            f"Pass {name}_split_sizes."
        )
    splits = splits or [rows // size] * size
    if len(splits) != size:
        raise NimbleError(
            f"{name}_split_sizes has {len(splits)} entries. Give one for each of the {size} ranks."
        )
    if sum(splits) != rows:
        raise NimbleError(
            f"{name}_split_sizes add up to {sum(splits)}, but {name} has {rows} rows. "
            "Make them equal."
        )
    return Side(splits, bytes_per_row(tensor))


def check_pair(output: Tensor, input: Tensor) -> None:
    if (output.dtype.to_real(), output.device) != (input.dtype.to_real(), input.device):
        raise NimbleError(
            f"output is {output.dtype} on {output.device} and input is {input.dtype} on "
            f"{input.device}. Give them the same dtype and device."
        )
    if not any(output.is_contiguous(memory_format=each) for each in _MEMORY_FORMATS):
        raise NimbleError("output is not contiguous. Pass a contiguous tensor.")


def as_stock_takes(
    output: Tensor, input: Tensor, received: SplitSizes, sent: SplitSizes, size: int
) -> tuple[list[int], list[int]] | None:
    """Both lists of splits, if a quick look shows that torch's own call needs nothing changed."""
    if type(output) is not Tensor or type(input) is not Tensor or input.dtype not in _USUAL:
        return None
    plain = input.is_contiguous() and output.is_contiguous() and input.dim() and output.dim()
    if not (plain and input.dtype is output.dtype and input.device == output.device):
        return None
    length, apart = input.nbytes, input.data_ptr() - output.data_ptr()
    if -length < apart < output.nbytes or input.is_neg() or output.is_neg() or not length:
        return None
    both = _rows(received, output.shape[0], size), _rows(sent, input.shape[0], size)
    return both if all(both) else None


def _rows(splits: SplitSizes, rows: int, size: int) -> list[int]:
    if splits is None:
        return [] if rows % size else [rows // size] * size
    fits = type(splits) is list and len(splits) == size and set(map(type, splits)) == {int}
    return splits if fits and sum(splits) == rows and min(splits) >= 0 else []  # type: ignore[return-value]


def to_numbers(sent: Side, received: Side) -> np.ndarray:
    return np.array([sent.row_bytes, received.row_bytes, *sent.splits, *received.splits], np.int64)


def traffic_from(numbers: np.ndarray, ranks: list[int]) -> np.ndarray:
    """[sources, destinations] bytes, from all ranks' numbers, if senders and receivers agree."""
    size = len(ranks)
    sent_row, received_row = numbers[:, 0], numbers[:, 1]
    sent, expected = numbers[:, 2 : 2 + size], numbers[:, 2 + size :].T
    traffic = sent * sent_row[:, None]
    for s, d in np.argwhere(traffic != expected * received_row)[:1]:
        if sent_row[s] != received_row[d] and sent[s, d] and expected[s, d]:
            raise NimbleError(
                f"Row sizes differ: rank {ranks[s]} sends rows of {sent_row[s]} bytes, and rank "
                f"{ranks[d]} expects rows of {received_row[d]}. Give input and output the same "
                "trailing shape on every rank."
            )
        raise NimbleError(
            f"Splits differ between ranks: rank {ranks[s]} sends {sent[s, d]} rows to rank "
            f"{ranks[d]}, which expects {expected[s, d]}. Entry {d} of the sender's "
            f"input_split_sizes must equal entry {s} of the receiver's output_split_sizes."
        )
    return traffic
