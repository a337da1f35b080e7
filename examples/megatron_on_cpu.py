"""Let megatron-core run on CPUs over gloo, for the examples and the tests.

It patches torch for the whole process. nimble-moe never imports it, and GPUs need none of it.
"""

import contextlib
import os
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist


class _InOrder:
    """A stream or an event. Work on a CPU is in order already."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    wait_stream = wait_event = wait = record = synchronize = __init__

    def record_event(self, event: object = None) -> object:
        return event or self


def _nothing(*args: object, **kwargs: object) -> None:
    pass


def pretend_cpu_is_cuda() -> None:
    """Call it before building a model. Random numbers come from the CPU, so use no dropout."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    torch.compiler.set_stance("force_eager")
    from megatron.core.transformer.moe import moe_utils, token_dispatcher

    cuda, stream, generator = torch.cuda, _InOrder(), torch.Generator()
    cuda.current_device = lambda: torch.device("cpu")
    cuda.Stream = cuda.Event = _InOrder
    cuda.current_stream = lambda device=None: stream
    cuda.stream = lambda stream: contextlib.nullcontext()
    cuda.synchronize = cuda.nvtx.range_push = cuda.nvtx.range_pop = _nothing
    cuda.is_current_stream_capturing = lambda: False
    cuda.get_rng_state = cuda.random.get_rng_state = lambda *_, **__: generator.get_state()
    torch.Tensor.record_stream = _nothing
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self
    for name in ("arange", "empty", "full", "ones", "tensor", "zeros"):
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    dist.all_gather = _uneven_all_gather(dist.all_gather)

    vars(moe_utils).setdefault("te_general_gemm", None)  # unset without Transformer Engine
    token_dispatcher.maybe_move_tensor_to_cpu = lambda value, as_numpy=False, **_: (
        value.numpy() if as_numpy and torch.is_tensor(value) else value
    )


def _on_cpu(factory: Callable) -> Callable:
    @wraps(factory)
    def make(*args: object, **kwargs: object) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


def _uneven_all_gather(even: Callable) -> Callable:
    """Expert tensor parallelism gathers tensors of different lengths, which gloo cannot."""

    def all_gather(
        outputs: list, tensor: torch.Tensor, group: Any = None, async_op: bool = False
    ) -> Any:
        if len({output.shape for output in outputs}) == 1:
            return even(outputs, tensor, group, async_op)
        outputs[dist.get_rank(group)].copy_(tensor)
        for source, output in enumerate(outputs):
            dist.broadcast(output, group=group, group_src=source)
        return None

    return all_gather
