"""Resolves or refuses tensors whose memory does not simply hold their values.

The kernels and collectives read raw memory. That would give wrong results for the pending result
of a functional collective, for a view that is lazily conjugated or negated, and for a subclass such
as DTensor.
"""

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from nimble_moe.errors import NimbleError

_PYTHON_KEY = torch._C.DispatchKey.Python


def wait_if_async(tensor: Tensor) -> Tensor:
    """Make the current stream wait if a tensor is the pending result of a functional collective.

    Args:
        tensor: Any tensor.

    Returns:
        The plain tensor inside an `AsyncCollectiveTensor`, and otherwise `tensor` itself.
    """
    return tensor.trigger_wait() if type(tensor) is AsyncCollectiveTensor else tensor


def materialized(tensor: Tensor) -> Tensor:
    """Put a tensor's values into plain memory.

    Args:
        tensor: Any tensor that passes `check_dense`.

    Returns:
        A contiguous tensor of the same shape and dtype whose memory holds the values. It is
        `tensor` itself if that needs no change.
    """
    tensor = wait_if_async(tensor)
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    elif tensor._is_zerotensor():  # some backward passes give these, which have no memory
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.contiguous()


def is_opaque(tensor: object) -> bool:
    """Test for a tensor whose values only torch's dispatcher can read.

    Args:
        tensor: Any object.

    Returns:
        True for a fake or meta tensor, a DTensor or similar subclass, or a torch.func wrapper.
    """
    if not isinstance(tensor, Tensor) or type(tensor) is AsyncCollectiveTensor:
        return False
    is_subclass = type(tensor) is not Tensor and torch._C._dispatch_keys(tensor).has(_PYTHON_KEY)
    return is_subclass or tensor.is_meta or is_functorch_wrapped_tensor(tensor)


def check_dense(tensor: Tensor, name: str) -> None:
    """Refuse a tensor whose memory cannot be read as a dense array.

    Args:
        tensor: The caller's argument.
        name: The argument's name, for the error message.

    Raises:
        NimbleError: The tensor is sparse, nested, quantized or opaque (see `is_opaque`).
    """
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise NimbleError(f"{name} is sparse, nested or quantized. Pass a dense tensor.")
    if is_opaque(tensor):
        kind = "meta tensor" if tensor.is_meta else type(tensor).__name__
        raise NimbleError(
            f"{name} is a {kind}, whose memory cannot be read. Pass a plain tensor with values. "
            "For a DTensor, that is to_local()."
        )


def refuse_func_transforms() -> None:
    """Refuse to run inside a torch.func transform, such as `vmap` or `grad`.

    Raises:
        NimbleError: A transform is active.
    """
    if torch._C._are_functorch_transforms_active():
        raise NimbleError(
            "torch.func's transforms cannot pass through an exchange, which must read real memory "
            "and cannot be batched. Use torch.autograd.grad, with create_graph=True for higher "
            "orders."
        )
