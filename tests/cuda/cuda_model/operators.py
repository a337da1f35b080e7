"""The reads, writes and host syncs of torch's operators, as a dispatch mode sees them.

This mode is at the bottom of the stack of modes, and is left out of the stack's length. So
`run_as_op` and `hidden_from_modes` behave as in a real job, and never hide an operator from it.
"""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils import _python_dispatch

from nimble_moe.transport import custom_ops
from tests.cuda.cuda_model import autograd, memory
from tests.cuda.cuda_model.memory import block_of, on_device, tensors_in
from tests.cuda.cuda_model.streams import on_stream, state

aten = torch.ops.aten
_INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_
_HOST_NEEDS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class _Operators(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the wrapper is slow

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "nimble_moe":  # torch would run its body with this mode turned off
            defined = torch._library.custom_ops.OPDEFS.get(op.name())
            with self:
                return (defined._init_fn if defined else custom_ops._run_body)(*args, **kwargs)
        if op.is_view and op._can_decompose():  # such as `to` inside that body, which may copy
            with self:
                return op.decompose(*args, **kwargs)
        result = op(*args, **kwargs)
        if not op.is_view and torch.Tag.inplace_view not in op.tags:
            names = (argument.name for argument in op._schema.arguments)
            with on_stream(autograd.stream_for(op)):
                _record_operator(
                    op, dict(zip(names, args, strict=False)) | kwargs, tensors_in(result)
                )
        return result


def _record_operator(op: OpOverload, arguments: dict[str, Any], results: list[Tensor]) -> None:
    """Check and record the accesses of an operator that has just run, and any host sync."""
    name, inputs = op.overloadpacket.__name__, tensors_in([*arguments.values()])
    changed = [each.name for each in op._schema.arguments if each.is_write]
    written = tensors_in([arguments.get(each) for each in changed])
    # torch's derivatives put their zeros beside the gradient, which they see on the CPU.
    if not (any(map(on_device, inputs)) if inputs else autograd.is_running()):
        for tensor in inputs:
            memory.use_on_host(tensor, any(tensor is each for each in written))
    elif op is aten.copy_.default and not all(map(on_device, inputs)) and inputs[1].dim():
        memory.copy(*inputs, arguments.get("non_blocking", False))
    else:
        indices = tensors_in(arguments["indices"]) if op.overloadpacket in _INDEXING else []
        data = inputs[:1] if indices else inputs
        memory.require_device(name, [each for each in data if each.dim()])
        new = [memory.allocate(each) for each in results if not block_of(each) and not written]
        takes_only_shapes = name.startswith("new_") or name.endswith("_like")
        if "empty" not in name and op is not aten._unsafe_view.default:
            memory.launch(name, [] if takes_only_shapes else inputs, written + new)
        if _makes_the_host_wait(op, arguments, indices):
            state.current.synchronize()


def _makes_the_host_wait(op: OpOverload, arguments: dict[str, Any], indices: list[Tensor]) -> bool:
    if indices:
        return any(each.dtype == torch.bool or not on_device(each) for each in indices)
    return arguments.get("output_size") is None and not _HOST_NEEDS_VALUES.isdisjoint(op.tags)


def install() -> None:
    """Enter the dispatch mode, and hide it from code that counts modes."""
    depth = torch._C._len_torch_dispatch_stack
    for module in (torch._C, _python_dispatch):
        module._len_torch_dispatch_stack = lambda: max(depth() - 1, 0)
    _Operators().__enter__()
