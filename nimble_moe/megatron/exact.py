"""Exact mode: the stock dispatcher with only its all-to-alls replaced, so every bit is the same.

The stock methods run unchanged, whatever a release does in them around the all-to-alls. While they
run, the `all_to_all` of their module is patched. One plan serves the dispatch, the combine and both
backward passes.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from megatron.core.transformer.moe import token_dispatcher
from torch import Tensor

from nimble_moe.alltoall.autograd import AllToAllRoute, all_to_all_with_route
from nimble_moe.alltoall.splits import SplitSizes
from nimble_moe.config import Config
from nimble_moe.group.binding import GroupBinding
from nimble_moe.group.layers import is_recomputing
from nimble_moe.patching import patch_attribute
from nimble_moe.planning.scheduler import warm_up
from nimble_moe.telemetry.timestamps import AsyncHostCopy
from nimble_moe.transport.custom_ops import hidden_from_modes
from nimble_moe.transport.streams import is_capturing


class ExactDispatcher(token_dispatcher.MoEAlltoAllTokenDispatcher):
    """Megatron's alltoall dispatcher, with its all-to-alls spread over all links.

    Args:
        nimble_config: nimble-moe's settings. The other arguments are those of the stock class.

    Attributes:
        layer_name: Returns the layer's name in metrics. `hook` sets it. It is a function because a
            layer may get its number after it is built.
    """

    layer_name: Callable[[], str]

    def __init__(self, nimble_config: Config, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        warm_up()  # compile the planner now, and not in the first step
        self._nimble_config = nimble_config
        self._binding = GroupBinding(self.ep_group, nimble_config)
        self._route: AllToAllRoute | None = None  # of the latest dispatch
        self._pending_counts: deque[AsyncHostCopy] = deque()  # expert loads, on the way to the host

    def __getstate__(self) -> dict[str, Any]:
        """Leave the latest call's route and counts out of copies and pickles."""
        return vars(self) | {"_route": None, "_pending_counts": deque()}

    def preprocess(self, routing_map: Tensor) -> Tensor:
        """Run the stock method, and copy the expert counts that it gathers for the metrics.

        The copy is read in a later `token_dispatch`, once it has arrived, so it needs no host sync.
        """
        stock_gather = token_dispatcher.gather_from_sequence_parallel_region

        def gather(counts: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            gathered = stock_gather(counts, *args, **kwargs)
            if not (is_recomputing() or is_capturing(gathered)):
                with hidden_from_modes():
                    self._pending_counts.append(AsyncHostCopy(gathered))
            return gathered

        with patch_attribute(token_dispatcher, "gather_from_sequence_parallel_region", gather):
            return super().preprocess(routing_map)

    def token_dispatch(self, *args: Any, **kwargs: Any) -> Any:
        """Run the stock dispatch on a newly planned route. Collective."""
        self._route = None
        while self._pending_counts and self._pending_counts[0].stamp.has_passed():
            counts = self._pending_counts.popleft().host.view(-1, self.num_experts)
            stats = self._binding.context.stats
            stats.add_dispatch(self.layer_name(), counts.sum(0).long().numpy())
        with patch_attribute(token_dispatcher, "all_to_all", self._dispatch_all_to_all):
            return super().token_dispatch(*args, **kwargs)

    def token_combine(self, *args: Any, **kwargs: Any) -> Any:
        """Run the stock combine on the dispatch's route, in reverse. Collective."""
        with patch_attribute(token_dispatcher, "all_to_all", self._combine_all_to_all):
            return super().token_combine(*args, **kwargs)

    def _dispatch_all_to_all(
        self,
        group: Any,
        rows: Tensor,
        output_splits: SplitSizes,
        input_splits: SplitSizes,
        **stream_options: Any,
    ) -> Tensor:
        """Stand in for Megatron's all_to_all: first for the tokens, then for the probabilities."""
        if self._route is not None:  # the probabilities reuse the tokens' route
            return self._route.dispatch(rows)
        output, self._route = all_to_all_with_route(
            rows, output_splits, input_splits, group, self._nimble_config, self.layer_name()
        )
        return output

    def _combine_all_to_all(
        self, group: Any, rows: Tensor, *splits: SplitSizes, **stream_options: Any
    ) -> Tensor:
        """Stand in for Megatron's all_to_all. The route already knows the group and the splits."""
        assert self._route is not None, "token_combine came before token_dispatch"
        return self._route.combine(rows)
