"""A caller's tensor as an array, for the length of one launch."""

from types import SimpleNamespace

import numpy as np
from torch import Tensor


def borrow(tensor: Tensor, dtype: type) -> np.ndarray:
    """The memory of a contiguous tensor, with its last dimension counted in `dtype`.

    Tensor.numpy() would forbid resizing the storage for good, and that is how Megatron frees it.
    """
    kind = np.dtype(dtype)
    shape = (*tensor.shape[:-1], tensor.shape[-1] * tensor.element_size() // kind.itemsize)
    if not tensor.numel():
        return np.empty(shape, kind)
    memory = {"data": (tensor.data_ptr(), False), "shape": shape, "typestr": kind.str, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=memory, owner=tensor))
