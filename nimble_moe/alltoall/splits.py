"""Checks an all-to-all's tensors and split sizes: first on one rank, and then between ranks.

torch leaves a mismatch between ranks to the backend, which may hang or corrupt the output. Here all
ranks' splits are gathered for planning anyway, so a mismatch becomes an error that names the ranks.
"""

import operator
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nimble_kernels.views import bytes_per_row
from nimble_moe.errors import NimbleError
from nimble_moe.transport.tensor_forms import check_dense

# The rows for each rank, as a list, a tuple, an array or a tensor. None means equal splits.
SplitSizes = Iterable[int] | None

_MAX_SPLIT = (1 << 62) - 1
_MEMORY_FORMATS = torch.contiguous_format, torch.channels_last, torch.channels_last_3d


class Side(NamedTuple):
    """The input or the output of an all-to-all on one rank.

    Attributes:
        splits: The number of rows for each rank, or from each rank.
        row_bytes: The size of a row.
    """

    splits: list[int]
    row_bytes: int

    @property
    def bytes(self) -> list[int]:
        """The splits in bytes."""
        return [rows * self.row_bytes for rows in self.splits]


def parse_split_sizes(sizes: SplitSizes, name: str) -> list[int]:
    """Convert split sizes to a list of ints.

    Args:
        sizes: What the caller passed.
        name: "input" or "output", for the error message.

    Returns:
        The sizes. The list is empty if `sizes` is None or empty, which both mean equal splits.

    Raises:
        NimbleError: If a size is negative or is not an integer.
    """
    listed = sizes.tolist() if isinstance(sizes, np.ndarray | Tensor) else sizes
    try:
        numbers = [] if listed is None else [operator.index(size) for size in listed]
        if all(0 <= number <= _MAX_SPLIT for number in numbers):
            return numbers
    except TypeError:
        pass
    raise NimbleError(f"{name}_split_sizes must list whole numbers, none negative: got {listed}.")


def side_of(tensor: Tensor, sizes: SplitSizes, size: int, name: str) -> Side:
    """Check a tensor against its split sizes, on this rank only.

    Args:
        tensor: [rows, ...]: the all-to-all's input or output.
        sizes: Its split sizes.
        size: The number of ranks in the group.
        name: "input" or "output", for error messages.

    Returns:
        The tensor's splits, with equal splits written out, and its row size.

    Raises:
        NimbleError: If the tensor is not dense, or the splits do not fit it or the group.
    """
    if not isinstance(tensor, Tensor) or tensor.dim() == 0:
        raise NimbleError(f"{name} must be a dense tensor with at least one dimension.")
    check_dense(tensor, name)
    splits, rows = parse_split_sizes(sizes, name), len(tensor)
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


def check_output_matches(output: Tensor, input: Tensor) -> None:
    """Raise a NimbleError unless `output` is contiguous and has the dtype and device of `input`.

    As in torch, a complex tensor matches its real view.
    """
    if (output.dtype.to_real(), output.device) != (input.dtype.to_real(), input.device):
        raise NimbleError(
            f"output is {output.dtype} on {output.device} and input is {input.dtype} on "
            f"{input.device}. Give them the same dtype and device."
        )
    if not any(output.is_contiguous(memory_format=layout) for layout in _MEMORY_FORMATS):
        raise NimbleError("output is not contiguous. Pass a contiguous tensor.")


def pack_record(sent: Side, received: Side) -> np.ndarray:
    """Return this rank's record for the count gather: [2 + 2 * ranks] int64."""
    return np.array([sent.row_bytes, received.row_bytes, *sent.splits, *received.splits], np.int64)


def traffic_from_records(records: np.ndarray, ranks: list[int]) -> np.ndarray:
    """Build the traffic matrix, and check that each receiver expects what its senders send.

    Args:
        records: [ranks, 2 + 2 * ranks] int64: every rank's `pack_record`.
        ranks: The group's global ranks, for error messages.

    Returns:
        [sources, destinations] int64 bytes.

    Raises:
        NimbleError: For the first pair of ranks that disagree. All ranks find the same pair.
    """
    size = len(ranks)
    input_row_bytes, output_row_bytes = records[:, 0], records[:, 1]
    # Both are [sources, destinations].
    rows_sent, rows_expected = records[:, 2 : 2 + size], records[:, 2 + size :].T
    traffic = rows_sent * input_row_bytes[:, None]
    mismatches = np.argwhere(traffic != rows_expected * output_row_bytes)
    if not len(mismatches):
        return traffic

    source, destination = mismatches[0]
    sent, expected = rows_sent[source, destination], rows_expected[source, destination]
    if input_row_bytes[source] != output_row_bytes[destination] and sent and expected:
        raise NimbleError(
            f"Row sizes differ: rank {ranks[source]} sends rows of {input_row_bytes[source]} "
            f"bytes, and rank {ranks[destination]} expects rows of "
            f"{output_row_bytes[destination]}. Give input and output the same trailing shape on "
            "every rank."
        )
    raise NimbleError(
        f"Splits differ between ranks: rank {ranks[source]} sends {sent} rows to rank "
        f"{ranks[destination]}, which expects {expected}. Entry {destination} of the sender's "
        f"input_split_sizes must equal entry {source} of the receiver's output_split_sizes."
    )
