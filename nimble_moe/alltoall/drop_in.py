"""The drop-in for torch.distributed.all_to_all_single, and its differentiable form."""

import weakref
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d
from torch.distributed._functional_collectives import all_to_all_single_autograd

from nimble_kernels.tables import bytes_per_row
from nimble_moe.alltoall import splits
from nimble_moe.alltoall.splits import SplitSizes
from nimble_moe.alltoall.transfer import Transfer
from nimble_moe.config import Config, default_config
from nimble_moe.errors import NimbleError
from nimble_moe.group.context import GroupContext, context_for, transport_for
from nimble_moe.group.gather_backoff import PROBE_CALLS
from nimble_moe.group.metadata_exchange import ASYNC_SECONDS, MetadataExchange, all_to_all_numbers
from nimble_moe.planning.scheduler import warm_up
from nimble_moe.telemetry.metrics import totals
from nimble_moe.transport.collectives import stock_all_to_all_single
from nimble_moe.transport.custom_ops import graph_break, hidden_from_modes, run_as_op
from nimble_moe.transport.streams import capturing
from nimble_moe.transport.tensor_forms import is_opaque, refuse_func_transforms

# What an exchange and its backward pass are called.
_PLAIN, _WEIGHTS = ("all_to_all",) * 2, ("weights",) * 2
_DISPATCH = "dispatch_forward", "dispatch_backward"
_COMBINE = "combine_forward", "combine_backward"


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: SplitSizes = None,
    input_split_sizes: SplitSizes = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    *,
    config: Config | None = None,
) -> dist.Work | None:
    """torch.distributed.all_to_all_single, over every link: same arguments, bytes and order."""
    outsider = group is not None and group == dist.GroupMember.NON_GROUP_MEMBER
    if torch.compiler.is_compiling() or outsider or capturing(input) or is_opaque(input):
        return stock_all_to_all_single(
            output, input, output_split_sizes, input_split_sizes, group, async_op
        )
    if context := _stock_context(group, config):
        size = context.transport.size
        if rows := splits.as_stock_takes(
            output, input, output_split_sizes, input_split_sizes, size
        ):
            return _stock_call(context, output, input, *rows, async_op)
    with hidden_from_modes():
        sizes = output_split_sizes, input_split_sizes
        transfer, _ = _prepare(lambda: output, input, *sizes, group, config, async_op=async_op)
        return transfer.run(output, input, async_op)


_quiet: list[weakref.ref[GroupContext]] = []  # the last to have stopped gathering


def _stock_context(group: dist.ProcessGroup | None, config: Config | None) -> GroupContext | None:
    """That one, if this call is its own and is to be stock. Others take the longer way there."""
    if not (_quiet and (context := _quiet[0]()) and context.backoff.is_stock):
        return None
    try:
        ours = context.transport.given() is (group or c10d._world.default_pg)
        config = default_config() if config is None else config
    except NimbleError:
        return None
    return context if ours and (config is context.config or config == context.config) else None


def _stock_call(
    context: GroupContext, output: Tensor, input: Tensor, received: list[int], sent: list[int],
    async_op: bool,
) -> dist.Work | None:  # fmt: skip
    """The least that can be added to a tiny call."""
    transport = context.transport
    context.backoff.is_due()
    transport.doing = "all_to_all"
    totals.exchanges += 1
    totals.rounds += 1
    totals.bytes_sent += input.nbytes - input.nbytes * sent[transport.rank] // sum(sent)
    return transport.issue(output, input, received, sent, "its one round", async_op, stock=True)


@graph_break
def all_to_all(
    input: Tensor,
    output_split_sizes: SplitSizes = None,
    input_split_sizes: SplitSizes = None,
    group: dist.ProcessGroup | None = None,
    *,
    config: Config | None = None,
) -> Tensor:
    """The differentiable form, which returns its output. Backward reuses the schedule."""
    refuse_func_transforms()
    if is_opaque(input):
        received = splits.whole_numbers(output_split_sizes, "output") or None
        sent = splits.whole_numbers(input_split_sizes, "input") or None
        return all_to_all_single_autograd(input, received, sent, transport_for(group).group)
    return send(input, output_split_sizes, input_split_sizes, group, config)[0]


@graph_break
def send(
    input: Tensor,
    output_split_sizes: SplitSizes,
    input_split_sizes: SplitSizes,
    group: dist.ProcessGroup | None,
    config: Config | None,
    layer: str = "",
) -> tuple[Tensor, "Route"]:
    """`all_to_all`, and the route that its rows took, which more rows can take with no new plan.

    With the name of a `layer`, it counts as that layer's dispatch.
    """

    refuse_func_transforms()

    def allocate() -> Tensor:
        rows = splits.whole_numbers(output_split_sizes, "output")
        return input.new_empty(sum(rows) if rows else len(input), *input.shape[1:])

    needs_grad = isinstance(input, Tensor) and input.requires_grad and torch.is_grad_enabled()
    sizes = output_split_sizes, input_split_sizes
    prepare = partial(_prepare, allocate, input, *sizes, group, config, needs_grad, layer)
    output, transfer = _AllToAll.apply(input, prepare, False, _DISPATCH if layer else _PLAIN)
    return output, Route(transfer, bytes_per_row(input))


class Route(NamedTuple):
    """The way of an all-to-all's rows. Rows of another size, such as weights, go direct."""

    transfer: Transfer
    row_bytes: int

    def there(self, input: Tensor) -> Tensor:
        return self._follow(input, transposed=False)

    def back(self, input: Tensor) -> Tensor:
        return self._follow(input, transposed=True)

    @graph_break
    def _follow(self, input: Tensor, transposed: bool) -> Tensor:
        transfer, row_bytes = self.transfer, bytes_per_row(input)
        sides = [transfer.send_bytes, transfer.receive_bytes]
        given, rows = (sum(side) // self.row_bytes for side in sides[:: -1 if transposed else 1])
        if len(input) != given:
            raise NimbleError(f"The route is for {given} rows, not {len(input)}. Do not pad them.")
        names = _COMBINE if transposed else _DISPATCH
        if row_bytes != self.row_bytes:
            names = names if transposed else _WEIGHTS
            sent, received = ([n // self.row_bytes * row_bytes for n in side] for side in sides)
            transfer = Transfer(transfer.context, sent, received, None)

        def prepare() -> tuple[Transfer, Tensor]:
            self.transfer.announce(names[0], input)
            return transfer, input.new_empty(rows, *input.shape[1:])

        return _AllToAll.apply(input, prepare, transposed, names)[0]


class _AllToAll(torch.autograd.Function):
    """Returns the output and its Transfer. `prepare` gives that Transfer, and an empty output."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        prepare: Callable[[], tuple[Transfer, Tensor]],
        transposed: bool,
        names: tuple[str, str],
    ) -> tuple[Tensor, Transfer]:
        def exchange() -> tuple[list[Tensor], Transfer]:
            transfer, output = prepare()
            transfer.run(output, input, transposed=transposed, name=names[0])
            return [output], transfer

        (output,), ctx.transfer = run_as_op("all_to_all", [input], exchange)
        ctx.names, ctx.shape, ctx.transposed = names[::-1], input.shape, transposed
        return output, ctx.transfer

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        def prepare() -> tuple[Transfer, Tensor]:
            ctx.transfer.announce(ctx.names[0], grads[0])
            return ctx.transfer, grads[0].new_empty(ctx.shape)

        grad, _ = _AllToAll.apply(grads[0], prepare, not ctx.transposed, ctx.names)
        return grad, None, None, None


def _prepare(
    get_output: Callable[[], Tensor],
    input: Tensor,
    output_split_sizes: SplitSizes,
    input_split_sizes: SplitSizes,
    group: dist.ProcessGroup | None,
    config: Config | None,
    needs_grad: bool | None = None,
    layer: str = "",
    async_op: bool = False,
) -> tuple[Transfer, Tensor]:
    """Check the call and, unless the group has gone quiet, gather its counts and plan it.

    `needs_grad` is None for the drop-in, which never runs backwards.
    """
    transport = transport_for(group)
    metadata = MetadataExchange(transport, "an all-to-all", transport.device_for(input))
    gather, numbers = True, np.zeros(all_to_all_numbers(transport.size), np.int64)
    with metadata.checking() as facts:
        context = context_for(transport, config)
        metadata.steering, stock = context.steering, context.backoff.is_stock
        gather = (context.backoff.is_due() or context.config.debug) and not capturing(input)
        sent = splits.side_of(input, input_split_sizes, transport.size, "input")
        output = get_output()
        received = splits.side_of(output, output_split_sizes, transport.size, "output")
        splits.check_pair(output, input)
        if gather:
            context.kernels(input.device)  # compiles now, and fails on all ranks if it must
            facts |= context.facts
            facts["the dtype"] = str(input.dtype.to_real())
            facts["needing a gradient"] = str(bool(needs_grad))
            numbers = splits.to_numbers(sent, received)
    if not gather:
        metadata.raise_locally()
        return Transfer(context, sent.bytes, received.bytes, None, stock=stock), output

    if len(gathered := metadata.gather(numbers, async_op=async_op)):
        traffic = splits.traffic_from(gathered, transport.global_ranks)
    if metadata.abandoned:
        if context.backoff.gave_up() > PROBE_CALLS:
            context.log_once.warn_once(
                "All-to-alls with async_op=True are going direct, because some ranks reach them "
                f"more than {ASYNC_SECONDS} s before others, and cannot wait to plan a route."
            )
        return Transfer(context, sent.bytes, received.bytes, None), output
    context.initialize()
    transfer = Transfer.planned(context, traffic, input.device, needs_grad is not None, layer)
    quiet = context.backoff.saw(not transfer.gather_share, transfer.gather_share)
    if quiet and context.steering and not context.config.debug:
        context.tuner.skipped(quiet)
        if context.config.routes == "planned" and not context.config.observe:
            context.log_once.cannot_gain("all-to-alls", "they are balanced, or too small to relay")
        _quiet[:] = [weakref.ref(context)]
    return transfer, output


_replaced: list[Callable[..., Any]] = []


def install(config: Config | None = None) -> None:
    """Route torch.distributed.all_to_all_single through nimble-moe. Call it on every rank.

    Code that ran `from torch.distributed import all_to_all_single` earlier keeps the stock one.
    """
    uninstall()
    warm_up()  # now, and not in the first step
    _replaced.append(dist.all_to_all_single)
    routed = update_wrapper(partial(all_to_all_single, config=config), all_to_all_single)
    dist.all_to_all_single = routed


def uninstall() -> None:
    """Undo `install`. It does nothing if that was not called."""
    if _replaced:
        dist.all_to_all_single = _replaced.pop()
