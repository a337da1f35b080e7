"""Repeats a dispatch and its combine on the stock path and with nimble-moe, for `Config.measure`.

Both sides start from the job's own tokens and expert ids, count them, and end with each token's
sum. The rows go back as they arrived, with no expert in between.
"""

from functools import partial

import torch

from nimble_kernels.reduce_rows import SUM_DTYPES
from nimble_moe.dispatch.arguments import DispatchInputs
from nimble_moe.dispatch.context import DispatchContext
from nimble_moe.dispatch.handle import ExchangePass
from nimble_moe.dispatch.stock import StockDispatcher, StockRouted, direct_all_to_all
from nimble_moe.group.context import GroupContext
from nimble_moe.group.measurement import Repeats
from nimble_moe.transport.collectives import Transport
from nimble_moe.transport.custom_ops import hidden_from_modes
from nimble_moe.transport.tensor_forms import materialized


def measure_if_due(
    context: GroupContext,
    dispatch_context: DispatchContext,
    inputs: DispatchInputs,
    call: ExchangePass,
) -> None:
    """Count a dispatch, and measure it if it is due. Collective.

    Args:
        context: the group's.
        dispatch_context: the one that has just run the dispatch.
        inputs: the dispatch's, which have been checked.
        call: its pass, all of whose rounds have been issued.
    """
    if inputs.tokens.dtype not in SUM_DTYPES:
        context.log_once.warn_once(
            f"measure skips dispatches of {inputs.tokens.dtype} tokens, since it must also combine "
            "them. It takes bf16, fp16, fp32 and fp64."
        )
        return
    selection = dispatch_context.last_selection
    assert selection is not None
    measurement = context.measurement("a layer's forward dispatch and combine")
    if not measurement.is_due(selection.tuning.on_trial is not None or not selection.is_comparable):
        return

    call.wait()  # so that the first repeat does not share the device with it
    transport = context.transport
    stock = StockDispatcher(dispatch_context.num_experts, transport.caller_group())
    with torch.no_grad(), hidden_from_modes():
        inputs = DispatchInputs._make(materialized(each).detach() for each in inputs)
        routed = stock.dispatch(*inputs)  # for its splits, and for rows to send
    repeats = Repeats(
        stock=partial(_stock_round_trip, stock, inputs),
        nimble=partial(dispatch_context.repeat, context, inputs, selection.candidate),
        stock_all_to_alls=partial(_stock_all_to_alls, transport, routed),
    )
    measurement.measure(repeats, inputs.tokens.device)


def _stock_round_trip(stock: StockDispatcher, inputs: DispatchInputs) -> None:
    routed = stock.dispatch(*inputs)
    stock.combine(routed.tokens, routed)


def _stock_all_to_alls(transport: Transport, routed: StockRouted) -> None:
    """Send rows as a stock combine does and then as a stock dispatch does, with no permutation."""
    returned = direct_all_to_all(
        transport, routed.tokens, routed.input_splits, routed.output_splits
    )
    direct_all_to_all(transport, returned, routed.output_splits, routed.input_splits)
