"""Views of tensors as bytes or integers, so that one kernel can move rows of any dtype."""

import torch
from torch import Tensor

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def aligned(tensor: Tensor) -> Tensor:
    """Make a tensor fit for the kernels. Triton would compile again for another alignment.

    Args:
        tensor: Any shape and dtype.

    Returns:
        The same values, contiguous and on a 16-byte boundary. They are copied only if need be.
    """
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def as_bytes(tensor: Tensor) -> Tensor:
    """View the memory of a tensor as flat bytes.

    Args:
        tensor: Contiguous, of any shape and dtype. A dimension of size 1 may have any stride.

    Returns:
        [tensor.nbytes] uint8.
    """
    flat = tensor if tensor.stride() == (1,) else tensor.as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8)


def as_words(rows: Tensor) -> Tensor:
    """View contiguous rows [N, H] as int32 if a row is a multiple of 4 bytes, and else as int8."""
    if rows.dtype is torch.int32:
        return rows
    shape = rows.shape
    word = torch.int8 if shape[1] * rows.element_size() % 4 else torch.int32
    if rows.stride() != (shape[1], 1):  # a dimension of size 1 may have any stride
        rows = rows.as_strided(shape, (shape[1], 1))
    return rows.view(word)


def as_integers(tensor: Tensor) -> Tensor:
    """View a tensor as signed integers of its element size, which must be at most 8 bytes."""
    return tensor.view(_INTEGER_OF_SIZE[tensor.element_size()])


def bytes_per_row(tensor: Tensor) -> int:
    """Return the size in bytes of `tensor[0]`, even if the tensor has no rows."""
    return tensor.shape[1:].numel() * tensor.element_size()


def rows_in_cache(row_bytes: int) -> int:
    """Return how many rows torch code should take at a time to keep its temporaries near 1 MiB."""
    return max((1 << 20) // row_bytes, 1)
