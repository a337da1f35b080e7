"""Tokens to their experts and back: the public class."""

import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Generic, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nimble_kernels import HOST, Kernels
from nimble_kernels.scatter_fp8 import FP8_DTYPES, fp8_row_bytes
from nimble_kernels.tables import aligned
from nimble_kernels.warm import warm_token_kernels
from nimble_moe.config import Config
from nimble_moe.errors import ExpertOutOfRange, NimbleError, name_ranks
from nimble_moe.exchange.accounts import next_layer_name, recomputing
from nimble_moe.exchange.agreement import Agreement
from nimble_moe.exchange.autograd import Combine, Dispatch
from nimble_moe.exchange.channel import Channel, channel_for, connecting, transport_for
from nimble_moe.exchange.lists import Census, Sorter
from nimble_moe.exchange.streams import Flight, capturing
from nimble_moe.exchange.tables import draw_up
from nimble_moe.exchange.trip import Trip
from nimble_moe.planning.layout import lay_out
from nimble_moe.planning.schedule import Schedule
from nimble_moe.planning.scheduler import Decision

Result = TypeVar("Result")
_ID_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


@dataclass(frozen=True, eq=False)
class Routed:
    """What this rank's experts received, and what `combine` needs to send it back."""

    tokens: Tensor  # [R, H], ordered by local expert, then source rank, then position
    weights: Tensor  # [R]
    tokens_per_expert: Tensor  # [local experts] int64, on the CPU: reading it needs no sync
    _trip: Trip = field(repr=False)


class Pending(Generic[Result]):
    """A dispatch or a combine that is under way."""

    def __init__(self, flight: Flight, result: Result) -> None:
        self._flight, self._result = flight, result

    def wait(self) -> Result:
        """The result, which the current stream may now use. The host does not wait."""
        self._flight.wait()
        return self._result


class Dispatcher:
    """Sends tokens to experts that are spread over a group, and sums what comes back.

    Expert e lives on rank `e // (num_experts // group size)`. Building a Dispatcher and calling it
    are collective: every rank of the group does so, in the same order. `name` is its layer's,
    for metrics and recordings.
    """

    def __init__(
        self, num_experts: int, group: dist.ProcessGroup | None = None,
        config: Config | None = None, name: str = "",
    ) -> None:  # fmt: skip
        transport = transport_for(group)
        with connecting(transport, config, "building a Dispatcher") as facts:
            whole = isinstance(num_experts, int | np.integer)
            if not whole or num_experts < 1 or num_experts % transport.size:
                raise NimbleError(
                    f"num_experts is {num_experts!r}, which {transport.size} ranks cannot share "
                    f"equally. Use a positive multiple of {transport.size}."
                )
            facts["num_experts"] = str(num_experts)
        self._channel = channel_for(transport, config)
        self.num_experts, self.config = int(num_experts), self._channel.config
        self._transport, self._facts = transport, {"num_experts": str(num_experts)}
        self.name = str(name) or next_layer_name()
        self._sorters: dict[tuple[torch.device, bool], Sorter] = {}
        self._warm: set[tuple] = set()

    @cached_property
    def _carrier(self) -> Channel:
        """The channel that tokens take. While we only observe, it does what stock would."""
        if not self.config.observe:
            return self._channel
        stock = replace(self.config, mode="exact", routes="direct", fp8=False, record="")
        channel = channel_for(self._transport, stock)
        channel.settle()
        return channel

    def dispatch(self, tokens: Tensor, expert_ids: Tensor, weights: Tensor) -> Routed:
        """Send tokens [T, H] to experts [T, K] with weights [T, K]. An id of -1 is no expert."""
        return self.start_dispatch(tokens, expert_ids, weights).wait()

    def combine(self, rows: Tensor, routed: Routed, weighted: bool = False) -> Tensor:
        """[T, H]: the sum of each token's rows [R, H], times `routed.weights` if `weighted`."""
        return self.start_combine(rows, routed, weighted).wait()

    def start_dispatch(
        self, tokens: Tensor, expert_ids: Tensor, weights: Tensor
    ) -> Pending[Routed]:
        """`dispatch`, without waiting for the tokens. Leave the inputs as they are until `wait`."""
        if self.config.observe:
            self.observe(tokens, expert_ids)
        channel, rank = self._carrier, self._transport.rank
        sorter, kernels, ids, counts, census = self._count(channel, tokens, expert_ids, weights)
        flight = Flight(tokens.device)
        with flight.issue(ids, counts, *sorter.lists):
            places = kernels.place_routes(ids, sorter.lists, counts)
            parents, choices = kernels.link_routes(ids, sorter.lists, places)
            began = time.perf_counter()  # the device works on those while the host plans
            decision = self._decide(channel, census, tokens)
            schedule = cast(Schedule, decision.schedule)
            layout = lay_out(schedule, rank)
            blueprint = draw_up(schedule, layout, census, rank, *ids.shape)
            channel.accounts.planned_in(time.perf_counter() - began)
            trip = Trip.build(
                self._transport, kernels, layout, blueprint, census, parents, choices, ids.shape
            )
        lap = None if self.config.observe else channel.expect(decision)
        rows, routed_weights = Dispatch.apply(
            tokens, weights, trip, flight, channel.config.fp8, lap
        )
        if not self.config.observe:  # while the tokens travel
            self._account(decision, census, tokens, ids)
        per_expert = torch.from_numpy(
            census.per_expert.reshape(self._transport.size, -1)[rank].copy()
        )
        return Pending(flight, Routed(rows, routed_weights, per_expert, trip))

    def observe(self, tokens: Tensor, expert_ids: Tensor) -> None:
        """Count and plan a dispatch, for the metrics and the recording, and send nothing."""
        if not recomputing():
            _, _, ids, _, census = self._count(self._channel, tokens, expert_ids, expert_ids)
            self._account(self._decide(self._channel, census, tokens), census, tokens, ids)

    def start_combine(
        self, rows: Tensor, routed: Routed, weighted: bool = False
    ) -> Pending[Tensor]:
        """`combine`, without waiting for the sums. Leave `rows` as they are until `wait`."""
        agreement = Agreement(self._transport, "a combine", self._transport.device_for(rows))
        with agreement.checking() as facts:
            facts |= _check_combine(rows, routed, weighted)
            if routed._trip.transport is not self._transport:
                raise NimbleError("routed comes from another group. Combine where you dispatched.")
        if self.config.debug:
            agreement.handshake()
        agreement.raise_locally()
        flight, weights = Flight(rows.device), routed.weights if weighted else None
        return Pending(flight, Combine.apply(rows, weights, routed._trip, flight))

    def _count(
        self, channel: Channel, tokens: Tensor, expert_ids: Tensor, weights: Tensor
    ) -> tuple[Sorter, Kernels, Tensor, Tensor, Census]:
        """Check the call, count its ids, and gather every rank's counts."""
        if capturing(tokens):
            raise NimbleError(
                "A dispatch cannot be captured in a CUDA graph, since its sizes change with every "
                "step. Capture the layers around it instead."
            )
        device = self._transport.device_for(tokens)
        agreement = Agreement(self._transport, "a dispatch", device)
        agreement.steering, sorter = channel.steering, self._sorter(channel, device)
        with agreement.checking() as facts:
            facts |= self._facts | _check_dispatch(tokens, expert_ids, weights, self.config.fp8)
            kernels, ids = self._kernels(sorter, tokens, expert_ids), aligned(expert_ids.long())
            counts = kernels.count_routes(ids, sorter.lists, sorter.blocks)
        parts = (sorter.blank_record(),) if agreement.failure else sorter.parts(counts)
        census = sorter.census(agreement.gather(np.empty(0, np.int32), *parts))
        self._check_ids(census)
        return sorter, kernels, ids, counts, census

    def _account(self, decision: Decision, census: Census, tokens: Tensor, ids: Tensor) -> None:
        channel, row_bytes = self._channel, tokens.shape[1] * tokens.element_size()
        channel.accounts.add_load(self.name, census.per_expert)
        channel.accounts.record(self.name, ids, self.num_experts, row_bytes)
        channel.enter(decision, lambda: census.choices.sum(2) * row_bytes, row_bytes, 4, ids.device)

    def _sorter(self, channel: Channel, device: torch.device) -> Sorter:
        key = device, channel.config.mode == "dedup"
        if key not in self._sorters:
            fabric, rank = channel.scheduler(device).fabric, self._transport.rank
            self._sorters[key] = Sorter.of(fabric, rank, self.num_experts, key[1], device)
        return self._sorters[key]

    def _kernels(self, sorter: Sorter, tokens: Tensor, expert_ids: Tensor) -> Kernels:
        """The kernels, with all that these shapes will need compiled, backward passes included."""
        kernels = self._channel.kernels(tokens.device)
        shapes = (tokens.shape[1], tokens.dtype, expert_ids.shape[1], self.config.fp8)
        if (tokens.is_cuda or kernels is HOST) and (id(sorter), *shapes) not in self._warm:
            warm_token_kernels(kernels, sorter.lists, sorter.blocks, *shapes)
            self._warm.add((id(sorter), *shapes))
        return kernels

    def _check_ids(self, census: Census) -> None:
        if np.count_nonzero(census.out_of_range):
            ranks = [self._transport.global_ranks[r] for r in np.flatnonzero(census.out_of_range)]
            raise ExpertOutOfRange(
                f"On {name_ranks(ranks)}: {census.out_of_range.sum()} expert id(s) are out of "
                f"range. Use 0 to {self.num_experts - 1}, or -1 for no expert."
            )

    def _decide(self, channel: Channel, census: Census, tokens: Tensor) -> Decision:
        # Combine and backward reuse the schedule at full width, so that is what it is made for.
        row_bytes = tokens.shape[1] * tokens.element_size()
        if self.config.fp8:
            row_bytes = max(row_bytes, fp8_row_bytes(tokens.shape[1]))
        scheduler, copies = channel.scheduler(tokens.device), int(census.per_expert.sum())
        conditions = channel.conditions(scheduler)
        decision = scheduler.decide_tokens(census.ends, row_bytes, copies, conditions)
        needed = cast(Schedule, decision.schedule).buffer_rows * row_bytes
        if needed > self.config.relay_memory:
            channel.warn_once(
                f"relay_memory is {self.config.relay_memory} bytes, but the smallest rounds for "
                f"these tokens need {needed}, and take that. Raise it, or dispatch fewer at once.",
                about="relay_memory",
            )
        return decision


def _check_dispatch(
    tokens: Tensor, expert_ids: Tensor, weights: Tensor, fp8: bool
) -> dict[str, str]:
    """The facts of a dispatch, if this rank's arguments fit each other."""
    named = {"tokens": tokens, "expert_ids": expert_ids, "weights": weights}
    for (name, tensor), shape in zip(named.items(), ("[T, H]", "[T, K]", "[T, K]"), strict=True):
        _check_matrix(tensor, name, shape)
        if tensor.device != tokens.device:
            raise NimbleError(f"{name} is on {tensor.device}. Move it to {tokens.device}.")
    if expert_ids.shape != weights.shape or expert_ids.shape[0] != tokens.shape[0]:
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in named.items())
        raise NimbleError(f"The shapes are {shapes}. They must be [T, H], [T, K] and [T, K].")
    if expert_ids.dtype not in _ID_DTYPES:
        raise NimbleError(f"expert_ids is {expert_ids.dtype}. Use an integer dtype, such as int64.")
    if fp8 and tokens.dtype not in FP8_DTYPES:
        raise NimbleError(f"Config.fp8 takes bf16, fp16 or fp32, not {tokens.dtype}. Turn it off.")
    return {
        "the hidden size": str(tokens.shape[1]),
        "top-k": str(expert_ids.shape[1]),
        "the dtype of tokens": str(tokens.dtype),
        "the dtype of weights": str(weights.dtype),
        # A rank that sat out the backward pass would hang the others.
        "whether tokens need a gradient": str(tokens.requires_grad and torch.is_grad_enabled()),
        "whether weights need a gradient": str(weights.requires_grad and torch.is_grad_enabled()),
    }


def _check_combine(rows: Tensor, routed: Routed, weighted: bool) -> dict[str, str]:
    if not isinstance(routed, Routed):
        raise NimbleError(f"routed is a {type(routed).__name__}. Pass what dispatch returned.")
    _check_matrix(rows, "rows", "[R, H]")
    count, device = routed._trip.rows, routed._trip.by_source.device
    if len(rows) != count or rows.device != device:
        raise NimbleError(
            f"combine got {len(rows)} rows on {rows.device}, but dispatch brought {count} on "
            f"{device}. Pass one row for each of routed.tokens, without padding."
        )
    if weighted and not (rows.is_floating_point() and routed.weights.shape == (count,)):
        raise NimbleError("weighted=True needs floating-point rows and one weight for each.")
    return {
        "the hidden size": str(rows.shape[1]),
        "the dtype of rows": str(rows.dtype),
        "weighted": str(bool(weighted)),
    }


def _check_matrix(tensor: object, name: str, shape: str) -> None:
    if not isinstance(tensor, Tensor):
        raise NimbleError(f"{name} is a {type(tensor).__name__}. Pass a tensor {shape}.")
    if tensor.dim() != 2 or tensor.shape[1] == 0:
        raise NimbleError(f"{name} has shape {list(tensor.shape)}. Reshape it to {shape}.")
