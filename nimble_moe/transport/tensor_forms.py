"""Tensors whose memory is not simply their values: lazy ones, views with a sign, and subclasses."""

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from nimble_moe.errors import NimbleError

_PYTHON = torch._C.DispatchKey.Python


def awaited(tensor: Tensor) -> Tensor:
    """The result of a functional collective, once the stream has waited. Others are unchanged."""
    return tensor.trigger_wait() if type(tensor) is AsyncCollectiveTensor else tensor


def materialized(tensor: Tensor) -> Tensor:
    """A contiguous tensor whose memory holds the values. It is `tensor` itself where that does."""
    tensor = awaited(tensor)
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    elif tensor._is_zerotensor():  # some backward passes give these, which have no memory
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.contiguous()


def is_opaque(tensor: object) -> bool:
    """Whether only torch's dispatcher can read it: a fake or meta tensor, a DTensor and so on."""
    if not isinstance(tensor, Tensor) or type(tensor) is AsyncCollectiveTensor:
        return False
    is_subclass = type(tensor) is not Tensor and torch._C._dispatch_keys(tensor).has(_PYTHON)
    return is_subclass or tensor.is_meta or is_functorch_wrapped_tensor(tensor)


def check_dense(tensor: Tensor, name: str) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise NimbleError(f"{name} is sparse, nested or quantized. Pass a dense tensor.")
    if is_opaque(tensor):
        kind = "meta tensor" if tensor.is_meta else type(tensor).__name__
        raise NimbleError(
            f"{name} is a {kind}, whose memory cannot be read. Pass a plain tensor with values. "
            "For a DTensor, that is to_local()."
        )


def refuse_func_transforms() -> None:
    if torch._C._are_functorch_transforms_active():
        raise NimbleError(
            "torch.func's transforms cannot pass through an exchange, which must read real memory "
            "and cannot be batched. Use torch.autograd.grad, with create_graph=True for higher "
            "orders."
        )
