"""Dedup mode: the dispatch and the combine of transformers' AllToAllEP, on a nimble_moe.Dispatcher.

The stock class still runs the experts between the two, so any experts implementation works, and
torch.compile still compiles it.

Shapes: T tokens in the batch, hidden size H, top-k K, and R rows for the local experts.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers.distributed.expert_parallel import AllToAllEP

from nimble_kernels.tables import upload
from nimble_moe.config import Config
from nimble_moe.dispatch.dispatcher import Dispatcher, Routed
from nimble_moe.dispatch.spare_slots import parameters_per_expert
from nimble_moe.transport.custom_ops import graph_break


class _CombineState(NamedTuple):
    """What the stock class passes from the dispatch to the combine."""

    routed: Routed
    num_tokens: int


class DedupEP(AllToAllEP):
    """Sends each token once to each node and GPU. Building one and calling it are collective.

    Args:
        config: nimble-moe's settings.
        experts: The experts module, already sharded.
        ep_mesh: The ranks that the experts are spread over.
        tp_mesh: The ranks that hold the same batch.
    """

    def __init__(
        self, config: Config, experts: nn.Module, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh
    ) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)
        self._dispatcher = build_dispatcher(config, experts, ep_mesh)

    @graph_break
    def _dispatch_tokens(
        self, tokens: Tensor, expert_ids: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, _CombineState]:
        """Send tokens [T, H] with their expert ids and weights [T, K].

        Returns:
            The rows [R, H], their local experts [R, 1], weights of one [R, 1], and the state. The
            router's weights are applied in the combine, in fp32.
        """
        state = self._dispatch(tokens, expert_ids, weights)
        return *experts_input(state.routed.tokens, state.routed.tokens_per_expert), state

    def _dispatch(self, tokens: Tensor, expert_ids: Tensor, weights: Tensor) -> _CombineState:
        inputs = (own_tokens(each, self.tp_mesh) for each in (tokens, expert_ids, weights))
        return _CombineState(self._dispatcher.dispatch(*inputs), len(tokens))

    @graph_break
    def _combine_tokens(self, rows: Tensor, state: _CombineState) -> Tensor:
        """Sum the experts' output [R, H] back into tokens [T, H]."""
        sums = self._dispatcher.combine(rows, state.routed, weighted=True)
        if self.tp_mesh.size() == 1:
            return sums
        shape, stride = torch.Size([state.num_tokens, sums.shape[1]]), (sums.shape[1], 1)
        shares = DTensor.from_local(sums, self.tp_mesh, [Shard(0)], shape=shape, stride=stride)
        return shares.full_tensor()


def build_dispatcher(config: Config, experts: Any, ep_mesh: DeviceMesh) -> Dispatcher:
    """Build the Dispatcher of an experts module whose parameters are DTensors. Collective."""
    num_experts = experts.num_experts * ep_mesh.size()
    expert_size = parameters_per_expert(experts, num_experts)
    return Dispatcher(num_experts, ep_mesh, config, expert_size=expert_size)


def experts_input(rows: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return rows [R, H], their experts [R, 1] by the CPU's `counts`, and unit weights [R, 1]."""
    on_device = upload(counts.numpy(), rows.device)
    local_ids = torch.repeat_interleave(on_device, output_size=len(rows)).unsqueeze(1)
    return rows, local_ids, rows.new_ones(len(rows), 1)


def own_tokens(batch: Tensor, tp_mesh: DeviceMesh) -> Tensor:
    """Take this rank's share of a batch that all tensor-parallel ranks hold, as stock does.

    The forward pass is local. The backward pass gathers the shares' gradients over `tp_mesh`.

    Args:
        batch: [T, ...].
        tp_mesh: The ranks that hold the batch.

    Returns:
        [about T / the size of `tp_mesh`, ...].
    """
    if tp_mesh.size() == 1:
        return batch
    replicated = DTensor.from_local(batch, tp_mesh, [Replicate()])
    return replicated.redistribute(placements=[Shard(0)]).to_local()
