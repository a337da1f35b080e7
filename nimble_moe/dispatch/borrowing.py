"""Borrowing as a part of autograd's graph: the borrowers' gradients return to the owners.

A borrow makes two nodes, one when it starts and one when it is waited for. The backward pass
reaches them in the opposite order. So whatever ran between them, usually the rank's own experts,
hides the weights' transfer in the forward pass, and the gradients' transfer in the backward pass:

    forward                                      backward, from the bottom up
    start       posts the weights                waits for the gradients, and adds them
    own experts
    wait        waits for the weights            posts the gradients
    spare slots
    combine                                      brings the weights again, with its first round

A lender has no use for what it borrowed, but it must still receive the gradients. So the second
node has an empty output, the *anchor*, which the combine takes as an input.

Both nodes are made even if nothing is lent. ZeRO and DDP reduce gradients in the order in which
they become ready, and that order must be the same in a replica that has other loans, or none.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nimble_moe.dispatch.weight_transfer import (
    BorrowedWeights,
    ExpertWeight,
    MessageBatch,
    RankLoans,
    as_message,
    tensors_of,
)
from nimble_moe.errors import NimbleError
from nimble_moe.group.layers import is_checkpointing, is_recomputing
from nimble_moe.transport.collectives import Transport
from nimble_moe.transport.custom_ops import graph_break, hidden_from_modes


class PendingBorrow:
    """A borrow that has been started. Call `wait` for the borrowed weights.

    Args:
        transport: the group.
        loans: this rank's.
        weights: this rank's own, which have been checked.
        num_slots: the first dimension of the results, or None for the filled slots alone. With
            None, a weight that was not lent gets no gradient from here, instead of zeros.

    Attributes:
        memory: holds the borrowed weights.
        anchor: what the combine must depend on, once `wait` has been called. It stays None if no
            weight needs a gradient.
        is_combined: whether its dispatch's combine has been called.
    """

    def __init__(
        self,
        transport: Transport,
        loans: RankLoans,
        weights: Sequence[ExpertWeight],
        num_slots: int | None,
    ) -> None:
        self.anchor: Tensor | None = None
        self.is_combined = False
        self._transport = transport
        self._result: list[Tensor] | None = None
        with hidden_from_modes():  # so selective checkpointing borrows again, and keeps nothing
            with torch.no_grad():
                self._gradients = _ReturnedGradients(
                    transport, loans, weights, num_slots is not None
                )
                size = len(loans.owners) if num_slots is None else num_slots
                self.memory = BorrowedWeights(loans, weights, size)
                self._batch = MessageBatch(transport, "borrow_forward", self.memory.messages())
            # Each view is a node of its own, so the gradients become ready in a fixed order.
            tensors = [each.view_as(each) for weight in weights for each in tensors_of(weight)]
            self._link = _StartBorrow.apply(self._gradients, *tensors)

    @graph_break
    def wait(self) -> list[Tensor]:
        """Make the current CUDA stream wait for the weights. The host does not wait.

        Returns:
            For each weight, [spare slots, ...]. The current stream may now use them.
        """
        if self._result is None:
            with hidden_from_modes():
                self._batch.wait()
                anchor, *self._result = _WaitBorrow.apply(self._link, self._gradients, self.memory)
            self.anchor = anchor if anchor.requires_grad else None
        return self._result

    def postpone_refill(self) -> Callable[[Tensor], None]:
        """Keep the combine from refilling the memory, and return a tensor hook that does so."""
        self.memory.is_refilled_by_combine = False
        transport, unfilled = self._transport, [self.memory]

        def refill(_: Tensor) -> None:
            if unfilled:  # popping it leaves the memory to autograd alone
                MessageBatch(transport, "borrow_backward", unfilled.pop().refill()).wait()

        return refill if _keeps_borrowed_weights() else lambda _: None


def finish_borrows(borrows: list[PendingBorrow]) -> tuple[list[BorrowedWeights], list[Tensor]]:
    """Wait for a dispatch's borrows, before its combine.

    Returns:
        The memory that may be freed until the combine's backward pass, and the anchors.
    """
    if not borrows:
        return [], []
    for pending in borrows:
        pending.wait()
        pending.is_combined = True
    anchors = [pending.anchor for pending in borrows if pending.anchor is not None]
    return [pending.memory for pending in borrows if _keeps_borrowed_weights()], anchors


def _keeps_borrowed_weights() -> bool:
    """Whether autograd would keep them for long. A recompute's are used at once."""
    return torch.is_grad_enabled() and not (is_checkpointing() or is_recomputing())


def _without_memory(weight: ExpertWeight) -> ExpertWeight:
    """Replace each temporary tensor, such as a parameter's cast, by one that has only its shape."""
    if not isinstance(weight, Tensor):
        return [tensor for each in weight for tensor in tensors_of(_without_memory(each))]
    if isinstance(weight, torch.nn.Parameter):
        return weight
    return weight.new_empty(()).expand(weight.shape).requires_grad_(weight.requires_grad)


class _ReturnedGradients:
    """The backward pass of one borrow. It keeps none of the borrowed weights."""

    def __init__(
        self,
        transport: Transport,
        loans: RankLoans,
        weights: Sequence[ExpertWeight],
        always_returns: bool,
    ) -> None:
        self._transport = transport
        self._loans = loans
        self._weights = [_without_memory(weight) for weight in weights]
        self._shapes = [weight[0].shape for weight in weights]  # of one expert
        self._always_returns = always_returns
        self.is_needed = [any(t.requires_grad for t in tensors_of(weight)) for weight in weights]

    def post(self, slot_grads: Sequence[Tensor | None]) -> None:
        """Send each weight's gradient [slots, ...] to the owners, and receive the borrowers'."""
        lent, owners, _ = self._loans
        self._received: list[list[Tensor]] = []  # by weight, and then by loan
        messages = []
        for w, grads in enumerate(slot_grads):
            like, shape = tensors_of(self._weights[w])[0], self._shapes[w]
            received = [like.new_empty(shape) for _ in lent if self.is_needed[w]]
            self._received.append(received)
            if self.is_needed[w] and shape.numel():
                if grads is None:
                    grads = like.new_zeros(len(owners), *shape)
                messages += [as_message(received[i], to, False) for i, (_, to) in enumerate(lent)]
                messages += [as_message(grads[i], owner, True) for i, owner in enumerate(owners)]
        self._batch = MessageBatch(self._transport, "borrow_backward", messages)

    def collect(self) -> list[Tensor | None]:
        """Wait for the borrowers' gradients, and return the gradient of each weight's tensors."""
        self._batch.wait()
        grads: list[Tensor | None] = []
        for weight, received in zip(self._weights, self._received, strict=True):
            by_expert: dict[int, list[Tensor]] = {}
            for (expert, _), grad in zip(self._loans.lent, received, strict=False):
                by_expert.setdefault(expert, []).append(grad)
            if isinstance(weight, Tensor):
                grads.append(self._gradient(weight, by_expert))
            else:
                for expert, tensor in enumerate(weight):
                    whole = {...: by_expert[expert]} if expert in by_expert else {}
                    grads.append(self._gradient(tensor, whole))
        del self._received, self._batch
        return grads

    def _gradient(self, tensor: Tensor, parts: dict[Any, list[Tensor]]) -> Tensor | None:
        """Add up what the borrowers returned for each index of `tensor`, in the order of the loans.

        Megatron's fused kernels add a weight's gradient to its `main_grad`, and its DDP then
        ignores `grad`. So where there is a `main_grad`, the sum goes there too.
        """
        if not tensor.requires_grad:
            return None
        main_grad = getattr(tensor, "main_grad", None)
        grad = torch.zeros_like(tensor) if parts and main_grad is None else None
        for index, (total, *others) in parts.items():
            if others:
                total = total.to(torch.promote_types(total.dtype, torch.float32))
                for other in others:
                    total += other
            if main_grad is not None:
                main_grad[index].add_(total)
            elif grad is not None:
                grad[index] = total
        if grad is None and self._always_returns:
            return tensor.new_zeros(()).expand_as(tensor)
        return grad


class _StartBorrow(torch.autograd.Function):
    """The first node. Its empty output only leads to the second."""

    @staticmethod
    def forward(ctx: Any, gradients: _ReturnedGradients, *tensors: Tensor) -> Tensor:
        ctx.gradients = gradients
        return tensors[0].new_empty(0, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.gradients.collect()


class _WaitBorrow(torch.autograd.Function):
    """The second node. It returns the anchor, and then the borrowed weights."""

    @staticmethod
    def forward(
        ctx: Any, link: Tensor, gradients: _ReturnedGradients, memory: BorrowedWeights
    ) -> tuple[Tensor, ...]:
        ctx.gradients, ctx.device = gradients, link.device
        ctx.set_materialize_grads(False)
        borrowed = memory.aliases()
        frozen = [each for i, each in enumerate(borrowed) if not gradients.is_needed[i]]
        ctx.mark_non_differentiable(*frozen)
        return torch.empty_like(link), *borrowed

    @staticmethod
    def backward(ctx: Any, _: Tensor, *slot_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NimbleError(
                "borrow can be differentiated only once. Leave out create_graph=True, or set "
                "spare_experts to 0."
            )
        ctx.gradients.post(slot_grads)
        return empty_gradient(ctx.device), None, None


def empty_gradient(device: torch.device) -> Tensor:
    """Return the gradient of an anchor. With None, autograd might change threads, and so order."""
    return torch.empty(0, dtype=torch.float32, device=device)
