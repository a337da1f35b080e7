"""Resizes recorded traffic to another number of tokens or of ranks, and keeps its skew.

Nothing is drawn at random. A new rank stands for the recorded ranks at the same position in the
group, so a hot or an empty rank stays one, unless it is merged with its neighbours.
"""

import numpy as np

from nimble_moe.workloads.routing import Routing, check_size


def scale_routing(routing: Routing, ranks: int, factor: float = 1.0) -> Routing:
    """Repeat or thin out a routing's tokens. Each token keeps the experts that it chose.

    Args:
        routing: The recorded routing.
        ranks: The new number of ranks, among which the same experts are divided.
        factor: What the number of tokens on a rank is multiplied by.

    Returns:
        A routing of `ranks` ranks. A rank that had tokens keeps at least one.

    Raises:
        NimbleError: If there would be too many expert ids.
    """
    old_ids = routing.expert_ids
    overlap = _overlap(ranks, len(old_ids))
    wanted = overlap @ [len(ids) for ids in old_ids] * factor
    tokens = np.maximum(np.rint(wanted), wanted > 0).astype(np.int64).tolist()
    check_size(tokens, old_ids[0].shape[1])
    new_ids = []
    for shares, num_tokens in zip(overlap, tokens, strict=True):
        pool = np.concatenate([old_ids[rank] for rank in np.flatnonzero(shares)])
        new_ids.append(pool[np.arange(num_tokens) * len(pool) // max(num_tokens, 1)])
    return Routing(routing.num_experts, new_ids)


def scale_matrix(rows: np.ndarray, ranks: int, factor: float = 1.0) -> np.ndarray:
    """Resize an all-to-all, so that the average rank sends `factor` times as much as before.

    Args:
        rows: Integers [senders, receivers].
        ranks: The new number of ranks.
        factor: What each rank's traffic is multiplied by.

    Returns:
        int64 [ranks, ranks]. A pair that has any traffic has at least one row.
    """
    overlap = _overlap(ranks, len(rows))
    wanted = overlap @ rows @ overlap.T * (factor * len(rows) / ranks)
    return np.maximum(np.rint(wanted), wanted > 0).astype(np.int64)


def _overlap(new_ranks: int, old_ranks: int) -> np.ndarray:
    """Return [new ranks, old ranks]: the share of each new rank that each old one covers."""
    # On a line of new_ranks * old_ranks units, both kinds of rank have whole numbers as their ends.
    new_start = np.arange(new_ranks)[:, None] * old_ranks
    old_start = np.arange(old_ranks) * new_ranks
    end = np.minimum(new_start + old_ranks, old_start + new_ranks)
    return np.maximum(end - np.maximum(new_start, old_start), 0) / old_ranks
