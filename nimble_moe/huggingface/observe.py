"""`Config(observe=True)`: the stock exchange runs, and each dispatch is also counted and planned.

The metrics then show what nimble-moe would save, with no change to how tokens travel.
"""

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers.distributed.expert_parallel import AllToAllEP

from nimble_moe.config import Config
from nimble_moe.huggingface.dedup import build_dispatcher, own_tokens
from nimble_moe.transport.custom_ops import graph_break, hidden_from_modes


class ObservingEP(AllToAllEP):
    """The stock exchange, which also reports its routing. The arguments are those of DedupEP."""

    def __init__(
        self, config: Config, experts: nn.Module, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh
    ) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)
        self._dispatcher = build_dispatcher(config, experts, ep_mesh)

    def __call__(self, tokens: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """Take tokens [T, H], with ids and weights [T, K], through their experts. Collective."""
        self._observe(tokens, expert_ids)
        return super().__call__(tokens, expert_ids, weights)

    @graph_break
    def _observe(self, tokens: Tensor, expert_ids: Tensor) -> None:
        with hidden_from_modes():
            own_ids = own_tokens(expert_ids, self.tp_mesh)
            # Only the shape and the dtype of the tokens matter, so any of them will do.
            self._dispatcher.observe(tokens.detach()[: len(own_ids)], own_ids)
