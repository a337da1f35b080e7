"""Routers' choices: for each rank, the expert ids [T, K] of its tokens."""

from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from nimble_moe.errors import NimbleError
from nimble_moe.workloads.limits import MOST_NUMBERS

GRANITE_LAYERS = 24


class Routing(NamedTuple):
    num_experts: int
    expert_ids: list[np.ndarray]

    def copies(self) -> np.ndarray:
        """[S, D]: the rows that a stock all-to-all sends from rank s to rank d."""
        ranks = len(self.expert_ids)
        return np.stack([np.bincount(to[to >= 0], minlength=ranks) for to in self._targets()])

    def ends(self, group_of_rank: np.ndarray, blocks: int, distinct: bool) -> np.ndarray:
        """[S, G, blocks + 1]: rank s's rows for each group of ranks, before each block of tokens.

        If `distinct`, a token is one row however many of its experts are in the group.
        """
        groups = group_of_rank.max() + 1
        ends = np.zeros((len(self.expert_ids), groups, blocks + 1), np.int64)
        for source, to in enumerate(self._targets()):
            group = np.sort(np.where(to >= 0, group_of_rank[to], -1), axis=1)
            counted = (group >= 0) & ((np.diff(group, prepend=-1) > 0) | (not distinct))
            block = (np.arange(1, len(to) + 1) * blocks - 1) // max(len(to), 1)
            counts = np.bincount((group * blocks + block[:, None])[counted], None, groups * blocks)
            ends[source, :, 1:] = counts.reshape(groups, blocks).cumsum(1)
        return ends

    def _targets(self) -> list[np.ndarray]:
        per_rank = self.num_experts // len(self.expert_ids)
        return [ids // per_rank for ids in self.expert_ids]


def _check_size(tokens: list[int], top_k: int) -> None:
    if sum(tokens) * top_k > MOST_NUMBERS:
        raise NimbleError(
            f"{sum(tokens):,} tokens on {len(tokens)} ranks, at top-{top_k}, are over the "
            f"{MOST_NUMBERS:,} expert ids that a step may have. Use fewer tokens or ranks."
        )


@cache
def _granite() -> np.ndarray:
    with (files(__package__) / "granite-3.1-1b-a400m.npz").open("rb") as file:
        return np.load(file)["expert_ids"]


def granite(layer: int, tokens: list[int]) -> Routing:
    """What IBM's Granite 3.1 1B-A400M chose (32 experts, top-8), with `tokens[r]` on rank r.

    The recording holds eight texts of 1,024 tokens. Ranks take consecutive stretches of it, and
    start again from its beginning when it runs out.
    """
    _check_size(tokens, 8)
    recorded = _granite()[layer % GRANITE_LAYERS].reshape(-1, 8).astype(np.int64)
    stream = recorded[np.arange(sum(tokens)) % len(recorded)]
    return Routing(32, np.split(stream, np.cumsum(tokens)[:-1]))


def balanced(
    seed: int, tokens: list[int], num_experts: int, top_k: int, groups: tuple[int, int] = (1, 1)
) -> Routing:
    """Uniformly random experts. With `groups=(4, 8)`, each token keeps to 4 of 8 expert groups."""
    _check_size(tokens, top_k)
    rng = np.random.default_rng(seed)
    allowed, total = groups
    scores = rng.random((sum(tokens), total, num_experts // total))
    shut = rng.random((sum(tokens), total)).argsort(1) >= allowed
    scores[shut] += 1
    ids = scores.reshape(sum(tokens), num_experts).argsort(1)[:, :top_k]
    return Routing(num_experts, np.split(ids, np.cumsum(tokens)[:-1]))


def skewed(seed: int, tokens: list[int], popularity: np.ndarray, top_k: int) -> Routing:
    """Each token draws distinct experts, in proportion to `popularity`."""
    _check_size(tokens, top_k)
    rng, ids = np.random.default_rng(seed), []
    for count in tokens:  # each expert's clock rings at its own rate, and the first to ring win
        clocks = rng.standard_exponential((count, len(popularity)), np.float32) / popularity
        ids.append(np.argpartition(clocks, top_k - 1, axis=1)[:, :top_k].copy())
    return Routing(len(popularity), ids)


def zipf(seed: int, count: int, exponent: float = 1.0) -> np.ndarray:
    """Popularities that fall as a power of the place in a random order."""
    return (1.0 + np.random.default_rng(seed).permutation(count)) ** -exponent
