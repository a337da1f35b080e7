"""Dedup mode: the six methods of Megatron's dispatcher, on a nimble_moe.Dispatcher.

The Dispatcher sends each token once to each node and GPU, and returns rows already grouped by
expert. So Megatron's two permutations are not needed. Rows are rearranged only for expert tensor
parallelism and for fp8 padding, which is added after the exchange so that it is never sent.

A CUDA graph may capture `dispatch_preprocess` and `combine_postprocess`. So those two have fixed
shapes, and neither sync with the host nor use the expert group.

Shapes: T tokens on this rank, hidden size H, E experts, top-k K, and R rows for the local experts.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
)
from megatron.core.transformer.moe.moe_utils import get_align_size_for_quantization
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch import Tensor

from nimble_kernels.tables import concat_ranges, pad_rows, upload
from nimble_moe.config import Config
from nimble_moe.dispatch.dispatcher import Dispatcher, Routed
from nimble_moe.dispatch.spare_slots import SpareSlots
from nimble_moe.errors import ExpertOutOfRange, NimbleError
from nimble_moe.group.registry import transport_for
from nimble_moe.megatron.routing import StockPermutation, chosen_experts, stock_permutation
from nimble_moe.megatron.support import captures_preprocess, expert_size
from nimble_moe.transport.custom_ops import hidden_from_modes


class DedupDispatcher(MoEAlltoAllTokenDispatcher):
    """Replaces Megatron's alltoall dispatcher. MoELayer calls the methods in the order written.

    Args:
        nimble_config: nimble-moe's settings. The other arguments are those of the stock class.

    Attributes:
        layer_name: Returns the layer's name in metrics, as for ExactDispatcher.
    """

    layer_name: Callable[[], str]

    # The state of the forward pass that is under way.
    _expert_ids: Tensor  # [T, K]
    _routed: Routed
    _stock_permutation: StockPermutation | None  # only if something has asked for it
    _row_positions: Tensor | None  # of each row in the experts' input, if rows were rearranged
    _rows_per_shard: list[int]  # on each rank of the expert tensor-parallel group

    def __init__(self, nimble_config: Config, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._dispatcher = Dispatcher(
            self.num_experts, self.ep_group, nimble_config, expert_size=expert_size(self.config)
        )
        # Megatron's overlapping schedule frees the storage of each stage's inputs. Other modules
        # have saved the same tensors for their backward pass, so the schedule must get copies.
        self._inputs_are_freed = self.config.overlap_moe_expert_parallel_comm
        self._copies_tokens = self._inputs_are_freed
        if captures_preprocess(self.config):
            # The schedule does not free a CUDA graph's outputs. But recomputing the layer norm
            # frees the norm's output, so the graph must not return a view of it.
            is_selective = self.config.recompute_granularity == "selective"
            self._copies_tokens = is_selective and "layernorm" in self.config.recompute_modules
        # A graph's replay runs no Python, so Megatron restores these attributes from its outputs.
        self.cudagraph_attrs = ["_expert_ids"]
        del self.input_splits, self.output_splits  # left to __getattr__

    def __getattr__(self, name: str) -> Any:
        """Give the stock dispatcher's permutation state to code that runs among the experts.

        Megatron-Bridge's multi-LoRA reads it to send each token's adapter id after the token. The
        first read in a forward pass is collective over the expert group. Other jobs pay nothing.
        """
        if name not in StockPermutation._fields:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        is_dispatched = "_routed" in vars(self)
        is_rearranged = self.tp_size > 1 or self.config.moe_router_padding_for_quantization
        if not is_dispatched or is_rearranged or self._dispatcher.spare_experts:
            raise AttributeError(
                f"Dedup mode has {name} only between a dispatch and its combine, and without "
                "expert tensor parallelism, router padding or spare slots. Use --nimble-mode exact."
            )
        if self._stock_permutation is None:
            transport = transport_for(self.ep_group)
            with hidden_from_modes():
                self._stock_permutation = stock_permutation(
                    self._expert_ids, self.num_experts, transport
                )
        return getattr(self._stock_permutation, name)

    def dispatch_preprocess(
        self, hidden_states: Tensor, routing_map: Tensor, probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Turn the router's dense output into K expert ids and weights for each token.

        Args:
            hidden_states: [sequence, batch, H].
            routing_map: bool [T, E]: the experts that each token goes to.
            probs: [T, E]: the router's probabilities.

        Returns:
            The tokens [T, H] and their weights [T, K].
        """
        self.hidden_shape = hidden_states.shape
        top_k = self.config.moe_router_topk
        self._expert_ids, indices = chosen_experts(routing_map, top_k)
        # A token with more than K experts gets an invalid id. The count gather then makes every
        # rank raise, so the check needs no host sync of its own.
        has_too_many = routing_map.sum(1, keepdim=True) > top_k
        self._expert_ids.masked_fill_(has_too_many, self.num_experts)

        if self.shared_experts is not None:
            self.shared_experts.pre_forward_comm(hidden_states)
        tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
        self.hidden_shape_before_permute = tokens.shape  # as in the stock class, for multi-LoRA
        if self._copies_tokens:
            tokens = tokens.clone()
        return tokens, probs.gather(1, indices)

    def token_dispatch(self, tokens: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Send the tokens, while the shared experts run their first layer. Collective.

        Args:
            tokens: [T, H].
            weights: [T, K].

        Returns:
            The received rows [R, H], grouped by expert, and their weights [R].

        Raises:
            NimbleError: On every rank, if any token has more than K experts.
        """
        self._sync_shared_expert_stream()
        self._stock_permutation = None
        self._dispatcher.name = self.layer_name()
        overlap = self._run_shared_fc1 if self.shared_experts else None
        try:
            self._routed = self._dispatcher.dispatch(
                tokens, self._expert_ids, weights, overlap=overlap
            )
        except ExpertOutOfRange:
            raise NimbleError(
                "The router gave a token more experts than --moe-router-topk, which dedup mode "
                "cannot carry. Use --nimble-mode exact."
            ) from None
        return self._routed.tokens, self._routed.weights

    def dispatch_postprocess(self, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Add the rows of the other tensor-parallel shards and the fp8 padding, if there are any.

        It is collective over the expert tensor-parallel group.

        Args:
            rows: [R, H].
            weights: [R].

        Returns:
            The experts' input rows, the int64 number of rows of each local expert on the CPU, and
            the rows' weights.
        """
        counts = self._routed.tokens_per_expert
        needs_padding = self.config.moe_router_padding_for_quantization
        self._row_positions = None
        if self.tp_size == 1 and not needs_padding:
            if self._inputs_are_freed:
                rows = rows.clone()
            return rows, counts, weights

        counts_by_shard = counts.numpy()[None]
        if self.tp_size > 1:  # each shard of an expert also needs the rows that the others received
            gathered = transport_for(self.tp_group).gather(upload(counts.numpy(), rows.device))
            counts_by_shard = gathered.cpu().numpy()
            self._rows_per_shard = counts_by_shard.sum(1).tolist()
            rows = self._gather_from_shards(rows)
            weights = self._gather_from_shards(weights)
        alignment = max(get_align_size_for_quantization(self.config), 1) if needs_padding else 1
        self._row_positions, padded_counts = _group_by_expert(
            counts_by_shard, alignment, rows.device
        )
        rows = pad_rows(rows, self._row_positions, padded_counts.sum())
        weights = pad_rows(weights, self._row_positions, padded_counts.sum())
        return rows, torch.from_numpy(padded_counts), weights

    def spare_slots(self, weights: list[list[Tensor]]) -> SpareSlots:
        """Start to borrow, given each of the local experts' weights. lending.py calls this."""
        return SpareSlots(self._dispatcher, self._routed, weights)

    def combine_preprocess(self, rows: Tensor) -> Tensor:
        """Undo `dispatch_postprocess` on the experts' output, which leaves rows [R, H].

        It is collective over the expert tensor-parallel group.
        """
        if self._row_positions is not None:
            rows = rows.index_select(0, self._row_positions)
        if self.tp_size > 1:  # shards are summed in the dtype of the probabilities, as stock does
            rows = reduce_scatter_to_sequence_parallel_region(
                rows.to(self._routed.weights.dtype),
                group=self.tp_group,
                input_split_sizes=self._rows_per_shard,
            ).to(rows.dtype)
        return rows

    def token_combine(self, rows: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Sum rows [R, H] back into tokens [T, H], while the shared experts finish. Collective."""
        self._sync_shared_expert_stream()
        overlap = self.shared_experts.linear_fc2_forward if self.shared_experts else None
        output = self._dispatcher.combine(rows, self._routed, overlap=overlap)
        # If the dispatcher kept these, their memory would outlive the backward pass.
        del self._routed, self._expert_ids, self._row_positions, self._stock_permutation
        if self.shared_experts is not None:
            self.shared_experts.post_forward_comm()
        return output

    def combine_postprocess(self, tokens: Tensor) -> Tensor:
        """Give tokens [T, H] the shape of the layer's input, and add the shared experts' output."""
        output = tokens.view(self.hidden_shape)
        return output if self.shared_experts is None else output + self.shared_experts.get_output()

    def _run_shared_fc1(self, routed: Routed) -> None:
        self.shared_experts.linear_fc1_forward_and_act(routed.tokens)

    def _gather_from_shards(self, tensor: Tensor) -> Tensor:
        return gather_from_sequence_parallel_region(
            tensor, group=self.tp_group, output_split_sizes=self._rows_per_shard
        )

    def _sync_shared_expert_stream(self) -> None:
        """Keep the shared experts from starting before the exchange, as newer releases do."""
        if hasattr(self.shared_experts, "wait_current_stream"):
            self.shared_experts.wait_current_stream()


def _group_by_expert(
    counts: np.ndarray, alignment: int, device: torch.device
) -> tuple[Tensor, np.ndarray]:
    """Find where rows that are ordered by shard and then by expert go in the experts' input.

    In that input each expert's rows are contiguous, and are followed by its padding.

    Args:
        counts: int64 [shards, local experts]: the number of rows.
        alignment: Each expert's number of rows is rounded up to a multiple of this.
        device: The device of the rows.

    Returns:
        Each row's position, as int64 [rows] on `device`, and each expert's padded number of rows.
    """
    padded_counts = (counts.sum(0) + alignment - 1) // alignment * alignment
    expert_starts = padded_counts.cumsum() - padded_counts
    rows_of_earlier_shards = counts.cumsum(0) - counts
    return concat_ranges(expert_starts + rows_of_earlier_shards, counts, device), padded_counts
