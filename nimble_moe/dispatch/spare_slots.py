"""Runs a framework's experts module on a dispatch with spare slots. All framework glue uses this.

The module is called once for the rank's own experts, just as without lending, and once more with
the borrowed weights if any slot is filled. So own weights are never copied, and the module's own
handling of their gradients stays in place.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from nimble_moe.dispatch.dispatcher import Dispatcher, Routed
from nimble_moe.dispatch.weight_transfer import ExpertWeight
from nimble_moe.errors import NimbleError
from nimble_moe.patching import patch_attribute
from nimble_moe.transport.custom_ops import graph_break


class SpareSlots:
    """The spare slots in one forward pass of a layer. Building it starts the borrow. Collective.

    Example:
        slots = SpareSlots(dispatcher, routed, [experts.w1, experts.w2])
        own_rows, spare_rows = slots.split(routed.tokens)
        own_output = experts(own_rows, slots.own_counts)
        rows = slots.append_output(own_output, lambda w: run(w, spare_rows, slots.spare_counts))

    Args:
        dispatcher: the layer's.
        routed: what its dispatch returned.
        weights: all weights and biases of the rank's own experts.

    Attributes:
        own_counts: [local experts] int64 on the CPU, the rows of the rank's own experts.
        spare_counts: [filled slots] int64 on the CPU, the rows of the borrowed ones.

    Raises:
        NimbleError: as `Dispatcher.borrow` does.
    """

    @graph_break
    def __init__(
        self, dispatcher: Dispatcher, routed: Routed, weights: Sequence[ExpertWeight]
    ) -> None:
        counts = routed.tokens_per_expert.numpy()
        own, spare = counts[: -dispatcher.spare_experts], counts[-dispatcher.spare_experts :]
        self.own_counts = torch.from_numpy(own)
        self.spare_counts = torch.from_numpy(spare[: len(routed._handle.loans.owners)])
        self._num_rows = [int(own.sum()), int(spare.sum())]
        self._pending = dispatcher._borrow_filled_slots(weights, routed)

    def split(self, rows: Tensor) -> Sequence[Tensor]:
        """Divide [R, ...] into the rows of the own experts, and those of the spare slots."""
        return rows.split(self._num_rows) if self._num_rows[1] else (rows, rows[:0])

    @graph_break
    def append_output(self, own_output: Tensor, run: Callable[[list[Tensor]], Tensor]) -> Tensor:
        """Wait for the borrowed weights, and run the spare slots if they have rows.

        Args:
            own_output: [own rows, H], what the rank's own experts returned.
            run: takes each weight as [filled slots, ...], and returns [spare rows, H].

        Returns:
            [R, H], the input of the combine.
        """
        borrowed = self._pending.wait()
        return torch.cat([own_output, run(borrowed)]) if self._num_rows[1] else own_output

    def refilling_at(self, output: Tensor) -> Tensor:
        """Borrow again when the backward pass reaches the experts, and not with the combine.

        That transfer overlaps nothing. But under ZeRO-3, the owners have their weights no sooner.

        Args:
            output: [R, H], from `append_output`.

        Returns:
            A view to use in its place. Its node is newer than the borrow's on every rank, so all
            ranks post the weights before the gradients.
        """
        output = output.view_as(output)
        if output.requires_grad:
            output.register_hook(self._pending.postpone_refill())
        return output


def stacked_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters of a module of experts, each of which should be [local experts, ...].

    Raises:
        NimbleError: if the module has other tensors too, which a borrower would lack.
    """
    parameters = {name: each for name, each in module._parameters.items() if each is not None}
    for name, _ in chain(module.named_parameters(), module.named_buffers()):
        if name not in parameters:
            raise NimbleError(
                f"{type(module).__name__} has a tensor {name}, which cannot be lent. Only the "
                "experts' own stacked weights and biases can. Set spare_experts to 0."
            )
    return parameters


@contextmanager
def holding_borrowed(module: nn.Module, borrowed: list[Tensor]) -> Iterator[None]:
    """Make a module of experts take the borrowed experts for its own, inside the block.

    Args:
        module: has the number of its experts as `num_experts`.
        borrowed: [filled slots, ...] for each of its `stacked_parameters`.
    """
    replacements = zip(stacked_parameters(module), borrowed, strict=True)
    with (
        patch_attribute(module, "_parameters", dict([*module._parameters.items(), *replacements])),
        patch_attribute(module, "num_experts", len(borrowed[0])),
    ):
        yield


def parameters_per_expert(module: nn.Module, num_experts: int) -> int | None:
    """Return a Dispatcher's `expert_size`, given how many experts the module's shapes cover."""
    # ZeRO-3 empties a parameter between its uses, and keeps its size in `ds_numel`.
    total = sum(getattr(each, "ds_numel", each.numel()) for each in module.parameters())
    return total // num_experts or None
