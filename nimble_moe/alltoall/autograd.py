"""The differentiable all-to-all, and the route that lets later rows reuse its plan.

An MoE layer sends tokens, sends their weights the same way, and brings the results back. Each of
these has a backward pass, which is the same exchange transposed. One count gather and one plan
serve them all.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from nimble_kernels.views import bytes_per_row
from nimble_moe.alltoall.prepare import AllToAllCall, prepare_transfer
from nimble_moe.alltoall.splits import SplitSizes, parse_split_sizes
from nimble_moe.alltoall.transfer import Transfer
from nimble_moe.config import Config
from nimble_moe.errors import NimbleError
from nimble_moe.transport.custom_ops import graph_break, run_as_op
from nimble_moe.transport.tensor_forms import refuse_func_transforms


class _PassNames(NamedTuple):
    """What metrics, profilers and the watchdog call an exchange and its backward pass."""

    forward: str
    backward: str


_PLAIN = _PassNames("all_to_all", "all_to_all")
_WEIGHTS = _PassNames("weights", "weights")
_DISPATCH = _PassNames("dispatch_forward", "dispatch_backward")
_COMBINE = _PassNames("combine_forward", "combine_backward")


class AllToAllRoute(NamedTuple):
    """A planned all-to-all, along which more rows can travel with no count gather and no plan.

    Its methods are collective and differentiable. All ranks must call them in the same order. Rows
    whose size differs from the planned one, such as weights, are sent directly.

    Attributes:
        transfer: The plan.
        row_bytes: The size of the rows for which it was made.
    """

    transfer: Transfer
    row_bytes: int

    def dispatch(self, input: Tensor) -> Tensor:
        """Send rows in the planned direction.

        Args:
            input: [sent rows, ...], of any dtype, with the planned number of rows for each rank.

        Returns:
            [received rows, ...], in the order of the senders.

        Raises:
            NimbleError: On this rank, if `input` has a different number of rows.
        """
        return self._exchange(input, transposed=False)

    def combine(self, input: Tensor) -> Tensor:
        """Return rows to the ranks and positions that they came from.

        Args:
            input: [received rows, ...], of any dtype.

        Returns:
            [sent rows, ...].

        Raises:
            NimbleError: On this rank, if `input` has a different number of rows.
        """
        return self._exchange(input, transposed=True)

    @graph_break
    def _exchange(self, input: Tensor, transposed: bool) -> Tensor:
        transfer = self.transfer
        input_rows = sum(transfer.send_bytes) // self.row_bytes
        output_rows = sum(transfer.receive_bytes) // self.row_bytes
        if transposed:
            input_rows, output_rows = output_rows, input_rows
        if len(input) != input_rows:
            raise NimbleError(
                f"This all-to-all was planned for {input_rows} rows, but was given {len(input)}. "
                "Do not pad or drop rows between the dispatch and the combine."
            )
        names = _COMBINE if transposed else _DISPATCH
        if (row_bytes := bytes_per_row(input)) != self.row_bytes:
            transfer = self._direct_transfer(row_bytes)
            names = _COMBINE if transposed else _WEIGHTS

        def prepare() -> tuple[Transfer, Tensor]:
            self.transfer.record_call_order(names.forward, input)
            return transfer, input.new_empty(output_rows, *input.shape[1:])

        output, _ = _AllToAll.apply(input, prepare, transposed, names)
        return output

    def _direct_transfer(self, row_bytes: int) -> Transfer:
        """Return a direct transfer of the planned numbers of rows, for rows of another size."""
        planned = self.transfer
        send_bytes = [size // self.row_bytes * row_bytes for size in planned.send_bytes]
        receive_bytes = [size // self.row_bytes * row_bytes for size in planned.receive_bytes]
        return Transfer(planned.context, send_bytes, receive_bytes)


@graph_break
def all_to_all_with_route(
    input: Tensor,
    output_split_sizes: SplitSizes,
    input_split_sizes: SplitSizes,
    group: dist.ProcessGroup | None,
    config: Config | None,
    layer: str = "",
) -> tuple[Tensor, AllToAllRoute]:
    """Do `all_to_all`, and also return its route for later rows. Collective.

    Args:
        input: [sent rows, ...], of any dtype.
        output_split_sizes: The rows that come from each rank. None means equal splits.
        input_split_sizes: The rows that go to each rank. None means equal splits.
        group: The process group. None means the default group.
        config: The settings. None means those of the environment.
        layer: If given, metrics and recordings count the call as the dispatch of this layer.

    Returns:
        The output, [received rows, ...], and the route.

    Raises:
        NimbleError: As for `all_to_all`.
        ExchangeFailed: If a peer died or stalled.
    """
    refuse_func_transforms()

    def allocate_output() -> Tensor:
        splits = parse_split_sizes(output_split_sizes, "output")
        return input.new_empty(sum(splits) if splits else len(input), *input.shape[1:])

    call = AllToAllCall(
        input,
        output_split_sizes,
        input_split_sizes,
        group,
        config,
        round_trip=True,
        needs_grad=isinstance(input, Tensor) and input.requires_grad and torch.is_grad_enabled(),
        layer=layer,
    )
    prepare = partial(prepare_transfer, call, allocate_output)
    output, transfer = _AllToAll.apply(input, prepare, False, _DISPATCH if layer else _PLAIN)
    return output, AllToAllRoute(transfer, bytes_per_row(input))


class _AllToAll(torch.autograd.Function):
    """Runs a Transfer. The backward pass runs it transposed, and is itself differentiable.

    `prepare` returns the Transfer and an empty output. It is a function because it must run inside
    the opaque operation: if selective checkpointing saved that operation, a recompute skips it.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        prepare: Callable[[], tuple[Transfer, Tensor]],
        transposed: bool,
        names: _PassNames,
    ) -> tuple[Tensor, Transfer]:
        def exchange() -> tuple[list[Tensor], Transfer]:
            transfer, output = prepare()
            transfer.run(output, input, transposed=transposed, name=names.forward)
            return [output], transfer

        (output,), ctx.transfer = run_as_op("all_to_all", [input], exchange)
        ctx.names = names
        ctx.input_shape = input.shape
        ctx.transposed = transposed
        return output, ctx.transfer

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad_output = grads[0]
        names = _PassNames(ctx.names.backward, ctx.names.forward)

        def prepare() -> tuple[Transfer, Tensor]:
            ctx.transfer.record_call_order(names.forward, grad_output)
            return ctx.transfer, grad_output.new_empty(ctx.input_shape)

        grad_input, _ = _AllToAll.apply(grad_output, prepare, not ctx.transposed, names)
        return grad_input, None, None, None
