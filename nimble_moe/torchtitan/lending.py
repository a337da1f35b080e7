"""torchtitan's token dispatcher interface with spare slots.

`dispatch` returns only the own experts' rows, and `combine` first runs the experts once more, on
the borrowed weights. It calls the Dispatcher itself and not the ops, since which ranks run that
second call changes with every step, and no single compiled graph can hold that.

Shapes: T tokens on this rank, hidden size H, and top-k K.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torchtitan.models.common.moe import maybe_set_sparse_mesh

from nimble_kernels.tables import upload
from nimble_moe.dispatch.dispatcher import Dispatcher, Routed
from nimble_moe.dispatch.spare_slots import SpareSlots, holding_borrowed, stacked_parameters
from nimble_moe.torchtitan.dispatchers import pad_groups, without_padding
from nimble_moe.torchtitan.support import refuse_compiled_lending, refuse_type_checking

# Selective checkpointing keeps the results of these, as it does for `ops.FORWARD_OPS`.
FORWARD_OPS = {torch.ops.nimble_moe.dispatch.default, torch.ops.nimble_moe.combine.default}


class _Metadata(NamedTuple):
    """What `combine` needs of a `dispatch`."""

    routed: Routed
    slots: SpareSlots
    spare_rows: Tensor
    positions: Tensor | None  # of each of the own experts' rows among the padded ones


class LendingDispatcher:
    """Sends each token once to each node and GPU, and lends hot experts.

    Args:
        stock: The token dispatcher that this one replaces.
        dispatcher: The layer's Dispatcher, which has spare slots.
        experts: The layer's `inner_experts`.
    """

    def __init__(self, stock: Any, dispatcher: Dispatcher, experts: nn.Module) -> None:
        self._dispatcher = dispatcher
        self._experts = experts
        self._pad_multiple = getattr(stock, "pad_multiple", None)

    def wire_meshes(self, *, ep_mesh: Any) -> None:
        """Do nothing: the Dispatcher has its group, and DeepEP's buffers are not needed."""

    def dispatch(
        self, tokens: Tensor, scores: Tensor, expert_ids: Tensor, local_counts: Tensor
    ) -> tuple[Tensor, Tensor, Any]:
        """Do as `DedupDispatcher.dispatch`, start the borrow, and return the own experts' part."""
        refuse_compiled_lending()
        refuse_type_checking()
        routed = self._dispatcher.dispatch(tokens, expert_ids, scores)
        weights = [
            weight.to_local() if isinstance(weight, DTensor) else weight
            for weight in stacked_parameters(self._experts).values()
        ]
        slots = SpareSlots(self._dispatcher, routed, weights)
        own_rows, spare_rows = slots.split(routed.tokens)
        rows, counts, positions = self._experts_input(own_rows, slots.own_counts)
        return rows, counts, _Metadata(routed, slots, spare_rows, positions)

    def combine(self, rows: Tensor, metadata: Any, tokens: Tensor) -> Tensor:
        """Run the spare slots, and then do as `DedupDispatcher.combine`. Collective."""
        routed, slots, spare_rows, own_positions = metadata

        def run_spare_slots(borrowed: list[Tensor]) -> Tensor:
            padded, counts, positions = self._experts_input(spare_rows, slots.spare_counts)
            with holding_borrowed(self._experts, borrowed), maybe_set_sparse_mesh():
                return without_padding(self._experts.forward(padded, counts), positions)

        rows = slots.append_output(without_padding(rows, own_positions), run_spare_slots)
        return self._dispatcher.combine(rows, routed, weighted=True)

    def _experts_input(self, rows: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        return pad_groups(rows, upload(counts.numpy(), rows.device), self._pad_multiple)
