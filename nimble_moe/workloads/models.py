"""The MoE layers of well-known models, as their published configurations give them."""

from typing import NamedTuple

from nimble_moe.workloads.routing import Routing, balanced


class Model(NamedTuple):
    title: str
    hidden: int
    experts: int  # that are routed to
    top_k: int
    groups: tuple[int, int] = (1, 1)  # a token keeps to so many of so many groups of experts

    def routing(self, seed: int, ranks: int, tokens: int) -> Routing:
        """Uniformly random choices for `tokens` on each rank. One rank at a time saves memory."""
        shape = [tokens], self.experts, self.top_k, self.groups
        ids = (balanced(seed * ranks + rank, *shape).expert_ids[0].copy() for rank in range(ranks))
        return Routing(self.experts, list(ids))


MODELS = {
    "mixtral-8x7b": Model("Mixtral 8x7B", 4096, 8, 2),
    "mixtral-8x22b": Model("Mixtral 8x22B", 6144, 8, 2),
    "qwen3-30b": Model("Qwen3-30B-A3B", 2048, 128, 8),
    "qwen3-235b": Model("Qwen3-235B-A22B", 4096, 128, 8),
    "deepseek-v3": Model("DeepSeek-V3", 7168, 256, 8, (4, 8)),
}
