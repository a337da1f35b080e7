"""Sends the all-to-all of torch's functional collectives through the drop-in.

The Python functions in torch.distributed._functional_collectives are not replaced. Instead the op
behind them gets a kernel for CPU and CUDA tensors. That also reaches names that were imported
earlier, the op's backward pass, and graphs from torch.compile. To autograd, Dynamo and selective
checkpointing it is still the same op.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _register_work, _resolve_process_group
from torch.distributed import distributed_c10d as c10d

from nimble_moe.group.log_once import LogOnce
from nimble_moe.transport.custom_ops import graph_break
from nimble_moe.transport.streams import is_capturing

# The devices on which torch.compile has used CUDA graphs. A device is never removed, because the
# garbage collector frees the graphs at a different moment on each rank.
_devices_with_graphs: set[torch.device] = set()


@contextmanager
def functional_kernel(all_to_all_single: Callable[..., dist.Work | None]) -> Iterator[None]:
    """Implement the functional all-to-all by `all_to_all_single` inside a `with` block."""
    library = torch.library.Library("_c10d_functional", "IMPL")
    kernel = graph_break(partial(_start_all_to_all, all_to_all_single))
    try:
        for dispatch_key in "CPU", "CUDA":
            library.impl("all_to_all_single", kernel, dispatch_key)
        yield
    finally:
        library._destroy()


def _start_all_to_all(
    all_to_all_single: Callable[..., dist.Work | None],
    input: Tensor,
    output_split_sizes: list[int],
    input_split_sizes: list[int],
    group_or_name: Any,  # which of the two depends on torch's release
) -> Tensor:
    """Start the exchange, as torch's kernel does. `wait_tensor` on the output waits for it."""
    is_name = isinstance(group_or_name, str)
    group = _resolve_process_group(group_or_name) if is_name else group_or_name
    if reason := _why_left_to_torch(group, input):
        _warn_once(reason)
        return torch.ops._c10d_functional.all_to_all_single.default._op_dk(
            torch._C.DispatchKey.CompositeExplicitAutograd,
            *(input, output_split_sizes, input_split_sizes, group_or_name),
        )
    output = input.new_empty(sum(output_split_sizes), *input.shape[1:])
    work = all_to_all_single(output, input, output_split_sizes, input_split_sizes, group, True)
    assert work is not None
    _register_work(output, _RegisteredWork(work))
    return output


class _RegisteredWork(dist.Work):
    """What `wait_tensor` waits for. After that wait, it holds none of the exchange's tensors.

    In torch 2.6, only a Python class can be registered, and its instances are never freed.
    """

    def __init__(self, work: dist.Work) -> None:
        super().__init__()
        self._work: dist.Work | None = work

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Wait as the exchange's Work does. torch calls this once, with no timeout."""
        work, self._work = self._work, None
        return work is None or work.wait()


def _why_left_to_torch(group: dist.ProcessGroup, input: Tensor) -> str:
    """Return why the drop-in cannot take this call, or "" if it can. All ranks answer alike."""
    if group not in c10d._world.pg_map:
        return "their group was not created by torch.distributed"
    if dist.get_backend(group) == "fake":
        return "their group has the fake backend"
    # torch.compile records a graph for each new shape, so one rank may replay a graph while another
    # is still warming up. Only torch's own call is the same collective in both.
    if _compiler_uses_cuda_graphs(input.device) or is_capturing(input):
        return "a CUDA graph cannot hold an exchange that is planned anew in each call"
    return ""


def _compiler_uses_cuda_graphs(device: torch.device) -> bool:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        with suppress(AssertionError):  # raised on a thread that cannot run those graphs
            if trees.get_manager(device.index, create_if_none_exists=False) is not None:
                _devices_with_graphs.add(device)
    return device in _devices_with_graphs


@cache
def _warn_once(reason: str) -> None:
    message = f"install() leaves some functional all-to-alls to torch, since {reason}."
    LogOnce(is_logging_rank=True).warn_once(message)
