"""Generates traffic matrices, in which `traffic[s, d]` is what rank s sends to rank d.

Amounts have no fixed unit: callers use bytes or rows.
"""

import numpy as np

_EMBEDDING_TABLE_ROWS = 1 << 20


def one_pair(ranks: int, source: int, destination: int, amount: int) -> np.ndarray:
    """Make traffic in which one rank sends to one other, and nothing else moves.

    Args:
        ranks: The number of ranks.
        source: The sending rank.
        destination: The receiving rank.
        amount: How much is sent.

    Returns:
        int64 [ranks, ranks].
    """
    traffic = np.zeros((ranks, ranks), np.int64)
    traffic[source, destination] = amount
    return traffic


def uniform(ranks: int, per_rank: int) -> np.ndarray:
    """Make traffic in which each rank sends the same amount to every other rank.

    Args:
        ranks: The number of ranks.
        per_rank: How much each rank sends in total, before rounding down.

    Returns:
        int64 [ranks, ranks].
    """
    return (1 - np.eye(ranks, dtype=np.int64)) * (per_rank // max(ranks - 1, 1))


def hotspot(ranks: int, per_rank: int, ratio: float, hot: int = 0) -> np.ndarray:
    """Make traffic in which one rank receives a large share of what every other rank sends.

    Args:
        ranks: The number of ranks.
        per_rank: How much each rank sends in total, before rounding.
        ratio: The share that goes to the hot rank. The rest goes evenly to the other ranks.
        hot: The hot rank. Its own sends are uniform.

    Returns:
        int64 [ranks, ranks].
    """
    traffic = uniform(ranks, per_rank)
    is_cold = np.arange(ranks) != hot
    traffic[is_cold] = round(per_rank * (1 - ratio) / max(ranks - 2, 1))
    traffic[:, hot] = round(per_rank * ratio)
    np.fill_diagonal(traffic, 0)
    return traffic


def burst(seed: int, ranks: int, per_rank: int) -> np.ndarray:
    """Make light uniform traffic, in which one rank in eight also sends a burst to a random rank.

    Args:
        seed: The random seed.
        ranks: The number of ranks, at least 2.
        per_rank: The size of a burst. Each rank's uniform traffic is a twentieth of it.

    Returns:
        int64 [ranks, ranks].
    """
    rng = np.random.default_rng(seed)
    traffic = uniform(ranks, per_rank // 20)
    for source in rng.choice(ranks, max(ranks // 8, 1), replace=False):
        traffic[source, (source + rng.integers(1, ranks)) % ranks] += per_rank
    return traffic


def embedding_lookup(seed: int, ranks: int, keys: int, exponent: float = 1.2) -> np.ndarray:
    """Make the replies of a sharded embedding table: rows sent to the ranks that looked them up.

    Args:
        seed: The random seed for the lookups. The same keys are popular with every seed.
        ranks: The number of ranks.
        keys: The number of keys that each rank looks up.
        exponent: The exponent of the keys' Zipf distribution.

    Returns:
        int64 [ranks, ranks], in rows of the table.
    """
    owner = np.random.default_rng(0).integers(ranks, size=_EMBEDDING_TABLE_ROWS)
    popularity = np.arange(1.0, _EMBEDDING_TABLE_ROWS + 1) ** -exponent
    shares = np.bincount(owner, weights=popularity, minlength=ranks)
    requests = np.random.default_rng(seed).multinomial(keys, shares / shares.sum(), ranks)
    return requests.T.copy()


def graph_halo(seed: int, ranks: int, per_face: int) -> np.ndarray:
    """Make the halo exchange of a partitioned mesh, with the ranks on a periodic 2D grid.

    Args:
        seed: The random seed.
        ranks: The number of ranks. Their grid is as nearly square as possible.
        per_face: The median amount that crosses one border. Amounts are log-normal.

    Returns:
        int64 [ranks, ranks], symmetric.
    """
    width = max(side for side in range(1, int(ranks**0.5) + 1) if ranks % side == 0)
    grid = np.arange(ranks).reshape(-1, width)
    traffic = np.zeros((ranks, ranks), np.int64)
    rng = np.random.default_rng(seed)
    for axis in range(2):
        border = (per_face * rng.lognormal(0, 0.7, grid.shape)).astype(np.int64)
        np.add.at(traffic, (grid, np.roll(grid, 1, axis)), border)
    np.fill_diagonal(traffic, 0)
    return traffic + traffic.T
