"""Megatron's six dispatcher steps on a nimble_moe.Dispatcher, which sends each token once.

Rows land grouped by expert, so Megatron's two permutations are not needed. Only expert tensor
parallelism and padding for fp8 rearrange them, and that padding is added here, after the wire.
"""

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

from nimble_kernels.tables import pad_rows, stretches, upload
from nimble_moe.config import Config
from nimble_moe.dispatch.dispatcher import Dispatcher
from nimble_moe.errors import ExpertOutOfRange, NimbleError
from nimble_moe.group.context import transport_for


class DedupDispatcher(MoEAlltoAllTokenDispatcher):
    layer_name: Any  # a function, since a layer learns its number after it is built

    def __init__(self, nimble: Config, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._dispatcher = Dispatcher(self.num_experts, self.ep_group, nimble)
        # That schedule frees the inputs of a step. Other layers saved ours, so it gets copies.
        self._inputs_are_freed = self.config.overlap_moe_expert_parallel_comm

    def dispatch_preprocess(
        self, hidden_states: Tensor, routing_map: Tensor, probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Tokens [T, H] and weights [T, K], from a map and probabilities [T, E]."""
        self.hidden_shape, top_k = hidden_states.shape, self.config.moe_router_topk
        chosen, ids = routing_map.to(torch.uint8).topk(top_k, sorted=False)
        # Too many choices become a bad id, which every rank hears of with no further sync.
        crowded = routing_map.sum(1, keepdim=True) > top_k
        self._ids = ids.masked_fill(chosen == 0, -1).masked_fill_(crowded, self.num_experts)
        if self.shared_experts is not None:
            self.shared_experts.pre_forward_comm(hidden_states)
        tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
        return tokens.clone() if self._inputs_are_freed else tokens, probs.gather(1, ids)

    def token_dispatch(self, tokens: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        self._hold_shared_experts()
        self._dispatcher.name, shared = self.layer_name(), self.shared_experts
        fc1 = shared and (lambda routed: shared.linear_fc1_forward_and_act(routed.tokens))
        try:
            self._routed = self._dispatcher.dispatch(tokens, self._ids, weights, overlap=fc1)
        except ExpertOutOfRange:
            raise NimbleError(
                "The router gave a token more experts than --moe-router-topk, which dedup mode "
                "cannot carry. Use --nimble-mode exact."
            ) from None
        return self._routed.tokens, self._routed.weights

    def dispatch_postprocess(self, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        counts, self._places = self._routed.tokens_per_expert, None
        padded = self.config.moe_router_padding_for_quantization
        if self.tp_size == 1 and not padded:
            return rows.clone() if self._inputs_are_freed else rows, counts, weights

        by_shard = counts.numpy()[None]
        if self.tp_size > 1:  # each shard of an expert needs the rows that came to the others
            gathered = transport_for(self.tp_group).gather(upload(counts.numpy(), rows.device))
            by_shard = gathered.cpu().numpy()
            self._shard_rows = by_shard.sum(1).tolist()
            rows, weights = (
                gather_from_sequence_parallel_region(
                    each, group=self.tp_group, output_split_sizes=self._shard_rows
                )
                for each in (rows, weights)
            )
        multiple = max(get_align_size_for_quantization(self.config), 1) if padded else 1
        self._places, totals = _places(by_shard, multiple, rows.device)
        rows, weights = (pad_rows(each, self._places, totals.sum()) for each in (rows, weights))
        return rows, torch.from_numpy(totals), weights

    def combine_preprocess(self, rows: Tensor) -> Tensor:
        if self._places is not None:
            rows = rows.index_select(0, self._places)
        if self.tp_size > 1:  # summed in the dtype of the probabilities, as stock does
            rows = reduce_scatter_to_sequence_parallel_region(
                rows.to(self._routed.weights.dtype),
                group=self.tp_group,
                input_split_sizes=self._shard_rows,
            ).to(rows.dtype)
        return rows

    def token_combine(self, rows: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._hold_shared_experts()
        fc2 = self.shared_experts and self.shared_experts.linear_fc2_forward
        output = self._dispatcher.combine(rows, self._routed, overlap=fc2)
        del self._routed, self._ids, self._places  # or they would outlive the backward pass
        if self.shared_experts is not None:
            self.shared_experts.post_forward_comm()
        return output

    def combine_postprocess(self, tokens: Tensor) -> Tensor:
        output = tokens.view(self.hidden_shape)
        return output if self.shared_experts is None else output + self.shared_experts.get_output()

    def _hold_shared_experts(self) -> None:
        """Newer releases start them no earlier than the exchange that they are to overlap."""
        if hasattr(self.shared_experts, "wait_current_stream"):
            self.shared_experts.wait_current_stream()


def _places(counts: np.ndarray, multiple: int, device: torch.device) -> tuple[Tensor, np.ndarray]:
    """Rows come by shard and then expert, with `counts[shard, expert]`. Experts take theirs in one
    stretch, padded to a multiple. Returns each row's place, and each stretch's length.
    """
    totals = -(-counts.sum(0) // multiple) * multiple
    goes_to = totals.cumsum() - totals + counts.cumsum(0) - counts
    return stretches(goes_to, counts, device), totals
