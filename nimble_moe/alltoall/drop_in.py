"""The public all-to-alls: the drop-in for torch's all_to_all_single, and its differentiable form.

Whatever nimble-moe cannot read or cannot improve goes to torch's own call, so that the drop-in
accepts everything that torch accepts.
"""

from contextlib import ExitStack
from functools import partial, update_wrapper

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single_autograd

from nimble_moe.alltoall.autograd import all_to_all_with_route
from nimble_moe.alltoall.functional import functional_kernel
from nimble_moe.alltoall.list_form import all_to_all_list
from nimble_moe.alltoall.prepare import AllToAllCall, prepare_transfer
from nimble_moe.alltoall.splits import SplitSizes, parse_split_sizes
from nimble_moe.alltoall.tiny_calls import run_stock_call, splits_for_stock_call, tiny_call_context
from nimble_moe.config import Config
from nimble_moe.group.registry import transport_for
from nimble_moe.patching import patch_attribute
from nimble_moe.planning.scheduler import warm_up
from nimble_moe.transport.collectives import stock_all_to_all_single
from nimble_moe.transport.custom_ops import graph_break, hidden_from_modes
from nimble_moe.transport.groups import GroupArgument, resolve_mesh
from nimble_moe.transport.streams import is_capturing
from nimble_moe.transport.tensor_forms import is_opaque, refuse_func_transforms


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: SplitSizes = None,
    input_split_sizes: SplitSizes = None,
    group: GroupArgument = None,
    async_op: bool = False,
    *,
    config: Config | None = None,
) -> dist.Work | None:
    """Do torch.distributed.all_to_all_single, with traffic spread over idle links. Collective.

    The arguments, and the bytes and order of the result, are those of torch's call. Under
    torch.compile or CUDA graph capture, and for fake, meta and subclassed tensors, it is that call.
    torch.compile turns that call into a functional collective, which `install` covers.

    Args:
        output: [received rows, ...], contiguous in any memory format. It is filled in place.
        input: [sent rows, ...], with the same dtype and device.
        output_split_sizes: The rows that come from each rank. None means equal splits.
        input_split_sizes: The rows that go to each rank. None means equal splits.
        group: The process group, or a one-dimensional DeviceMesh. None means the default group.
        async_op: Return without waiting for the rows. A call that plans still waits up to 0.25 s
            for its peers' counts.
        config: The settings. None means those of the environment.

    Returns:
        A Work if `async_op` is set, and otherwise None.

    Raises:
        NimbleError: If an argument is invalid or the ranks disagree. It is raised on every rank,
            except while the group has paused its count gathers.
        ExchangeFailed: If a peer died or stalled.
    """
    group = resolve_mesh(group)
    is_outsider = group is not None and group == dist.GroupMember.NON_GROUP_MEMBER
    if torch.compiler.is_compiling() or is_outsider or is_capturing(input) or is_opaque(input):
        return stock_all_to_all_single(
            output, input, output_split_sizes, input_split_sizes, group, async_op
        )
    if context := tiny_call_context(group, config):
        splits = splits_for_stock_call(
            output, input, output_split_sizes, input_split_sizes, context.transport.size
        )
        if splits:
            return run_stock_call(context, output, input, splits, async_op)
    with hidden_from_modes():
        call = AllToAllCall(input, output_split_sizes, input_split_sizes, group, config, async_op)
        transfer, _ = prepare_transfer(call, lambda: output)
        return transfer.run(output, input, async_op)


@graph_break
def all_to_all(
    input: Tensor,
    output_split_sizes: SplitSizes = None,
    input_split_sizes: SplitSizes = None,
    group: GroupArgument = None,
    *,
    config: Config | None = None,
) -> Tensor:
    """Do a differentiable all-to-all, and return its output. Collective, and so is its backward.

    The backward pass runs the same schedule transposed, so it needs no count gather and no plan.

    Args:
        input: [sent rows, ...], of any dtype.
        output_split_sizes: The rows that come from each rank. None means equal splits.
        input_split_sizes: The rows that go to each rank. None means equal splits.
        group: The process group, or a one-dimensional DeviceMesh. None means the default group.
        config: The settings. None means those of the environment.

    Returns:
        [received rows, ...], with the dtype and device of `input`, in the order of the senders.

    Raises:
        NimbleError: As for `all_to_all_single`, and inside a transform of torch.func.
        ExchangeFailed: If a peer died or stalled.
    """
    refuse_func_transforms()
    group = resolve_mesh(group)
    if is_opaque(input):
        received = parse_split_sizes(output_split_sizes, "output") or None
        sent = parse_split_sizes(input_split_sizes, "input") or None
        return all_to_all_single_autograd(input, received, sent, transport_for(group).group)
    output, _ = all_to_all_with_route(input, output_split_sizes, input_split_sizes, group, config)
    return output


_active_patches = ExitStack()


def install(config: Config | None = None) -> None:
    """Replace torch's all-to-alls by nimble-moe's. Call it on every rank.

    It replaces `all_to_all_single` and `all_to_all` of torch.distributed, but code that imported
    those names earlier keeps the stock calls. It also replaces the all-to-all of the functional
    collectives, however that was imported, and so the all-to-alls in graphs from torch.compile.

    Args:
        config: The settings for all calls. None means those of the environment.
    """
    uninstall()
    warm_up()  # compile the planner now, and not in the first step
    for name, function in ("all_to_all_single", all_to_all_single), ("all_to_all", all_to_all_list):
        replacement = update_wrapper(partial(function, config=config), function)
        _active_patches.enter_context(patch_attribute(dist, name, replacement))
    _active_patches.enter_context(functional_kernel(dist.all_to_all_single))


def uninstall() -> None:
    """Undo `install`. This does nothing if nimble-moe is not installed."""
    _active_patches.close()
