"""Tokens to their experts and back: the public class."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from nimble_moe.config import Config
from nimble_moe.dispatch.arguments import check_combine, check_num_experts
from nimble_moe.dispatch.autograd import Combine, Dispatch
from nimble_moe.dispatch.context import DispatchContext
from nimble_moe.dispatch.handle import DispatchHandle, ExchangePass
from nimble_moe.dispatch.warmup import warm_up
from nimble_moe.dispatch.window_setup import set_up_windows
from nimble_moe.errors import NimbleError
from nimble_moe.group.accounts import next_layer_name, recomputing
from nimble_moe.group.binding import GroupBinding
from nimble_moe.group.context import GroupContext, context_for, joining_group, transport_for
from nimble_moe.group.metadata_exchange import MetadataExchange
from nimble_moe.planning.scheduler import window_size
from nimble_moe.transport.custom_ops import graph_break, hidden_from_modes
from nimble_moe.transport.tensor_forms import refuse_func_transforms

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Routed:
    """What this rank's experts received, and what `combine` needs to send it back."""

    tokens: Tensor  # [R, H], ordered by local expert, then source rank, then position
    weights: Tensor  # [R]
    tokens_per_expert: Tensor  # [local experts] int64, on the CPU: reading it needs no sync
    _handle: DispatchHandle = field(repr=False)


class Pending(Generic[Result]):
    """A dispatch or a combine that is under way."""

    def __init__(self, call: ExchangePass, result: Result) -> None:
        self._call, self._result = call, result

    @graph_break
    def wait(self) -> Result:
        """The result, which the current stream may now use. The host does not wait."""
        self._call.wait()
        return self._result


class Dispatcher:
    """Sends tokens to experts that are spread over a group, and sums what comes back.

    Expert e lives on rank `e // (num_experts // group size)`. Building a Dispatcher and calling it
    are collective: every rank of the group does so, in the same order. Copying or pickling one is
    local, and a copy uses the same group.

    Args:
        num_experts: the experts of the whole group, a multiple of its size.
        group: the expert-parallel group, or None for the default one.
        config: the settings, or None for the defaults and the environment's.
        name: the layer's, for metrics and recordings.

    Raises:
        NimbleError: on every rank, if any rank's arguments are bad or the ranks disagree.
    """

    def __init__(
        self,
        num_experts: int,
        group: dist.ProcessGroup | None = None,
        config: Config | None = None,
        name: str = "",
    ) -> None:
        transport = transport_for(group)
        with joining_group(transport, config, "building a Dispatcher") as facts:
            check_num_experts(num_experts, transport.size)
            facts["num_experts"] = str(num_experts)
        self._binding = GroupBinding(group, config)
        self.num_experts, self.config = int(num_experts), self._context.config
        self.name = str(name) or next_layer_name()
        warm_up(windows=window_size(self.config) > 0)
        set_up_windows(self._context)

    @graph_break
    def dispatch(
        self,
        tokens: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        *,
        overlap: Callable[[Routed], object] | None = None,
    ) -> Routed:
        """Send each token to its experts.

        Args:
            tokens: [T, H], of any dtype. T may differ between ranks and calls, and may be 0.
            expert_ids: [T, K] integers. An id of -1 is no expert.
            weights: [T, K], which arrive beside their tokens.
            overlap: a function that launches other work, such as a shared expert. It is called
                after the first round has been issued and before the others, so that the work
                overlaps them even under CUDA_DEVICE_MAX_CONNECTIONS=1. It is given the result,
                whose values are not there yet. It must issue no collective.

        Returns:
            The rows and weights for this rank's experts, and each expert's number of rows.
        """
        call, routed = self._start_dispatch((tokens, expert_ids, weights), overlap)
        call.wait()
        return routed

    @graph_break
    def combine(
        self,
        rows: Tensor,
        routed: Routed,
        weighted: bool = False,
        *,
        overlap: Callable[[Tensor], object] | None = None,
    ) -> Tensor:
        """Send the experts' results back, and add up each token's.

        Args:
            rows: [R, H], one for each of `routed.tokens`. H and the dtype may be others.
            routed: what `dispatch` returned.
            weighted: whether to multiply the rows by `routed.weights` first, in fp32.
            overlap: as in `dispatch`.

        Returns:
            [T, H], in the dtype of `rows`.
        """
        call, output = self._start_combine(rows, routed, weighted, overlap)
        call.wait()
        return output

    @graph_break
    def start_dispatch(
        self, tokens: Tensor, expert_ids: Tensor, weights: Tensor
    ) -> Pending[Routed]:
        """`dispatch`, without waiting for the tokens. Leave the inputs as they are until `wait`."""
        return Pending(*self._start_dispatch((tokens, expert_ids, weights), None))

    @graph_break
    def start_combine(
        self, rows: Tensor, routed: Routed, weighted: bool = False
    ) -> Pending[Tensor]:
        """`combine`, without waiting for the sums. Leave `rows` as they are until `wait`."""
        return Pending(*self._start_combine(rows, routed, weighted, None))

    @graph_break
    def observe(self, tokens: Tensor, expert_ids: Tensor) -> None:
        """Count and plan a dispatch, for the metrics and the recording, and send nothing."""
        if not recomputing():
            with hidden_from_modes():
                group = self._dispatch_context(self._context, tokens)
                group.observe(self._context, self.name, tokens, expert_ids)

    @property
    def _context(self) -> GroupContext:
        return self._binding.context

    @cached_property
    def _stock_config(self) -> Config:
        return replace(
            self.config, mode="exact", routes="direct", fp8=False, record="", nvlink="collective"
        )

    def _sending_context(self) -> GroupContext:
        """The channel that tokens take. While we only observe, it does what stock would."""
        if not self.config.observe:
            return self._context
        context = context_for(self._context.transport, self._stock_config)
        context.initialize()
        return context

    def _dispatch_context(self, context: GroupContext, tokens: object) -> DispatchContext:
        key = self.num_experts, context.transport.device_for(tokens)
        if key not in context.dispatch_contexts:
            set_up_windows(context)  # a layer that was unpickled has not done so
            context.dispatch_contexts[key] = DispatchContext(context, *key)
        return context.dispatch_contexts[key]

    def _start_dispatch(
        self, inputs: tuple[Tensor, Tensor, Tensor], overlap: Callable[[Routed], object] | None
    ) -> tuple[ExchangePass, Routed]:
        refuse_func_transforms()
        (tokens, expert_ids, weights), grad_enabled = inputs, torch.is_grad_enabled()
        call = ExchangePass("dispatch_forward", pause=overlap is not None)
        send = partial(self._send, inputs, grad_enabled, call)
        routed = Routed(*Dispatch.apply(tokens, weights, expert_ids, send))
        _overlap(call, overlap, routed)
        return call, routed

    def _send(
        self, inputs: tuple[Tensor, Tensor, Tensor], grad_enabled: bool, call: ExchangePass
    ) -> tuple[list[Tensor], DispatchHandle]:
        if self.config.observe:
            self.observe(*inputs[:2])
        context, layer = self._sending_context(), None if self.config.observe else self.name
        return self._dispatch_context(context, inputs[0]).dispatch(
            context, layer, inputs, grad_enabled, call
        )

    def _start_combine(
        self,
        rows: Tensor,
        routed: Routed,
        weighted: bool,
        overlap: Callable[[Tensor], object] | None,
    ) -> tuple[ExchangePass, Tensor]:
        refuse_func_transforms()
        transport = self._context.transport
        metadata = MetadataExchange(transport, "a combine", transport.device_for(rows))
        with metadata.checking() as facts:
            if not isinstance(routed, Routed):
                raise NimbleError(
                    f"routed is a {type(routed).__name__}. Pass what dispatch returned."
                )
            handle, scales = routed._handle, routed.weights if weighted else None
            facts["which dispatch is combined"] = f"dispatch {handle.number}"
            facts |= check_combine(rows, handle.rows, handle.device, scales)
            if handle.transport is not transport:
                raise NimbleError("routed comes from another group. Combine where you dispatched.")
        if self.config.debug:
            with hidden_from_modes():
                metadata.handshake()
        metadata.raise_locally()
        if not handle.rows and scales is None:
            rows = _attached(rows, routed)
        call = ExchangePass("combine_forward", pause=overlap is not None)
        (output,) = Combine.apply(rows, None, scales, handle, call)
        _overlap(call, overlap, output)
        return call, output


def _attached(no_rows: Tensor, routed: Routed) -> Tensor:
    """An empty `rows` as part of the dispatch's graph, if it is part of none.

    A rank that got no rows may skip its experts. It must still join both backward passes, which
    bring it the gradients of the tokens that it sent.
    """
    if no_rows.requires_grad or not no_rows.is_floating_point():
        return no_rows
    received = routed.tokens if routed.tokens.requires_grad else routed.weights
    return no_rows + received.sum().real.to(no_rows.dtype) if received.requires_grad else no_rows


def _overlap(call: ExchangePass, work: Callable[[Result], object] | None, result: Result) -> None:
    if work is not None:
        try:
            work(result)
        finally:  # the peers wait for the other rounds, even if a checkpoint stops its recompute
            call.finish()
