"""Traffic matrices: `traffic[s, d]` is what rank s sends to rank d."""

import numpy as np


def one_pair(ranks: int, source: int, destination: int, amount: int) -> np.ndarray:
    traffic = np.zeros((ranks, ranks), np.int64)
    traffic[source, destination] = amount
    return traffic


def uniform(ranks: int, per_rank: int) -> np.ndarray:
    """Each rank spreads `per_rank` evenly over the others."""
    return (1 - np.eye(ranks, dtype=np.int64)) * (per_rank // max(ranks - 1, 1))


def hotspot(ranks: int, per_rank: int, ratio: float, hot: int = 0) -> np.ndarray:
    """Each rank sends the share `ratio` to the hot rank, and the rest evenly to the others."""
    traffic = uniform(ranks, per_rank)
    cold = np.arange(ranks) != hot
    traffic[cold] = round(per_rank * (1 - ratio) / max(ranks - 2, 1))
    traffic[:, hot] = round(per_rank * ratio)
    np.fill_diagonal(traffic, 0)
    return traffic
