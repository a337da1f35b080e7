"""The drop-in's shortcut to torch's own all-to-all, for a group whose calls are all tiny.

A tiny call takes microseconds, so even the usual checks and lookups would show in its time. While a
group has paused its count gathers after tiny calls, the drop-in does the bare minimum here.

Each rank may take the shortcut or not. A call that misses it goes through prepare.py, and issues
the same collective there.
"""

import weakref

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from nimble_moe.alltoall.splits import SplitSizes
from nimble_moe.config import Config, default_config
from nimble_moe.errors import NimbleError
from nimble_moe.group.context import GroupContext
from nimble_moe.telemetry.totals import totals

# Other dtypes, such as fp8 and complex, must be viewed as bytes, since some backends reject them.
_COMMON_DTYPES = {
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.int64,
    torch.int32,
    torch.uint8,
}

# Only the context that paused last has the shortcut, so that finding it costs no lookup.
_last_paused: weakref.ref[GroupContext] | None = None


def remember_paused_context(context: GroupContext) -> None:
    """Offer the shortcut to a context that has just paused its count gathers."""
    global _last_paused
    _last_paused = weakref.ref(context)


def tiny_call_context(
    group: dist.ProcessGroup | None, config: Config | None
) -> GroupContext | None:
    """Return the context of `group` under `config` if it has the shortcut now, or else None."""
    if not (_last_paused and (context := _last_paused()) and context.backoff.uses_stock_call):
        return None
    try:
        is_same_group = context.transport.caller_group() is (group or c10d._world.default_pg)
        config = default_config() if config is None else config
    except NimbleError:  # the usual path will report it
        return None
    if is_same_group and (config is context.config or config == context.config):
        return context
    return None


def splits_for_stock_call(
    output: Tensor,
    input: Tensor,
    output_split_sizes: SplitSizes,
    input_split_sizes: SplitSizes,
    num_ranks: int,
) -> tuple[list[int], list[int]] | None:
    """Check quickly that the backend can take these arguments as they are.

    Returns:
        The output's and the input's splits. None means that the arguments are invalid or need a
        conversion, and the usual path must handle them.
    """
    if type(output) is not Tensor or type(input) is not Tensor or input.dtype not in _COMMON_DTYPES:
        return None
    if not (input.is_contiguous() and output.is_contiguous() and input.dim() and output.dim()):
        return None
    if input.dtype is not output.dtype or input.device != output.device:
        return None
    input_bytes = input.nbytes
    overlaps = -input_bytes < input.data_ptr() - output.data_ptr() < output.nbytes
    if overlaps or input.is_neg() or output.is_neg() or not input_bytes:
        return None
    output_splits = _plain_splits(output_split_sizes, output.shape[0], num_ranks)
    input_splits = _plain_splits(input_split_sizes, input.shape[0], num_ranks)
    return (output_splits, input_splits) if output_splits and input_splits else None


def _plain_splits(splits: SplitSizes, num_rows: int, num_ranks: int) -> list[int] | None:
    """Return the splits if they are equal, or are a valid list of Python ints. Otherwise None."""
    if splits is None:
        return None if num_rows % num_ranks else [num_rows // num_ranks] * num_ranks
    if type(splits) is not list or len(splits) != num_ranks or set(map(type, splits)) != {int}:
        return None
    return splits if sum(splits) == num_rows and min(splits) >= 0 else None


def run_stock_call(
    context: GroupContext,
    output: Tensor,
    input: Tensor,
    splits: tuple[list[int], list[int]],
    async_op: bool,
) -> dist.Work | None:
    """Count the call and issue torch's all-to-all. `splits` is from `splits_for_stock_call`."""
    received, sent = splits
    transport = context.transport
    context.backoff.next_call_gathers()  # it does not, but the call must count towards the pause
    transport.current_call = "all_to_all"
    input_bytes = input.nbytes
    totals.add_direct_exchange(input_bytes - input_bytes * sent[transport.rank] // sum(sent))
    return transport.issue(output, input, received, sent, "its one round", async_op, stock=True)
