"""`Config(observe=True)`: the job's own dispatcher runs, and each dispatch is also planned.

The metrics then show what nimble-moe would save, with no change to how tokens travel.
"""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer.moe import token_dispatcher
from torch import Tensor

from nimble_moe.config import Config
from nimble_moe.dispatch.dispatcher import Dispatcher
from nimble_moe.megatron.routing import chosen_experts
from nimble_moe.megatron.support import expert_size


class _Observer(token_dispatcher.MoETokenDispatcher):
    """Makes the Megatron dispatcher that follows it among a class's bases report its routing.

    Args:
        nimble_config: nimble-moe's settings. The other arguments are those of the stock class.

    Attributes:
        layer_name: Returns the layer's name in metrics, as for ExactDispatcher.
    """

    layer_name: Callable[[], str]
    _expert_ids: Tensor  # [tokens, top-k], of the forward pass that is under way

    def __init__(self, nimble_config: Config, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._dispatcher = Dispatcher(
            self.config.num_moe_experts,
            self.ep_group,
            nimble_config,
            expert_size=expert_size(self.config),
        )
        self.cudagraph_attrs.append("_expert_ids")

    def dispatch_preprocess(
        self, hidden_states: Tensor, routing_map: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """Keep the router's choices, then run the stock method. A CUDA graph may capture this."""
        if routing_map.dtype == torch.bool:
            self._expert_ids, _ = chosen_experts(routing_map, self.config.moe_router_topk)
        else:  # a fused router gives the flex dispatcher the ids themselves
            self._expert_ids = routing_map.to(torch.int64, copy=True)
        return super().dispatch_preprocess(hidden_states, routing_map, *args, **kwargs)

    def token_dispatch(self, rows: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Count and plan this dispatch for the metrics, then run the stock dispatch. Collective."""
        # Only the shape and the dtype of the tokens matter, so one row stands in for all.
        tokens = rows.new_empty(1, rows.shape[-1]).expand(len(self._expert_ids), -1)
        self._dispatcher.name = self.layer_name()
        self._dispatcher.observe(tokens, self._expert_ids)
        return super().token_dispatch(rows, *args, **kwargs)


class ObservedAllToAll(_Observer, token_dispatcher.MoEAlltoAllTokenDispatcher):
    """Megatron's alltoall dispatcher, which also reports its routing to nimble-moe's metrics."""


class ObservedAllGather(_Observer, token_dispatcher.MoEAllGatherTokenDispatcher):
    """The same for the allgather dispatcher."""


class ObservedFlex(_Observer, token_dispatcher.MoEFlexTokenDispatcher):
    """The same for the flex dispatcher, with any of its backends."""


# By the value of --moe-token-dispatcher-type.
OBSERVED_CLASSES = {
    "alltoall": ObservedAllToAll,
    "allgather": ObservedAllGather,
    "flex": ObservedFlex,
}
