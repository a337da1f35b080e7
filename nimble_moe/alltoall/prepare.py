"""Takes an all-to-all from its arguments to a Transfer: check, gather the counts, and plan.

The count gather serves two purposes. It gives every rank the whole traffic matrix to plan on, and
it turns one rank's bad argument into an error on all ranks. While the group has paused its gathers,
a call is checked only locally, and is sent directly.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch.distributed as dist
from torch import Tensor

from nimble_moe.alltoall import splits
from nimble_moe.alltoall.plan import plan_transfer
from nimble_moe.alltoall.splits import SplitSizes
from nimble_moe.alltoall.tiny_calls import remember_paused_context
from nimble_moe.alltoall.transfer import Transfer
from nimble_moe.config import Config
from nimble_moe.group.context import GroupContext
from nimble_moe.group.gather_backoff import RECHECK_CALLS
from nimble_moe.group.metadata_exchange import (
    ASYNC_WAIT_SECONDS,
    MetadataExchange,
    all_to_all_record_length,
)
from nimble_moe.group.registry import context_for, transport_for
from nimble_moe.planning.scheduler import warm_up
from nimble_moe.transport.streams import is_capturing


class AllToAllCall(NamedTuple):
    """One call's arguments, not yet checked. The first six are those of `all_to_all_single`.

    Attributes:
        round_trip: Whether the plan may also run transposed, for a combine or a backward pass.
        needs_grad: Whether autograd records the call. All ranks must agree on it.
        layer: The name under which the call is recorded.
    """

    input: Tensor
    output_split_sizes: SplitSizes
    input_split_sizes: SplitSizes
    group: dist.ProcessGroup | None
    config: Config | None
    async_op: bool = False
    round_trip: bool = False
    needs_grad: bool = False
    layer: str = ""


def prepare_transfer(
    call: AllToAllCall, get_output: Callable[[], Tensor]
) -> tuple[Transfer, Tensor]:
    """Check a call, and gather its counts and plan it unless gathers are paused. Collective.

    Args:
        call: The call's arguments.
        get_output: Returns the output tensor. It runs among the checks, after the input's, so that
            it can allocate from the arguments and its errors reach all ranks.

    Returns:
        The transfer, ready to run, and the output tensor.

    Raises:
        NimbleError: If an argument is invalid or the ranks disagree. It is raised on every rank if
            the call gathers.
    """
    input, transport = call.input, transport_for(call.group)
    metadata = MetadataExchange(transport, "an all-to-all", transport.device_for(input))
    # A rank whose checks fail early still joins the gather, with a record of zeros.
    gathers = True
    record = np.zeros(all_to_all_record_length(transport.size), np.int64)
    with metadata.checking() as facts:
        context = context_for(transport, call.config)
        metadata.steering = context.steering
        uses_stock_call = context.backoff.uses_stock_call  # read before this call is counted
        is_due = context.backoff.next_call_gathers()
        gathers = (is_due or context.config.debug) and not is_capturing(input)
        sent = splits.side_of(input, call.input_split_sizes, transport.size, "input")
        output = get_output()
        received = splits.side_of(output, call.output_split_sizes, transport.size, "output")
        splits.check_output_matches(output, input)
        if gathers:
            warm_up()
            context.kernels(input.device)  # if they cannot run, all ranks raise now
            facts |= context.facts
            facts["the dtype"] = str(input.dtype.to_real())
            facts["needing a gradient"] = str(call.needs_grad)
            record = splits.pack_record(sent, received)
    if not gathers:
        metadata.raise_locally()
        return Transfer(context, sent.bytes, received.bytes, stock=uses_stock_call), output

    records = metadata.gather(record, async_op=call.async_op)
    if len(records):  # check the splits even if another rank gave up on the gather
        traffic = splits.traffic_from_records(records, transport.global_ranks)
    if metadata.abandoned:
        _back_off_after_timeout(context)
        return Transfer(context, sent.bytes, received.bytes), output
    context.initialize()
    transfer = plan_transfer(context, traffic, input.device, call.round_trip, call.layer)
    _pause_gathers_if_no_gain(context, transfer)
    return transfer, output


def _back_off_after_timeout(context: GroupContext) -> None:
    """Leave more calls unplanned, and warn once timeouts have come several times in a row."""
    if context.backoff.record_timeout() > RECHECK_CALLS:
        context.log_once.warn_once(
            "All-to-alls with async_op=True are going direct, because some ranks reach them "
            f"more than {ASYNC_WAIT_SECONDS} s before others, and cannot wait to plan a route."
        )


def _pause_gathers_if_no_gain(context: GroupContext, transfer: Transfer) -> None:
    """Tell the backoff how a gathered call was planned, and act on a pause that it starts."""
    num_paused_calls = context.backoff.record_gather(transfer.gather_share)
    if num_paused_calls and context.steering and not context.config.debug:
        context.tuner.count_untimed_calls(num_paused_calls)
        if context.config.routes == "planned" and not context.config.observe:
            context.log_once.warn_no_gain("all-to-alls", "they are balanced, or too small to relay")
        remember_paused_context(context)
