"""The output of an MoE router on every rank, and generators for it.

Experts are divided evenly and in order among the ranks, as under expert parallelism.
"""

from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from nimble_moe.errors import NimbleError
from nimble_moe.workloads.limits import MAX_ELEMENTS

GRANITE_LAYERS = 24
_GRANITE_EXPERTS = 32
_GRANITE_TOP_K = 8


class Routing(NamedTuple):
    """The experts that each rank's tokens chose in one MoE layer.

    Attributes:
        num_experts: The number of experts in the layer, a multiple of the number of ranks.
        expert_ids: For each rank, integers [tokens, top_k]. An id of -1 means no expert.
    """

    num_experts: int
    expert_ids: list[np.ndarray]

    def copies(self) -> np.ndarray:
        """Count the rows of the stock all-to-all, which sends a token once for each expert.

        Returns:
            int64 [source ranks, destination ranks].

        Raises:
            NimbleError: If the ranks cannot share the experts equally.
        """
        num_ranks = len(self.expert_ids)
        return np.stack(
            [np.bincount(ranks[ranks >= 0], minlength=num_ranks) for ranks in self._expert_ranks()]
        )

    def rows_per_expert(self) -> np.ndarray:
        """Return int64 [experts]: the rows that each expert gets from all ranks."""
        ids = np.concatenate(self.expert_ids).ravel()
        return np.bincount(ids[ids >= 0], minlength=self.num_experts)

    def ends(self, group_of_rank: np.ndarray, blocks: int, distinct: bool) -> np.ndarray:
        """Count each source's rows for each group of ranks, cumulatively by block of tokens.

        Args:
            group_of_rank: Integers [ranks]: the group of each rank, for example its node.
            blocks: The number of equal, consecutive blocks that a source's tokens are cut into.
            distinct: Whether a token is one row for a group, however many of its experts are there.

        Returns:
            int64 [source ranks, groups, blocks + 1]. Entry [s, g, b] is the number of rows that the
            first b blocks of rank s send to group g.
        """
        num_groups = group_of_rank.max() + 1
        ends = np.zeros((len(self.expert_ids), num_groups, blocks + 1), np.int64)
        for source, ranks in enumerate(self._expert_ranks()):
            group = np.sort(np.where(ranks >= 0, group_of_rank[ranks], -1), axis=1)
            is_row = group >= 0
            if distinct:  # in a token's sorted groups, count only the first of each run
                is_row &= np.diff(group, prepend=-1) > 0
            block = (np.arange(1, len(ranks) + 1) * blocks - 1) // max(len(ranks), 1)
            bins = (group * blocks + block[:, None])[is_row]
            counts = np.bincount(bins, minlength=num_groups * blocks)
            ends[source, :, 1:] = counts.reshape(num_groups, blocks).cumsum(1)
        return ends

    def _expert_ranks(self) -> list[np.ndarray]:
        """Return `expert_ids` with each expert replaced by its rank. -1 stays -1."""
        experts_per_rank, left_over = divmod(self.num_experts, len(self.expert_ids))
        if left_over or not experts_per_rank:
            raise NimbleError(
                f"{len(self.expert_ids)} ranks cannot share {self.num_experts} experts equally. "
                "Use a group whose size divides the number of experts."
            )
        return [ids // experts_per_rank for ids in self.expert_ids]


def granite(layer: int, tokens: list[int]) -> Routing:
    """Replay the real routing of IBM's Granite 3.1 1B-A400M, which has 32 experts and top-8.

    The package holds the routing of eight texts of 1,024 tokens. The ranks take consecutive runs
    of these tokens, starting over when they run out.

    Args:
        layer: The MoE layer, modulo GRANITE_LAYERS.
        tokens: The number of tokens on each rank.

    Returns:
        A routing with int64 ids [tokens[r], 8] for rank r.

    Raises:
        NimbleError: If there would be more than MAX_ELEMENTS expert ids.
    """
    check_size(tokens, _GRANITE_TOP_K)
    recorded = _load_granite()[layer % GRANITE_LAYERS].reshape(-1, _GRANITE_TOP_K).astype(np.int64)
    ids = recorded[np.arange(sum(tokens)) % len(recorded)]
    return Routing(_GRANITE_EXPERTS, np.split(ids, np.cumsum(tokens)[:-1]))


def balanced(
    seed: int, tokens: list[int], num_experts: int, top_k: int, groups: tuple[int, int] = (1, 1)
) -> Routing:
    """Draw distinct experts for each token, uniformly at random.

    Args:
        seed: The random seed.
        tokens: The number of tokens on each rank.
        num_experts: The number of experts.
        top_k: The number of experts that each token chooses.
        groups: Group-limited routing, as in DeepSeek-V3. With (4, 8), the experts form 8 groups,
            and each token chooses within a random 4 of them.

    Returns:
        A routing with int64 ids [tokens[r], top_k] for rank r.

    Raises:
        NimbleError: If there would be more than MAX_ELEMENTS expert ids.
    """
    check_size(tokens, top_k)
    rng = np.random.default_rng(seed)
    num_tokens = sum(tokens)
    groups_per_token, num_groups = groups
    # The lowest scores win, so adding 1 puts an excluded group behind all others.
    scores = rng.random((num_tokens, num_groups, num_experts // num_groups))
    is_excluded = rng.random((num_tokens, num_groups)).argsort(1) >= groups_per_token
    scores[is_excluded] += 1
    ids = scores.reshape(num_tokens, num_experts).argsort(1)[:, :top_k]
    return Routing(num_experts, np.split(ids, np.cumsum(tokens)[:-1]))


def skewed(seed: int, tokens: list[int], popularity: np.ndarray, top_k: int) -> Routing:
    """Draw distinct experts for each token, with unequal probabilities.

    Args:
        seed: The random seed.
        tokens: The number of tokens on each rank.
        popularity: Positive floats [experts], the relative probabilities. `zipf` makes some.
        top_k: The number of experts that each token chooses.

    Returns:
        A routing with int64 ids [tokens[r], top_k] for rank r.

    Raises:
        NimbleError: If there would be more than MAX_ELEMENTS expert ids.
    """
    check_size(tokens, top_k)
    rng = np.random.default_rng(seed)
    ids = []
    for num_tokens in tokens:
        # Weighted sampling without replacement: keep the k smallest of Exp(1) / weight.
        keys = rng.standard_exponential((num_tokens, len(popularity)), np.float32) / popularity
        ids.append(np.argpartition(keys, top_k - 1, axis=1)[:, :top_k].copy())
    return Routing(len(popularity), ids)


def zipf(seed: int, count: int, exponent: float = 1.0) -> np.ndarray:
    """Make popularities that follow Zipf's law, in a random order.

    Args:
        seed: The random seed.
        count: The number of experts.
        exponent: The skew. The n-th most popular expert gets n ** -exponent, so 0 is uniform.

    Returns:
        float64 [count], not normalized.
    """
    return (1.0 + np.random.default_rng(seed).permutation(count)) ** -exponent


def check_size(tokens: list[int], top_k: int) -> None:
    """Raise NimbleError if ranks with these numbers of tokens would have too many expert ids."""
    if sum(tokens) * top_k > MAX_ELEMENTS:
        raise NimbleError(
            f"{sum(tokens):,} tokens on {len(tokens)} ranks, at top-{top_k}, exceed the limit of "
            f"{MAX_ELEMENTS:,} expert ids in one step. Use fewer tokens or ranks."
        )


@cache
def _load_granite() -> np.ndarray:
    with (files(__package__) / "granite-3.1-1b-a400m.npz").open("rb") as file:
        return np.load(file)["expert_ids"]
