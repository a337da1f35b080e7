"""Megatron's own dispatcher, with only its all-to-alls replaced. So every bit is stock's.

Its methods run as they are, whatever a release does in them around the all-to-alls. One plan
serves the tokens, their way back and both backward passes.
"""

from collections import deque
from typing import Any
from unittest.mock import patch

from megatron.core.transformer.moe import token_dispatcher
from torch import Tensor

from nimble_moe.alltoall.drop_in import Route, send
from nimble_moe.alltoall.splits import SplitSizes
from nimble_moe.config import Config
from nimble_moe.group.accounts import recomputing
from nimble_moe.group.binding import GroupBinding
from nimble_moe.telemetry.timestamps import AsyncHostCopy
from nimble_moe.transport.streams import capturing


class ExactDispatcher(token_dispatcher.MoEAlltoAllTokenDispatcher):
    layer_name: Any  # a function, since a layer learns its number after it is built

    def __init__(self, nimble: Config, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._nimble = nimble
        self._route: Route | None = None
        self._binding = GroupBinding(self.ep_group, nimble)
        self._loads: deque[AsyncHostCopy] = deque()

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts without the last call's route and counts."""
        return vars(self) | {"_route": None, "_loads": deque()}

    def preprocess(self, routing_map: Tensor) -> Tensor:
        """Megatron gathers every expert's count here. We read it late, and so without a sync."""
        stock = token_dispatcher.gather_from_sequence_parallel_region

        def gather(counts: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            gathered = stock(counts, *args, **kwargs)
            if not (recomputing() or capturing(gathered)):
                self._loads.append(AsyncHostCopy(gathered))
            return gathered

        with patch.object(token_dispatcher, "gather_from_sequence_parallel_region", gather):
            return super().preprocess(routing_map)

    def token_dispatch(self, *args: Any, **kwargs: Any) -> Any:
        self._route = None
        while self._loads and self._loads[0].stamp.has_passed():
            counts = self._loads.popleft().host.view(-1, self.num_experts)
            stats = self._binding.context.accounts.stats
            stats.add_dispatch(self.layer_name(), counts.sum(0).long().numpy())
        with patch.object(token_dispatcher, "all_to_all", self._there):
            return super().token_dispatch(*args, **kwargs)

    def token_combine(self, *args: Any, **kwargs: Any) -> Any:
        with patch.object(token_dispatcher, "all_to_all", self._back):
            return super().token_combine(*args, **kwargs)

    def _there(
        self, group: Any, rows: Tensor, received: SplitSizes, sent: SplitSizes, **stream: Any
    ) -> Tensor:
        if self._route is not None:  # the probabilities follow their tokens
            return self._route.there(rows)
        output, self._route = send(rows, received, sent, group, self._nimble, self.layer_name())
        return output

    def _back(self, group: Any, rows: Tensor, *splits: SplitSizes, **stream: Any) -> Tensor:
        assert self._route is not None, "token_combine came before token_dispatch"
        return self._route.back(rows)
