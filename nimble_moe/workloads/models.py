"""The MoE layers of well-known models, as their published configurations give them."""

from typing import NamedTuple

import numpy as np

from nimble_moe.errors import NimbleError
from nimble_moe.workloads.limits import MAX_ELEMENTS
from nimble_moe.workloads.routing import Routing, balanced, check_size

# The search for the spread of the experts' popularity that gives a certain skew.
_SAMPLE_SCORES = 1 << 21
_MAX_SPREAD = 8.0
_SEARCH_STEPS = 10


class Model(NamedTuple):
    """The shape of a model's MoE layer.

    Attributes:
        title: The model's name, for display.
        hidden: The hidden size.
        experts: The number of routed experts. Shared experts cause no traffic.
        top_k: The number of experts that each token chooses.
        groups: Group-limited routing, as (groups that a token may use, groups of experts).
    """

    title: str
    hidden: int
    experts: int
    top_k: int
    groups: tuple[int, int] = (1, 1)

    def check(self) -> None:
        """Raise NimbleError unless a router could have this shape."""
        groups_per_token, num_groups = self.groups
        if self.experts % num_groups or groups_per_token > num_groups:
            raise NimbleError(
                f"A token is to keep to {groups_per_token} of {num_groups} equal groups of the "
                f"{self.experts} experts, which is impossible. Correct the number of experts, or "
                "n_group and topk_group in the config."
            )
        available = self.experts // num_groups * groups_per_token
        if self.top_k > available:
            raise NimbleError(
                f"Top-k is {self.top_k}, but a token has only {available} experts to choose from. "
                "Correct --top-k or --experts."
            )

    def routing(self, seed: int, ranks: int, tokens: int) -> Routing:
        """Draw uniformly random experts for this layer.

        Args:
            seed: The random seed.
            ranks: The number of ranks.
            tokens: The number of tokens on each rank.

        Returns:
            A routing with int64 ids [tokens, top_k] for each rank.

        Raises:
            NimbleError: If there would be too many expert ids, or too many scores on one rank.
        """
        self._check_size(ranks, tokens)

        # Drawing one rank at a time, and copying its slice, frees each [tokens, experts] temporary.
        def draw(rank: int) -> np.ndarray:
            drawn = balanced(seed * ranks + rank, [tokens], self.experts, self.top_k, self.groups)
            return drawn.expert_ids[0].copy()

        return Routing(self.experts, [draw(rank) for rank in range(ranks)])

    def skewed_routing(self, seed: int, ranks: int, tokens: int, skew: float) -> Routing:
        """Draw experts whose popularity is log-normal, with the spread that gives a certain skew.

        Args:
            seed: The random seed. It decides which experts are popular.
            ranks: The number of ranks.
            tokens: The number of tokens on each rank.
            skew: The busiest rank's rows over the mean. If no spread gives that much, as when the
                popular experts lie on different ranks, the result has the widest spread.

        Returns:
            A routing with int64 ids [tokens, top_k] for each rank.

        Raises:
            NimbleError: As `routing` does.
        """
        self._check_size(ranks, tokens)
        rng = np.random.default_rng(seed)
        appeal = rng.standard_normal(self.experts, np.float32)

        def noise(num_tokens: int) -> np.ndarray:
            return -np.log(rng.standard_exponential((num_tokens, self.experts), np.float32) + 1e-30)

        sample = noise(max(_SAMPLE_SCORES // self.experts, 1))
        too_low, spread = 0.0, _MAX_SPREAD
        for _ in range(_SEARCH_STEPS):
            middle = (too_low + spread) / 2
            expert_ranks = self._top_k(sample + middle * appeal) // (self.experts // ranks)
            rows = np.bincount(expert_ranks.ravel(), minlength=ranks)
            too_low, spread = (
                (middle, spread) if rows.max() < skew * rows.mean() else (too_low, middle)
            )
        drawn = [self._top_k(noise(tokens) + spread * appeal) for _ in range(ranks)]
        return Routing(self.experts, drawn)

    def _top_k(self, scores: np.ndarray) -> np.ndarray:
        """Return each token's best experts, within the groups that have its best scores."""
        groups_per_token, num_groups = self.groups
        by_group = scores.reshape(len(scores), num_groups, -1)
        by_group[(-by_group.max(2)).argsort(1).argsort(1) >= groups_per_token] = -np.inf
        return np.argpartition(scores, -self.top_k, axis=1)[:, -self.top_k :].copy()

    def _check_size(self, ranks: int, tokens: int) -> None:
        check_size([tokens] * ranks, self.top_k)
        if tokens * self.experts > MAX_ELEMENTS:
            raise NimbleError(
                f"{tokens:,} tokens and {self.experts:,} experts exceed the limit of "
                f"{MAX_ELEMENTS:,} router scores on one rank. Use fewer tokens or experts."
            )


MODELS = {
    "mixtral-8x7b": Model("Mixtral 8x7B", hidden=4096, experts=8, top_k=2),
    "mixtral-8x22b": Model("Mixtral 8x22B", hidden=6144, experts=8, top_k=2),
    "qwen3-30b": Model("Qwen3-30B-A3B", hidden=2048, experts=128, top_k=8),
    "qwen3-235b": Model("Qwen3-235B-A22B", hidden=4096, experts=128, top_k=8),
    "deepseek-v3": Model("DeepSeek-V3", hidden=7168, experts=256, top_k=8, groups=(4, 8)),
}
# The inner size of each of those models' experts, all of which are gated.
EXPERT_WIDTHS = {
    "mixtral-8x7b": 14336,
    "mixtral-8x22b": 16384,
    "qwen3-30b": 768,
    "qwen3-235b": 1536,
    "deepseek-v3": 2048,
}
