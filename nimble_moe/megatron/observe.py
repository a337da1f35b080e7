"""Megatron's own dispatcher, untouched. Beside it, each dispatch is counted and planned."""

from typing import Any

import torch
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch import Tensor

from nimble_moe.config import Config
from nimble_moe.dispatch.dispatcher import Dispatcher


class ObservingDispatcher(MoEAlltoAllTokenDispatcher):
    layer_name: Any  # a function, since a layer learns its number after it is built

    def __init__(self, nimble: Config, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._dispatcher = Dispatcher(self.num_experts, self.ep_group, nimble)

    def token_dispatch(self, rows: Tensor, *args: Any, **kwargs: Any) -> Any:
        chosen, ids = self.routing_map.to(torch.uint8).topk(self.config.moe_router_topk)
        tokens = rows.new_empty(1, rows.shape[1]).expand(len(ids), -1)  # only its shape counts
        self._dispatcher.name = self.layer_name()
        self._dispatcher.observe(tokens, ids.masked_fill(chosen == 0, -1))
        return super().token_dispatch(rows, *args, **kwargs)
