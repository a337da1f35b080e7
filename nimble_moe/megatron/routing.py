"""Converts between the router's output, nimble-moe's expert ids and stock's permutation.

Shapes: T tokens on this rank, E experts, top-k K, and N ranks in the expert group.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nimble_moe.transport.collectives import Transport


class StockPermutation(NamedTuple):
    """How the stock alltoall dispatcher would have moved the rows, under its attributes' names.

    Attributes:
        reversed_local_input_permutation_mapping: int64: the token of each row that this rank sends.
        input_splits: [N]: the rows that this rank sends to each rank.
        output_splits: [N]: the rows that it receives from each rank.
        num_global_tokens_per_local_expert: int64 [N, local experts] on the CPU: those rows, by
            expert.
    """

    reversed_local_input_permutation_mapping: Tensor
    input_splits: np.ndarray
    output_splits: np.ndarray
    num_global_tokens_per_local_expert: Tensor


def chosen_experts(routing_map: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Find each token's experts, with fixed shapes and no host sync, as a CUDA graph requires.

    Args:
        routing_map: bool [T, E]: the experts that each token goes to.
        top_k: K.

    Returns:
        The int64 expert ids [T, K], with -1 where a token has fewer than K experts, and the same
        with a valid index in place of each -1.
    """
    is_chosen, indices = routing_map.to(torch.uint8).topk(top_k, sorted=False)
    return indices.masked_fill(is_chosen == 0, -1), indices


def stock_permutation(
    expert_ids: Tensor, num_experts: int, transport: Transport
) -> StockPermutation:
    """Work out the stock dispatcher's state for a routing. Collective, with a host sync.

    Args:
        expert_ids: int64 [T, K], with -1 for no expert.
        num_experts: E.
        transport: The expert group's.

    Returns:
        The state. Rows that follow it end up in the order in which dedup mode delivers them.
    """
    sorted_ids, order = expert_ids.flatten().sort(stable=True)
    experts = torch.arange(num_experts + 1, device=expert_ids.device)
    own_counts = torch.searchsorted(sorted_ids, experts).diff()
    # By source rank, destination rank and local expert.
    counts = transport.gather(own_counts).cpu().view(transport.size, transport.size, -1)
    sent, received = counts[transport.rank], counts[:, transport.rank].contiguous()
    rows = order[len(order) - int(sent.sum()) :]  # the ids of -1 came first
    return StockPermutation(
        rows // expert_ids.shape[1], sent.sum(1).numpy(), received.sum(1).numpy(), received
    )
