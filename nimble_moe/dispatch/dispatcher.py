"""The public Dispatcher, which sends tokens to their experts and sums what comes back.

This module connects the public calls to autograd. The work of a forward dispatch is in context.py,
and all passes are run by handle.py. Shapes throughout this folder use these letters:

    T   this rank's tokens
    K   the experts that each token chooses (top-k)
    H   the hidden size
    R   the rows that this rank's experts receive
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from nimble_moe.config import Config
from nimble_moe.dispatch.arguments import (
    DispatchInputs,
    check_borrow,
    check_combine,
    check_lending,
    check_num_experts,
)
from nimble_moe.dispatch.autograd import Combine, Dispatch
from nimble_moe.dispatch.borrowing import PendingBorrow, finish_borrows
from nimble_moe.dispatch.context import DispatchContext
from nimble_moe.dispatch.handle import DispatchHandle, ExchangePass
from nimble_moe.dispatch.measurement import measure_if_due
from nimble_moe.dispatch.warmup import (
    compile_closed_form,
    compile_lending,
    compile_share_of_closed_form,
)
from nimble_moe.dispatch.weight_transfer import ExpertWeight
from nimble_moe.dispatch.window_setup import set_up_windows
from nimble_moe.errors import NimbleError
from nimble_moe.group.binding import GroupBinding
from nimble_moe.group.context import GroupContext
from nimble_moe.group.layers import is_recomputing, next_layer_name
from nimble_moe.group.metadata_exchange import MetadataExchange
from nimble_moe.group.registry import context_for, joining_group, transport_for
from nimble_moe.transport.custom_ops import graph_break, hidden_from_modes
from nimble_moe.transport.groups import GroupArgument
from nimble_moe.transport.tensor_forms import refuse_func_transforms

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Routed:
    """What this rank's experts received, and what `combine` needs to send their results back.

    Attributes:
        tokens: [R, H], ordered by local expert, then source rank, then position at the source.
        weights: [R], the router's weight for each row.
        tokens_per_expert: [local experts] int64. It is on the CPU, so reading it needs no sync.
            With `spare_experts`, the spare slots follow the local experts, here and in `tokens`.
    """

    tokens: Tensor
    weights: Tensor
    tokens_per_expert: Tensor
    _handle: DispatchHandle = field(repr=False)
    _borrows: list[PendingBorrow] = field(default_factory=list, repr=False)


class Pending(Generic[Result]):
    """A dispatch or a combine that has been started. Call `wait` for its result."""

    def __init__(self, call: ExchangePass, result: Result) -> None:
        self._call = call
        self._result = result

    @graph_break
    def wait(self) -> Result:
        """Make the current CUDA stream wait for the exchange. The host does not wait.

        Returns:
            What `dispatch` or `combine` would have returned. The current stream may now use it.
        """
        self._call.wait()
        return self._result


class Dispatcher:
    """Sends tokens to experts that are spread over a group, and sums what comes back.

    Expert e lives on rank `e // (num_experts // group size)`. Building a Dispatcher and calling it
    are collective: every rank of the group does so, in the same order. Copying or pickling one is
    local, and a copy uses the same group.

    Example:
        dispatcher = Dispatcher(num_experts, group)
        routed = dispatcher.dispatch(tokens, expert_ids, weights)
        rows = experts(routed.tokens, routed.tokens_per_expert)
        output = dispatcher.combine(rows, routed, weighted=True)

    Args:
        num_experts: the experts of the whole group, a multiple of its size.
        group: the expert-parallel group or one-dimensional DeviceMesh. None is the default group.
        config: the settings, or None for the defaults with any NIMBLE_* environment variables.
        name: the layer's name in metrics and recordings. By default layers are numbered.
        spare_experts: each rank's spare slots, in which it may compute rows of a local peer's hot
            expert. `borrow` brings their weights. None takes `Config.spare_experts`.
        expert_size: the number of parameters of one expert, by which loans are judged. By default
            it is taken to be 1.5 * H * H.

    Raises:
        NimbleError: on every rank, if any rank's arguments are bad or the ranks disagree.
    """

    def __init__(
        self,
        num_experts: int,
        group: GroupArgument = None,
        config: Config | None = None,
        name: str = "",
        spare_experts: int | None = None,
        expert_size: int | None = None,
    ) -> None:
        transport = transport_for(group)
        compile_share_of_closed_form(transport.rank, transport.size)
        with joining_group(transport, config, "building a Dispatcher") as facts:
            check_num_experts(num_experts, transport.size)
            facts["num_experts"] = str(num_experts)
            settings = context_for(transport, config).config
            self._lending = check_lending(spare_experts, expert_size, settings)
            facts |= self._lending.facts()
        self._binding = GroupBinding(group, config)
        self.num_experts = int(num_experts)
        self.config = self._context.config
        self.name = str(name) or next_layer_name()
        self._has_checked_borrows = False  # whether all ranks have compared a forward pass's
        compile_closed_form()
        if self.spare_experts:
            compile_lending()
        set_up_windows(self._context)

    @property
    def spare_experts(self) -> int:
        """The number of each rank's spare slots."""
        return self._lending.spare_experts

    @graph_break
    def dispatch(
        self,
        tokens: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        *,
        overlap: Callable[[Routed], object] | None = None,
    ) -> Routed:
        """Send each token to its experts. Collective and differentiable, with one host sync.

        Args:
            tokens: [T, H], of any dtype. T may differ between ranks and calls, and may be 0.
            expert_ids: [T, K] integers. An id of -1 means no expert.
            weights: [T, K], the router's weights. They arrive with their tokens, unapplied.
            overlap: a function that launches other work, such as a shared expert. It is called
                after the first round has been issued and before the others, so that the work
                overlaps them even under CUDA_DEVICE_MAX_CONNECTIONS=1. It is given the result,
                whose values have not arrived yet. It must issue no collective.

        Returns:
            The rows and weights for this rank's experts, and each expert's number of rows.

        Raises:
            NimbleError: on every rank, if any rank's arguments are bad, an id is out of range, or
                the ranks disagree on H, K, a dtype or the need for gradients.
        """
        call, routed = self._start_dispatch(DispatchInputs(tokens, expert_ids, weights), overlap)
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
        """Send the experts' results back, and sum each token's rows.

        It is collective and differentiable, and has no host sync.

        Args:
            rows: [R, H], one for each of `routed.tokens`. H and the dtype may differ from the
                tokens'.
            routed: what `dispatch` returned.
            weighted: whether to multiply the rows by `routed.weights` first, in fp32.
            overlap: as in `dispatch`.

        Returns:
            [T, H], in the dtype of `rows`.

        Raises:
            NimbleError: if `rows` do not match `routed`. Only the rank at fault raises it, unless
                `Config.debug` is set.
        """
        call, output = self._start_combine(rows, routed, weighted, overlap)
        call.wait()
        return output

    @graph_break
    def start_dispatch(
        self, tokens: Tensor, expert_ids: Tensor, weights: Tensor
    ) -> Pending[Routed]:
        """Start a `dispatch`, but do not make the current stream wait for it. Collective.

        Do not modify the inputs until `wait` has been called on the result.

        Args:
            tokens: [T, H], as in `dispatch`.
            expert_ids: [T, K] integers.
            weights: [T, K].

        Returns:
            An object whose `wait` returns the Routed.

        Raises:
            NimbleError: as in `dispatch`.
        """
        return Pending(*self._start_dispatch(DispatchInputs(tokens, expert_ids, weights), None))

    @graph_break
    def start_combine(
        self, rows: Tensor, routed: Routed, weighted: bool = False
    ) -> Pending[Tensor]:
        """Start a `combine`, but do not make the current stream wait for it. Collective.

        Do not modify `rows` until `wait` has been called on the result.

        Args:
            rows: [R, H], as in `combine`.
            routed: what `dispatch` returned.
            weighted: whether to multiply the rows by `routed.weights` first.

        Returns:
            An object whose `wait` returns the sums, [T, H].

        Raises:
            NimbleError: as in `combine`.
        """
        return Pending(*self._start_combine(rows, routed, weighted, None))

    @graph_break
    def borrow(self, weight: ExpertWeight, routed: Routed) -> Tensor:
        """Fetch one weight of the experts in this rank's spare slots from their owners.

        It is collective: every rank calls it between the dispatch and the combine, whether or not
        its slots have rows. It is differentiable once, and the gradient is added to the owners'
        `weight`. It has a host sync only before this Dispatcher's first combine.

        The result's memory is freed by the first dispatch after the combine, and the backward pass
        fills it again. So do not change `weight` until then. A checkpoint that holds the borrow
        must also hold the dispatch and the combine.

        Args:
            weight: [local experts, ...], or a list with one tensor [...] for each local expert.
            routed: what `dispatch` returned.

        Returns:
            [spare slots, ...], in the dtype of `weight`. A slot without a loan is zero.

        Raises:
            NimbleError: if `weight` is not as described, or the ranks disagree on its shape, its
                dtype or its need for a gradient. Every rank raises it before the first combine, or
                if `Config.debug` is set. Later only a rank whose own `weight` is bad does.
        """
        return self.start_borrow([weight], routed).wait()[0]

    @graph_break
    def start_borrow(self, weights: Sequence[ExpertWeight], routed: Routed) -> PendingBorrow:
        """Start a `borrow` of several weights in one batch, but do not wait for it. Collective.

        Run this rank's own experts before calling `wait`. They then hide the weights' transfer,
        and in the backward pass that of the gradients.

        Args:
            weights: each is as in `borrow`.
            routed: what `dispatch` returned.

        Returns:
            An object whose `wait` returns a list with [spare slots, ...] for each weight.

        Raises:
            NimbleError: as in `borrow`.
        """
        self._check_borrow(weights, routed)
        return self._start_borrow(weights, routed, self.spare_experts)

    @graph_break
    def observe(self, tokens: Tensor, expert_ids: Tensor) -> None:
        """Count and plan a dispatch for the metrics and the recording, but send no tokens.

        It is collective, with one host sync. In a checkpoint's recompute it does nothing. After 64
        calls, or at exit, one rank logs a verdict on whether to switch nimble-moe on.

        Args:
            tokens: [T, H]. Only their shape, dtype and device are used.
            expert_ids: [T, K] integers. An id of -1 means no expert.

        Raises:
            NimbleError: as in `dispatch`.
        """
        if not is_recomputing():
            with hidden_from_modes():
                dispatch_context = self._dispatch_context(self._context, tokens)
                dispatch_context.observe(self._context, self.name, tokens, expert_ids)

    @property
    def _context(self) -> GroupContext:
        return self._binding.context

    @cached_property
    def _stock_config(self) -> Config:
        """The settings under which a dispatch sends just what the stock path would."""
        return replace(
            self.config,
            mode="exact",
            routes="direct",
            fp8=False,
            record="",
            nvlink="collective",
            spare_experts=0,
        )

    def _dispatch_context(self, context: GroupContext, tokens: object) -> DispatchContext:
        """Find or create the DispatchContext for these experts and the tokens' device."""
        lending = (
            self._lending
            if context.config.mode == "dedup"
            else self._lending._replace(spare_experts=0)
        )
        key = self.num_experts, context.transport.device_for(tokens), lending
        if key not in context.dispatch_contexts:
            set_up_windows(context)  # a Dispatcher that was unpickled has not done this yet
            context.dispatch_contexts[key] = DispatchContext(context, *key)
        return context.dispatch_contexts[key]

    def _start_dispatch(
        self, inputs: DispatchInputs, overlap: Callable[[Routed], object] | None
    ) -> tuple[ExchangePass, Routed]:
        refuse_func_transforms()
        call = ExchangePass("dispatch_forward", pause=overlap is not None)
        send = partial(self._send, inputs, torch.is_grad_enabled(), call)
        routed = Routed(*Dispatch.apply(inputs.tokens, inputs.weights, inputs.expert_ids, send))
        _run_overlap(call, overlap, routed)
        if self.config.measure:
            context = self._context
            measure_if_due(context, self._dispatch_context(context, inputs.tokens), inputs, call)
        return call, routed

    def _send(
        self, inputs: DispatchInputs, grad_enabled: bool, call: ExchangePass
    ) -> tuple[list[Tensor], DispatchHandle]:
        """Issue a forward dispatch. This runs inside the autograd function."""
        context = self._context
        while context.borrowed_weights:
            context.borrowed_weights.pop().free()
        layer: str | None = self.name
        if self.config.observe:
            # Plan with the user's settings for the metrics, but send as the stock path would.
            self.observe(inputs.tokens, inputs.expert_ids)
            context = context_for(context.transport, self._stock_config)
            context.initialize()
            layer = None
        dispatch_context = self._dispatch_context(context, inputs.tokens)
        outputs, handle = dispatch_context.dispatch(context, layer, inputs, grad_enabled, call)
        if self.spare_experts and not handle.loans.any_in_group:
            outputs[-1] = torch.from_numpy(np.append(outputs[-1].numpy(), [0] * self.spare_experts))
        return outputs, handle

    def _borrow_filled_slots(
        self, weights: Sequence[ExpertWeight], routed: Routed
    ) -> PendingBorrow:
        """Do `start_borrow` for SpareSlots, whose weights are the same in every call."""
        if self.config.debug or not self._has_checked_borrows:
            self._check_borrow(weights, routed)
        return self._start_borrow(weights, routed, None)

    def _start_borrow(
        self, weights: Sequence[ExpertWeight], routed: Routed, num_slots: int | None
    ) -> PendingBorrow:
        if is_recomputing() and any(each.is_combined for each in routed._borrows):
            raise NimbleError(
                "A checkpoint repeats a borrow without its dispatch and its combine, so the "
                "gradients could not return. Checkpoint the combine too, and the dispatch."
            )
        handle = routed._handle
        handle.transport.order.add(f"a borrow of {len(weights)} for dispatch {handle.number}")
        routed._borrows.append(PendingBorrow(handle.transport, handle.loans, weights, num_slots))
        return routed._borrows[-1]

    def _check_borrow(self, weights: Sequence[ExpertWeight], routed: Routed) -> None:
        """Raise if a borrow's arguments are bad. In the first forward pass, all ranks are told."""
        refuse_func_transforms()
        transport = self._context.transport
        device = routed._handle.device if isinstance(routed, Routed) else transport.device_for()
        metadata = MetadataExchange(transport, "a borrow", device)
        with metadata.checking() as facts:
            facts["which dispatch is meant"] = self._check_routed(routed)
            num_local_experts = self.num_experts // transport.size
            if len(routed.tokens_per_expert) != num_local_experts + self.spare_experts:
                raise NimbleError(
                    "routed comes from a Dispatcher with other experts or spare slots. Call borrow "
                    "on that Dispatcher."
                )
            facts |= check_borrow(weights, num_local_experts, device)
        if self.config.debug or not self._has_checked_borrows:
            with hidden_from_modes():
                metadata.handshake()
        metadata.raise_locally()

    def _check_routed(self, routed: Routed) -> str:
        """Raise unless `routed` comes from a dispatch on this group, and name that dispatch."""
        if not isinstance(routed, Routed):
            raise NimbleError(f"routed is a {type(routed).__name__}. Pass what dispatch returned.")
        if routed._handle.transport is not self._context.transport:
            raise NimbleError(
                "routed comes from a dispatch on another group. Pass it to a Dispatcher of that "
                "group."
            )
        return f"dispatch {routed._handle.number}"

    def _start_combine(
        self,
        rows: Tensor,
        routed: Routed,
        weighted: bool,
        overlap: Callable[[Tensor], object] | None,
    ) -> tuple[ExchangePass, Tensor]:
        refuse_func_transforms()
        self._check_combine(rows, routed, weighted)
        handle = routed._handle
        scales = routed.weights if weighted else None
        if not handle.num_expert_rows and scales is None:
            rows = _attach_to_graph(rows, routed)
        call = ExchangePass("combine_forward", pause=overlap is not None)
        borrowed, anchors = finish_borrows(routed._borrows)
        if routed._borrows:
            self._has_checked_borrows = True
            self._context.borrowed_weights.update(borrowed)
        (output,) = Combine.apply(rows, None, scales, handle, call, borrowed, *anchors)
        _run_overlap(call, overlap, output)
        return call, output

    def _check_combine(self, rows: Tensor, routed: Routed, weighted: bool) -> None:
        """Raise if a combine's arguments are bad. Only in debug mode are the other ranks told."""
        transport = self._context.transport
        metadata = MetadataExchange(transport, "a combine", transport.device_for(rows))
        with metadata.checking() as facts:
            facts["which dispatch is combined"] = self._check_routed(routed)
            handle = routed._handle
            scales = routed.weights if weighted else None
            facts |= check_combine(rows, handle.num_expert_rows, handle.device, scales)
        if self.config.debug:
            with hidden_from_modes():
                metadata.handshake()
        metadata.raise_locally()


def _attach_to_graph(empty_rows: Tensor, routed: Routed) -> Tensor:
    """Make an empty tensor depend on the dispatch's outputs, unless it is in a graph already.

    A rank that got no rows may skip its experts. It must still join both backward passes, which
    bring it the gradients of the tokens that it sent.
    """
    if empty_rows.requires_grad or not empty_rows.is_floating_point():
        return empty_rows
    received = routed.tokens if routed.tokens.requires_grad else routed.weights
    if not received.requires_grad:
        return empty_rows
    return empty_rows + received.sum().real.to(empty_rows.dtype)


def _run_overlap(
    call: ExchangePass, overlap: Callable[[Result], object] | None, result: Result
) -> None:
    """Call the user's `overlap` function while the pass is paused, and then issue the rest."""
    if overlap is not None:
        try:
            overlap(result)
        finally:
            # The peers are waiting for the remaining rounds, even if `overlap` raises. A checkpoint
            # does that on purpose, to end its recompute early.
            call.finish()
