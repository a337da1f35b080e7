"""Makes CPU tensors say that they are on CUDA, and patches the calls that name a device."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from tests.cuda.cuda_model import memory
from tests.cuda.cuda_model.memory import block_of, on_device, unchecked
from tests.cuda.cuda_model.streams import CUDA

_CPU, _Real = torch.device("cpu"), torch._C.TensorBase
_FACTORIES = "empty", "zeros", "ones", "full", "rand", "randn", "randint"


def _is_cuda(device: object) -> bool:
    return isinstance(device, int) or str(device).startswith("cuda")


def _to(tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
    if args and isinstance(args[0], Tensor):
        args = args[0].device, args[0].dtype, *args[1:]
    if args and _is_cuda(args[0]):
        args = CUDA, *args[1:]
    if _is_cuda(kwargs.get("device")):
        kwargs["device"] = CUDA
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    options = {"dtype": dtype, "memory_format": memory_format}
    if device is None or _is_cuda(device) == on_device(tensor):
        return _Real.to(tensor, copy=copy, **options)
    with unchecked():
        moved = _Real.to(tensor, copy=True, **options)
    if _is_cuda(device) or non_blocking:
        memory.allocate(moved, pinned=not _is_cuda(device))
    memory.copy(moved, tensor, non_blocking)
    return moved


def _pin_memory(tensor: Tensor) -> Tensor:
    return tensor if block_of(tensor) else memory.allocate(tensor.clone(), pinned=True)


def _numpy(tensor: Tensor) -> Any:
    """The model cannot see what reads the array, so making it counts as the read."""
    if on_device(tensor):
        raise TypeError("A CUDA tensor cannot become a NumPy array. Call Tensor.cpu() first.")
    memory.use_on_host(tensor)
    with unchecked():
        return _Real.numpy(tensor)


def _tolist(tensor: Tensor) -> Any:
    memory.use_on_host(tensor := tensor.cpu())
    with unchecked():
        return _Real.tolist(tensor)


def _allocating(make: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    """Wrap a factory such as torch.zeros, torch.zeros_like or Tensor.new_zeros."""

    @wraps(make)
    def call(*args: Any, device: object = None, pin_memory: bool = False, **kwargs: Any) -> Tensor:
        if device is None and (name.startswith("new_") or name.endswith("_like")):
            device = args[0].device
        with unchecked():
            tensor = make(*args, **kwargs)
        if _is_cuda(device) or pin_memory:
            memory.allocate(tensor, pin_memory)
        if _is_cuda(device) and "empty" not in name:
            memory.launch(name, [], [tensor])
        return tensor

    return call


def _converting(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """torch.tensor and torch.as_tensor build their result on the host, and then copy it."""

    @wraps(make)
    def call(*args: Any, device: object = None, **kwargs: Any) -> Tensor:
        return make(*args, **kwargs).to(device=device)

    return call


def _resize(storage: UntypedStorage, size: int) -> UntypedStorage:
    """Megatron and lending free memory in this way, however many tensors still refer to it."""
    if hasattr(storage, "block"):
        storage.block.free()
        storage.block.span = 0, 0
    torch._C.StorageBase.resize_(storage, size)
    if size and hasattr(storage, "block"):
        with unchecked():
            whole = torch.empty(0, dtype=torch.uint8).set_(storage)
        memory.allocate(whole)
    return storage


def install() -> None:
    """Patch Tensor and torch's factories."""
    Tensor.device = property(lambda tensor: CUDA if on_device(tensor) else _CPU)
    Tensor.is_cuda = property(on_device)
    Tensor.is_cpu = property(lambda tensor: not on_device(tensor))
    Tensor.to, Tensor.numpy, Tensor.tolist = _to, _numpy, _tolist
    Tensor.cpu = lambda tensor: tensor.to(_CPU)
    Tensor.cuda = lambda tensor, device=None, non_blocking=False: tensor.to(
        CUDA, non_blocking=non_blocking
    )
    Tensor.pin_memory, Tensor.record_stream = _pin_memory, memory.record_stream
    UntypedStorage.resize_ = _resize
    for name in (*_FACTORIES, *(f"{each}_like" for each in _FACTORIES), "arange"):
        setattr(torch, name, _allocating(getattr(torch, name), name))
    for name in ("new_empty", "new_zeros", "new_ones", "new_full"):
        setattr(Tensor, name, _allocating(getattr(Tensor, name), name))
    torch.tensor, torch.as_tensor = _converting(torch.tensor), _converting(torch.as_tensor)
    from_dlpack = torch._C._from_dlpack
    torch._C._from_dlpack = lambda capsule: memory.import_memory(from_dlpack(capsule))
