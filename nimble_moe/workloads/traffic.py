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


def burst(seed: int, ranks: int, per_rank: int) -> np.ndarray:
    """A trickle between all, and one rank in eight sends all that it has to a random other."""
    rng, traffic = np.random.default_rng(seed), uniform(ranks, per_rank // 20)
    for source in rng.choice(ranks, max(ranks // 8, 1), replace=False):
        traffic[source, (source + rng.integers(1, ranks)) % ranks] += per_rank
    return traffic


def embedding_lookup(seed: int, ranks: int, keys: int, exponent: float = 1.2) -> np.ndarray:
    """Rows of a sharded table on their way back to the ranks that each looked up so many keys.

    Keys follow Zipf's law, and the same keys are popular in every step.
    """
    rows = 1 << 20
    owner = np.random.default_rng(0).integers(ranks, size=rows)
    shares = np.bincount(owner, np.arange(1.0, rows + 1) ** -exponent, ranks)
    return np.random.default_rng(seed).multinomial(keys, shares / shares.sum(), ranks).T.copy()


def graph_halo(seed: int, ranks: int, per_face: int) -> np.ndarray:
    """The parts of a mesh, on a periodic grid, swap their borders. Those differ in length."""
    width = max(side for side in range(1, int(ranks**0.5) + 1) if ranks % side == 0)
    grid, traffic = np.arange(ranks).reshape(-1, width), np.zeros((ranks, ranks), np.int64)
    rng = np.random.default_rng(seed)
    for axis in range(2):
        border = (per_face * rng.lognormal(0, 0.7, grid.shape)).astype(np.int64)
        np.add.at(traffic, (grid, np.roll(grid, 1, axis)), border)
    np.fill_diagonal(traffic, 0)
    return traffic + traffic.T
