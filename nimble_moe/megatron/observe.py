"""`Config(observe=True)`: the stock dispatcher runs, and each dispatch is also counted and planned.

The metrics then show what nimble-moe would save, with no change to how tokens travel.
"""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch import Tensor

from nimble_moe.config import Config
from nimble_moe.dispatch.dispatcher import Dispatcher


class ObservingDispatcher(MoEAlltoAllTokenDispatcher):
    """Megatron's alltoall dispatcher, which also reports its routing to nimble-moe's metrics.

    Args:
        nimble_config: nimble-moe's settings. The other arguments are those of the stock class.

    Attributes:
        layer_name: Returns the layer's name in metrics, as for ExactDispatcher.
    """

    layer_name: Callable[[], str]

    def __init__(self, nimble_config: Config, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._dispatcher = Dispatcher(self.num_experts, self.ep_group, nimble_config)

    def token_dispatch(self, rows: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Count and plan this dispatch for the metrics, then run the stock dispatch. Collective."""
        is_chosen, expert_ids = self.routing_map.to(torch.uint8).topk(self.config.moe_router_topk)
        # Only the shape and the dtype of the tokens matter, so one row stands in for all.
        tokens = rows.new_empty(1, rows.shape[1]).expand(len(expert_ids), -1)
        self._dispatcher.name = self.layer_name()
        self._dispatcher.observe(tokens, expert_ids.masked_fill(is_chosen == 0, -1))
        return super().token_dispatch(rows, *args, **kwargs)
