"""Exact mode: transformers' AllToAllEP, with its count exchange and its all-to-alls replaced.

The stock code still sorts the rows and sums the results, so every bit is the same as stock's.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers.distributed import expert_parallel

from nimble_kernels.tables import upload
from nimble_moe.alltoall.autograd import AllToAllRoute
from nimble_moe.alltoall.permuted_tokens import PermutedTokenExchange
from nimble_moe.config import Config
from nimble_moe.patching import patch_attribute
from nimble_moe.transport.custom_ops import graph_break


class ExactEP(expert_parallel.AllToAllEP):
    """The stock exchange on nimble-moe's routes. The arguments are those of DedupEP."""

    def __init__(
        self, config: Config, experts: nn.Module, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh
    ) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)
        num_experts = self.num_local_experts * ep_mesh.size()
        self._exchange = PermutedTokenExchange(num_experts, ep_mesh.get_group(), config)

    @graph_break
    def _dispatch_tokens(self, tokens: Tensor, expert_ids: Tensor, weights: Tensor) -> tuple:
        """Run the stock dispatch, and add its route to the state that the combine will get."""
        routes: list[AllToAllRoute] = []

        def exchange_counts(received: Tensor, sent: Tensor, group: Any) -> None:
            counts = self._exchange.gather_counts(tokens, sent.flatten())
            received.copy_(upload(counts.received, received.device))
            routes.append(counts.route)

        with (
            patch_attribute(expert_parallel, "all_to_all_single", exchange_counts),
            _sending_rows_by(lambda rows: routes[0].dispatch(rows)),
        ):
            *experts_input, stock_state = super()._dispatch_tokens(tokens, expert_ids, weights)
        return *experts_input, (stock_state, routes[0])

    @graph_break
    def _combine_tokens(self, rows: Tensor, state: tuple[Any, AllToAllRoute]) -> Tensor:
        """Run the stock combine on the dispatch's route."""
        stock_state, route = state
        with _sending_rows_by(route.combine):
            return super()._combine_tokens(rows, stock_state)


def _sending_rows_by(send: Callable[[Tensor], Tensor]) -> AbstractContextManager:
    """Return a context in which `send` stands in for the stock code's all-to-all of rows."""
    return patch_attribute(
        expert_parallel, "all_to_all_single_autograd", lambda rows, *splits_and_group: send(rows)
    )
