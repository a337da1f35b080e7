"""Routers' choices: for each rank, the expert ids [T, K] of its tokens."""

from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np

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
        groups, ends = np.arange(group_of_rank.max() + 1), []
        for to in self._targets():
            hits = np.where(to >= 0, group_of_rank[to], -1)[:, :, None] == groups
            rows = hits.any(1) if distinct else hits.sum(1)
            before = np.pad(rows.cumsum(0), ((1, 0), (0, 0)))
            ends.append(before[np.arange(blocks + 1) * len(to) // blocks].T)
        return np.ascontiguousarray(ends)

    def _targets(self) -> list[np.ndarray]:
        per_rank = self.num_experts // len(self.expert_ids)
        return [ids // per_rank for ids in self.expert_ids]


@cache
def _granite() -> np.ndarray:
    with (files(__package__) / "granite-3.1-1b-a400m.npz").open("rb") as file:
        return np.load(file)["expert_ids"]


def granite(layer: int, tokens: list[int]) -> Routing:
    """What IBM's Granite 3.1 1B-A400M chose (32 experts, top-8), with `tokens[r]` on rank r.

    The recording holds eight texts of 1,024 tokens. Ranks take consecutive stretches of it, and
    start again from its beginning when it runs out.
    """
    recorded = _granite()[layer % GRANITE_LAYERS].reshape(-1, 8).astype(np.int64)
    stream = recorded[np.arange(sum(tokens)) % len(recorded)]
    return Routing(32, np.split(stream, np.cumsum(tokens)[:-1]))


def balanced(
    seed: int, tokens: list[int], num_experts: int, top_k: int, groups: tuple[int, int] = (1, 1)
) -> Routing:
    """Uniformly random experts. With `groups=(4, 8)`, each token keeps to 4 of 8 expert groups."""
    rng = np.random.default_rng(seed)
    allowed, total = groups
    scores = rng.random((sum(tokens), total, num_experts // total))
    shut = rng.random((sum(tokens), total)).argsort(1) >= allowed
    scores[shut] += 1
    ids = scores.reshape(sum(tokens), num_experts).argsort(1)[:, :top_k]
    return Routing(num_experts, np.split(ids, np.cumsum(tokens)[:-1]))
