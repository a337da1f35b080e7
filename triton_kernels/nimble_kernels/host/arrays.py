"""Views a caller's tensors as NumPy arrays, which is what numba takes, and copies between them."""

from types import SimpleNamespace

import numpy as np
from torch import Tensor

from nimble_kernels.host.jit import compiled


def as_array(tensor: Tensor, dtype: type) -> np.ndarray:
    """View the memory of a tensor as an array. Keep the array no longer than the current pass.

    `Tensor.numpy()` would forbid resizing the tensor's storage for good, and Megatron frees
    activations by resizing their storage.

    Args:
        tensor: A contiguous CPU tensor with at least one dimension, of any dtype.
        dtype: The NumPy type as which to read its bytes.

    Returns:
        An array of the tensor's shape, except that the last dimension is counted in `dtype`.
    """
    element = np.dtype(dtype)
    shape = (*tensor.shape[:-1], tensor.shape[-1] * tensor.element_size() // element.itemsize)
    if not tensor.numel():
        return np.empty(shape, element)
    interface = {
        "data": (tensor.data_ptr(), False),
        "shape": shape,
        "typestr": element.str,
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor))


@compiled
def copy_array(target: np.ndarray, source: np.ndarray) -> None:
    """Copy a 1-D array to the start of another, several times quicker than numba's `[:] =`."""
    for i in range(len(source)):
        target[i] = source[i]
