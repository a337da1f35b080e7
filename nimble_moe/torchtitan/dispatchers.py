"""torchtitan's token dispatcher interface, on a nimble_moe.Dispatcher.

torchtitan gives a dispatcher only this rank's shard of the tokens, and adds the shared experts
afterwards. So those, and tensor, sequence and context parallelism, need nothing here. Dynamo traces
these methods.

Shapes: T tokens on this rank, hidden size H, top-k K, and R rows for the local experts.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchtitan.models.common.token_dispatcher import LocalDispatchMetadata, LocalTokenDispatcher

from nimble_kernels.tables import pad_rows
from nimble_moe.dispatch.dispatcher import Dispatcher
from nimble_moe.torchtitan import ops
from nimble_moe.torchtitan.support import refuse_type_checking
from nimble_moe.transport.custom_ops import make_carrier


class _Metadata(NamedTuple):
    """What `combine` needs of a `dispatch`."""

    handle: Tensor  # a carrier, as `ops` describes
    weights: Tensor  # [R]
    positions: Tensor | None  # [R], of each row among the padded ones


class DedupDispatcher:
    """Sends each token once to each node and GPU. Padding is added after the rows have arrived.

    Args:
        stock: The token dispatcher that this one replaces.
        dispatcher: The layer's Dispatcher.
        num_local_experts: The number of experts on this rank.
    """

    def __init__(self, stock: Any, dispatcher: Dispatcher, num_local_experts: int) -> None:
        self._stock = stock
        self._dispatcher = make_carrier(dispatcher)
        self._num_local_experts = num_local_experts
        self._pad_multiple = getattr(stock, "pad_multiple", None)

    def wire_meshes(self, *, ep_mesh: Any) -> None:
        """Do nothing: the Dispatcher has its group, and DeepEP's buffers are not needed."""

    def dispatch(
        self, tokens: Tensor, scores: Tensor, expert_ids: Tensor, local_counts: Tensor
    ) -> tuple[Tensor, Tensor, Any]:
        """Send the tokens to their experts. Collective, with one host sync.

        Args:
            tokens: [T, H].
            scores: [T, K], the router's weights. `combine` applies them.
            expert_ids: [T, K].
            local_counts: This rank's number of tokens for each expert. Only stock needs it.

        Returns:
            The experts' input rows, grouped by expert, the number of rows of each local expert, and
            the metadata for `combine`.
        """
        refuse_type_checking()
        rows, weights, counts, handle = ops.dispatch(
            self._dispatcher, tokens, expert_ids, scores, self._num_local_experts
        )
        rows, counts, positions = pad_groups(rows, counts, self._pad_multiple)
        return rows, counts, _Metadata(handle, weights, positions)

    def combine(self, rows: Tensor, metadata: Any, tokens: Tensor) -> Tensor:
        """Weight the experts' output rows, and sum them into a tensor like `tokens`. Collective."""
        rows = without_padding(rows, metadata.positions)
        return ops.combine(metadata.handle, rows, metadata.weights, tokens.shape[0])


class ExactDispatcher(DedupDispatcher):
    """Sends a row for each choice of expert. The stock code copies, weights and sums those rows.

    To the Dispatcher each row is a token with one expert and a weight of 1, so no bit changes.
    """

    def dispatch(
        self, tokens: Tensor, scores: Tensor, expert_ids: Tensor, local_counts: Tensor
    ) -> tuple[Tensor, Tensor, Any]:
        """Do as `DedupDispatcher.dispatch`."""
        copies, token_indices, sorted_scores = self._stock._local_reorder(
            tokens, scores, expert_ids
        )
        sorted_ids = expert_ids.reshape(-1).sort().values[:, None]
        ones = torch.ones_like(sorted_ids, dtype=torch.float32)
        rows, counts, metadata = super().dispatch(copies, ones, sorted_ids, local_counts)
        order = LocalDispatchMetadata(
            token_indices_experts_sorted_N=token_indices, topk_scores_experts_sorted_N=sorted_scores
        )
        return rows, counts, (metadata, order, sorted_ids)

    def combine(self, rows: Tensor, metadata: Any, tokens: Tensor) -> Tensor:
        """Do as `DedupDispatcher.combine`."""
        metadata, order, sorted_ids = metadata
        copies = super().combine(rows, metadata, sorted_ids)  # which has a row for each copy
        return LocalTokenDispatcher.combine(self._stock, copies, order, tokens)


class ObservingDispatcher:
    """The stock dispatcher, which also reports its routing to nimble-moe's metrics.

    Args:
        stock: The token dispatcher that sends the tokens.
        dispatcher: The layer's Dispatcher.
    """

    def __init__(self, stock: Any, dispatcher: Dispatcher) -> None:
        self._stock = stock
        self._dispatcher = make_carrier(dispatcher)

    def wire_meshes(self, *, ep_mesh: Any) -> None:
        """Give the stock dispatcher its expert group."""
        self._stock.wire_meshes(ep_mesh=ep_mesh)

    def dispatch(
        self, tokens: Tensor, scores: Tensor, expert_ids: Tensor, local_counts: Tensor
    ) -> tuple[Tensor, Tensor, Any]:
        """Count and plan this dispatch for the metrics, then run the stock dispatch. Collective."""
        refuse_type_checking()
        expert_ids = ops.observe(self._dispatcher, tokens.detach(), expert_ids)
        return self._stock.dispatch(tokens, scores, expert_ids, local_counts)

    def combine(self, rows: Tensor, metadata: Any, tokens: Tensor) -> Tensor:
        """Run the stock combine. Collective."""
        return self._stock.combine(rows, metadata, tokens)


def pad_groups(
    rows: Tensor, counts: Tensor, multiple: int | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Pad each expert's rows with zeros, in the layout of torchao's quantized grouped GEMMs.

    An expert with no rows gets `multiple` rows too. The total is an upper bound, so that it needs
    no host sync, and the rows after the last expert's belong to none.

    Args:
        rows: [R, H], grouped by expert.
        counts: int64 [local experts], the number of rows of each.
        multiple: Each expert's number of rows is rounded up to a multiple of this. With None,
            nothing is padded, and there are no positions.

    Returns:
        The padded rows, the padded counts, and the position [R] of each row among the padded ones.
    """
    if not multiple:
        return rows, counts, None
    num_rows = rows.shape[0]
    padded_counts = (counts.clamp_min(1) + multiple - 1) // multiple * multiple
    padding = padded_counts - counts
    shifts = (padding.cumsum(0) - padding).repeat_interleave(counts, output_size=num_rows)
    positions = torch.arange(num_rows, device=rows.device) + shifts
    total = ((num_rows + multiple - 1) // multiple + counts.shape[0]) * multiple
    return pad_rows(rows, positions, total), padded_counts, positions


def without_padding(rows: Tensor, positions: Tensor | None) -> Tensor:
    """Return the rows [R, H] at the positions that `pad_groups` returned."""
    return rows if positions is None else rows.index_select(0, positions)
