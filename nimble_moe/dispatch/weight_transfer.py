"""Moves lent experts' weights to their borrowers, and the gradients back. Autograd is not here.

Only a node's lenders and borrowers take part, by sends and receives on the group. Both ends list
their messages by weight and then by loan, so the messages match without any header.

A transfer runs on the communication stream, beside the rank's own experts. It cannot run beside a
dispatch's rounds instead, since NCCL runs one communicator's calls one after another. To share the
time of a round, messages must be in that round's batch, as those of `BorrowedWeights.refill` are.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nimble_moe.errors import NimbleError
from nimble_moe.group.profiling import profiler_range
from nimble_moe.planning.loans import Loans
from nimble_moe.telemetry.totals import totals
from nimble_moe.transport.collectives import PostedExchange, Transport
from nimble_moe.transport.point_to_point import Message
from nimble_moe.transport.streams import CommEvent, without_record_stream
from nimble_moe.transport.tensor_forms import materialized

# One weight of all local experts: a tensor [local experts, ...], or a tensor [...] for each expert.
ExpertWeight = Tensor | Sequence[Tensor]


def tensors_of(weight: ExpertWeight) -> Sequence[Tensor]:
    """Return the one tensor of a stacked weight, or else each expert's tensor."""
    return [weight] if isinstance(weight, Tensor) else weight


class RankLoans(NamedTuple):
    """One rank's part in the loans of a dispatch.

    Attributes:
        lent: for each copy that the rank sends, its local expert and the borrower's rank.
        owners: for each of its filled slots, the owner's rank. Slots are filled from the first.
        any_in_group: whether any rank of the group has a loan.
    """

    lent: Sequence[tuple[int, int]] = ()
    owners: Sequence[int] = ()
    any_in_group: bool = False

    @classmethod
    def of_rank(cls, loans: Loans, rank: int) -> "RankLoans":
        """Pick one rank's loans from those of the group."""
        num_local = len(loans.rows_per_expert) // len(loans.rows_per_rank)
        lent, owners = [], []
        for expert, borrower, _, _ in loans.table.tolist():
            owner, local_expert = divmod(expert, num_local)
            if owner == rank:
                lent.append((local_expert, borrower))
            elif borrower == rank:
                owners.append(owner)
        return cls(lent, owners, len(loans.table) > 0)


NO_LOANS = RankLoans()


def as_message(tensor: Tensor, peer: int, is_send: bool) -> Message:
    """Describe a tensor to send, or a contiguous one to receive into, as plain bytes."""
    data = materialized(tensor.detach()).view(-1).view(torch.uint8)
    return Message(without_record_stream(data), peer, is_send)


def count_messages(transport: Transport, messages: Sequence[Message]) -> None:
    """Add messages that are about to be posted to the metrics and to the link monitor's counts."""
    moved = np.zeros((2, transport.size), np.int64)  # sent, received
    for data, peer, is_send in messages:
        moved[int(not is_send), peer] += len(data)
    transport.count_traffic_totals(moved, 1)
    totals.bytes_lent += int(moved[0].sum())


class MessageBatch:
    """Posts messages on the communication stream. Every rank of the group does so, even with none.

    Args:
        transport: the group.
        name: what they are, for profiles and the watchdog, such as "borrow_forward".
        messages: this rank's.
    """

    def __init__(self, transport: Transport, name: str, messages: Sequence[Message]) -> None:
        self._transport = transport
        self._posted: PostedExchange | None = None
        if not messages:
            transport.num_issued += 1  # so that the watchdog numbers rounds alike on all ranks
            return
        count_messages(transport, messages)
        self._event = event = CommEvent(messages[0].data.device)
        with profiler_range(transport, name, event), event.issue(*[each.data for each in messages]):
            self._posted = transport.post_messages(messages, "the lent experts")

    def wait(self) -> None:
        """Make the current stream wait for the messages. On gloo the host waits."""
        posted, self._posted = self._posted, None
        if posted is not None:
            with self._event.resume():
                self._transport.wait(posted)
            self._event.wait()


class BorrowedWeights:
    """The memory of one rank's spare slots for some weights, and what fills it.

    As in FSDP, the memory can be freed between forward and backward, while autograd keeps the
    tensors. All ranks of the group must free and refill at the same points.

    Args:
        loans: this rank's.
        weights: this rank's own, which its borrowers get.
        num_slots: the slots to allocate. Those without a loan are zero.

    Attributes:
        buffers: for each weight, [num_slots, ...].
        is_refilled_by_combine: whether the combine's backward pass is to call `refill`.
    """

    def __init__(self, loans: RankLoans, weights: Sequence[ExpertWeight], num_slots: int) -> None:
        self._loans = loans
        self._weights = weights
        self.buffers = [weight[0].new_empty(num_slots, *weight[0].shape) for weight in weights]
        self.is_refilled_by_combine = True
        self._is_freed = self._is_in_backward = False
        self._handed_out: list[weakref.ref] = []

    def messages(self) -> list[Message]:
        """Zero the slots that have no loan, and return the messages that fill all others."""
        lent, owners, _ = self._loans
        messages = []
        for weight, buffer in zip(self._weights, self.buffers, strict=True):
            if len(buffer) > len(owners):
                buffer[len(owners) :].zero_()
            messages += [as_message(buffer[i], peer, False) for i, peer in enumerate(owners)]
            messages += [as_message(weight[expert], peer, True) for expert, peer in lent]
        return [message for message in messages if len(message.data)]

    def aliases(self) -> list[Tensor]:
        """Return the buffers for the user, as tensors that a refill does not count as changing."""
        aliases = [buffer.data for buffer in self.buffers]
        self._handed_out += map(weakref.ref, aliases)
        return aliases

    def free(self) -> None:
        """Free the buffers' memory until `refill`, unless the backward pass has already begun."""
        if self._is_in_backward:
            return
        self._is_freed = True
        for buffer in self.buffers:
            if buffer.untyped_storage().resizable():  # it is not once NumPy has seen it
                buffer.untyped_storage().resize_(0)
        self._set_class_of_aliases(_FreedTensor)

    def refill(self) -> list[Message]:
        """Allocate the buffers again if they were freed, and return the messages that fill them.

        Raises:
            NimbleError: if the memory of the rank's own weights has been freed too.
        """
        self._is_in_backward = True
        if not self._is_freed:
            return []
        own = [tensor for weight in self._weights for tensor in tensors_of(weight)]
        if any(tensor.untyped_storage().nbytes() == 0 < tensor.numel() for tensor in own):
            raise NimbleError(
                "The weights that were given to borrow have been freed, but the backward pass of "
                "combine must send them again. Under FSDP, shard a module that includes combine."
            )
        self._is_freed = False
        self._set_class_of_aliases(Tensor)
        for buffer in self.buffers:
            if buffer.untyped_storage().nbytes() < buffer.nbytes:
                buffer.untyped_storage().resize_(buffer.nbytes)
        return self.messages()

    def _set_class_of_aliases(self, kind: type[Tensor]) -> None:
        for reference in self._handed_out:
            if (alias := reference()) is not None:
                alias.__class__ = kind


class _FreedTensor(Tensor):
    """What a borrowed weight is while it has no memory, since reading it would crash."""

    _METADATA = ("__get__", "size", "dim", "numel", "untyped_storage", "element_size")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in cls._METADATA:
            return super().__torch_function__(func, types, args, kwargs)
        raise NimbleError(
            "This borrowed weight has been freed until its layer's backward pass, because a later "
            "dispatch has begun. Clone it to keep it."
        )
