"""Dedup mode with spare slots: the stock class runs the own experts, and the combine runs the rest.

Shapes: T tokens in the batch, hidden size H, top-k K, and R rows for the experts and the slots.
"""

from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from nimble_moe.config import Config
from nimble_moe.dispatch.spare_slots import SpareSlots, holding_borrowed, stacked_parameters
from nimble_moe.huggingface.dedup import DedupEP, experts_input
from nimble_moe.transport.custom_ops import graph_break


class LendingEP(DedupEP):
    """A DedupEP that lends hot experts. The arguments are the same."""

    def __init__(
        self, config: Config, experts: nn.Module, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh
    ) -> None:
        super().__init__(config, experts, ep_mesh, tp_mesh)
        self._experts = experts

    @graph_break
    def _dispatch_tokens(
        self, tokens: Tensor, expert_ids: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Any]:
        """Do as DedupEP does, start the borrow, and return only the own experts' rows."""
        state = self._dispatch(tokens, expert_ids, weights)
        # transformers has replaced the DTensors by their local parts for this forward pass.
        parameters = stacked_parameters(self._experts)
        slots = SpareSlots(self._dispatcher, state.routed, [*parameters.values()])
        own_rows, spare_rows = slots.split(state.routed.tokens)
        return *experts_input(own_rows, slots.own_counts), (state, slots, spare_rows)

    @graph_break
    def _combine_tokens(self, rows: Tensor, state: Any) -> Tensor:
        """Append the spare slots' output to the own experts' `rows`, and do as DedupEP does."""
        state, slots, spare_rows = state

        def run_spare_slots(borrowed: list[Tensor]) -> Tensor:
            with holding_borrowed(self._experts, borrowed):
                return self.experts_forward(*experts_input(spare_rows, slots.spare_counts))

        return super()._combine_tokens(slots.append_output(rows, run_spare_slots), state)
