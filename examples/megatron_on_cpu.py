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


class _FakeStreamOrEvent:
    """Stands in for a CUDA stream or event. A CPU runs work in order, so nothing needs to wait."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    wait_stream = wait_event = wait = record = synchronize = __init__

    def record_event(self, event: object = None) -> object:
        """Return the event, as torch.cuda.Stream.record_event does."""
        return event or self


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


def pretend_cpu_is_cuda() -> None:
    """Patch torch and Megatron so that their CUDA calls work on the CPU.

    Call it before building a model. Use no dropout, since Megatron's tracking of CUDA random states
    has no effect on the CPU's random numbers.
    """
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    torch.compiler.set_stance("force_eager")
    from megatron.core.transformer.moe import moe_utils, token_dispatcher

    cuda = torch.cuda
    stream = _FakeStreamOrEvent()
    generator = torch.Generator()
    cuda.current_device = lambda: torch.device("cpu")
    cuda.Stream = cuda.Event = _FakeStreamOrEvent
    cuda.current_stream = lambda device=None: stream
    cuda.stream = lambda stream: contextlib.nullcontext()
    cuda.synchronize = cuda.nvtx.range_push = cuda.nvtx.range_pop = _do_nothing
    cuda.is_current_stream_capturing = lambda: False
    cuda.get_rng_state = cuda.random.get_rng_state = lambda *_, **__: generator.get_state()
    torch.Tensor.record_stream = _do_nothing
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self
    for name in ("arange", "empty", "full", "ones", "tensor", "zeros"):
        setattr(torch, name, _redirected_to_cpu(getattr(torch, name)))
    dist.all_gather = _uneven_all_gather(dist.all_gather)

    vars(moe_utils).setdefault("te_general_gemm", None)  # unset without Transformer Engine
    token_dispatcher.maybe_move_tensor_to_cpu = lambda value, as_numpy=False, **_: (
        value.numpy() if as_numpy and torch.is_tensor(value) else value
    )


def _redirected_to_cpu(factory: Callable) -> Callable:
    """Wrap a function such as torch.zeros, so that device="cuda" means the CPU."""

    @wraps(factory)
    def make(*args: object, **kwargs: object) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


def _uneven_all_gather(stock_all_gather: Callable) -> Callable:
    """Extend gloo's all_gather to the unequal lengths that expert tensor parallelism needs."""

    def all_gather(
        outputs: list, tensor: torch.Tensor, group: Any = None, async_op: bool = False
    ) -> Any:
        if len({output.shape for output in outputs}) == 1:
            return stock_all_gather(outputs, tensor, group, async_op)
        outputs[dist.get_rank(group)].copy_(tensor)
        for source, output in enumerate(outputs):
            dist.broadcast(output, group=group, group_src=source)
        return None

    return all_gather
