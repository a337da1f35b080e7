"""The drop-in for torch.distributed.all_to_all, which takes one tensor for each rank.

Each list becomes one flat buffer, and the buffers travel as in `all_to_all_single`. A list whose
tensors already lie end to end in memory, as those of `Tensor.split` do, is not copied. Other lists
are, so a group that gains nothing from planning goes back to torch's call, which copies nothing.
"""

from functools import partial
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from nimble_moe.alltoall.outputs_work import OutputsWork
from nimble_moe.alltoall.prepare import AllToAllCall, prepare_transfer
from nimble_moe.config import Config
from nimble_moe.errors import NimbleError
from nimble_moe.group.registry import context_for, transport_for
from nimble_moe.transport.collectives import Transport
from nimble_moe.transport.custom_ops import graph_break, hidden_from_modes
from nimble_moe.transport.groups import GroupArgument, resolve_mesh
from nimble_moe.transport.streams import CommEvent, is_capturing
from nimble_moe.transport.tensor_forms import check_dense, is_opaque, materialized, wait_if_async
from nimble_moe.transport.works import CommWork, HostWork


@graph_break
def all_to_all_list(
    output_tensor_list: list[Tensor],
    input_tensor_list: list[Tensor],
    group: GroupArgument = None,
    async_op: bool = False,
    *,
    config: Config | None = None,
) -> dist.Work | None:
    """Do torch.distributed.all_to_all, with traffic spread over idle links. Collective.

    Under CUDA graph capture, and for fake, meta and subclassed tensors, it is torch's call.

    Args:
        output_tensor_list: One tensor of any shape for each rank, to take what that rank sends.
        input_tensor_list: One tensor for each rank. All tensors have the same dtype and device.
        group: The process group, or a one-dimensional DeviceMesh. None means the default group.
        async_op: As for `all_to_all_single`.
        config: The settings. None means those of the environment.

    Returns:
        A Work if `async_op` is set, and otherwise None.

    Raises:
        NimbleError: As for `all_to_all_single`.
        ExchangeFailed: If a peer died or stalled.
    """
    group = resolve_mesh(group)
    inputs = input_tensor_list if isinstance(input_tensor_list, list) else []
    is_outsider = group is not None and group == dist.GroupMember.NON_GROUP_MEMBER
    if is_outsider or any(map(is_opaque, inputs)) or any(map(is_capturing, inputs[:1])):
        return c10d.all_to_all(output_tensor_list, input_tensor_list, group, async_op)

    with hidden_from_modes(), torch.no_grad():
        transport = transport_for(group)
        try:
            _check_lists(output_tensor_list, input_tensor_list, transport.size)
            context = context_for(transport, config)
        except NimbleError as error:
            _raise_on_all_ranks(error, transport, inputs, config)
        is_on_gloo = transport.cpu_uses_gloo and inputs[0].is_cpu  # which refuses uneven lists
        if context.backoff.is_paused and not (context.config.debug or is_on_gloo):
            context.backoff.next_call_gathers()  # it does not, but it counts towards the pause
            return c10d.all_to_all(output_tensor_list, inputs, transport.group, async_op)

        inputs = [_as_real(materialized(each)) for each in inputs]
        outputs = [wait_if_async(each).detach() for each in output_tensor_list]
        sent = [each.numel() for each in inputs]
        received = [each.numel() * (1 + each.is_complex()) for each in outputs]

        source = _flat_view(inputs)
        if source is None:
            source = torch.cat([each.flatten() for each in inputs])
        view = _flat_view(outputs)
        target = source.new_empty(sum(received)) if view is None else view
        call = AllToAllCall(source, received, sent, group, config, async_op)
        transfer, _ = prepare_transfer(call, lambda: target)
        work = transfer.run(target, source, async_op)
        if view is None:
            work = _unpack_after(work, source, target, received, outputs)
    return None if work is None else OutputsWork(work, output_tensor_list)


def _check_lists(outputs: list[Tensor], inputs: list[Tensor], num_ranks: int) -> None:
    """Raise NimbleError unless each list has a dense tensor for each rank, and all are alike."""
    for name, tensors in ("input_tensor_list", inputs), ("output_tensor_list", outputs):
        if not isinstance(tensors, list) or not all(isinstance(each, Tensor) for each in tensors):
            raise NimbleError(f"{name} must be a list of tensors.")
        if len(tensors) != num_ranks:
            raise NimbleError(
                f"{name} has {len(tensors)} tensors. Give one for each of the {num_ranks} ranks."
            )
        for tensor in tensors:
            check_dense(tensor, f"A tensor of {name}")
    kinds = {(each.dtype.to_real(), each.device) for each in inputs + outputs}
    if len(kinds) > 1:
        found = " and ".join(sorted(f"{dtype} on {device}" for dtype, device in kinds))
        raise NimbleError(f"The lists hold {found}. Give all tensors the same dtype and device.")


def _raise_on_all_ranks(
    error: NimbleError, transport: Transport, inputs: list[Tensor], config: Config | None
) -> NoReturn:
    """Join the count gather of the other ranks' call, so that they raise this error too."""

    def fail() -> Tensor:
        raise error

    nothing = torch.empty(0, device=transport.device_for(next(iter(inputs), None)))
    prepare_transfer(AllToAllCall(nothing, None, None, transport.caller_group(), config), fail)
    raise error


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _flat_view(tensors: list[Tensor]) -> Tensor | None:
    """Return one real 1-D view of all the tensors, or None unless they lie end to end in memory."""
    filled = [each for each in tensors if each.numel()]
    if not filled or any(each.is_conj() or each.is_neg() for each in filled):
        return None
    first = _as_real(filled[0])
    storage, end = first.untyped_storage(), first.data_ptr()
    for tensor in filled:
        is_next = tensor.data_ptr() == end and tensor.untyped_storage() is storage
        if not (is_next and tensor.is_contiguous()):
            return None
        end += tensor.nbytes
    return first.as_strided([(end - first.data_ptr()) // first.element_size()], [1])


def _unpack_after(
    work: dist.Work | None, source: Tensor, buffer: Tensor, sizes: list[int], outputs: list[Tensor]
) -> dist.Work | None:
    """Copy the buffer's parts into the outputs once `work` ends. Return a Work for both steps."""
    unpack = partial(_wait_and_unpack, work, buffer, sizes, outputs)
    if work is None:
        unpack()
        return None
    event = CommEvent(buffer.device)
    if not event.on_gpu:
        return HostWork(torch.inference_mode(torch.is_inference_mode_enabled())(unpack), buffer)
    # The wait makes NCCL release the source, although the caller's stream has not waited yet.
    with event.issue(source, buffer, *outputs):
        unpack()
    return CommWork(event, buffer)


def _wait_and_unpack(
    work: dist.Work | None, buffer: Tensor, sizes: list[int], outputs: list[Tensor]
) -> None:
    if work is not None:
        work.wait()
    for output, part in zip(outputs, buffer.split(sizes), strict=True):
        if output.is_complex():  # the clone aligns the part, which may start at an odd offset
            part = torch.view_as_complex(part.clone().view(part.numel() // 2, 2))
        output.copy_(part.view(output.shape))
