"""Megatron's own dispatcher, with only its all-to-alls replaced. So every bit is stock's.

Its methods run as they are, whatever a release does in them around the all-to-alls. One plan
serves the tokens, their way back and both backward passes.
"""

from typing import Any
from unittest.mock import patch

from megatron.core.transformer.moe import token_dispatcher
from torch import Tensor

from nimble_moe.config import Config
from nimble_moe.exchange.all_to_all import Route, send
from nimble_moe.exchange.splits import SplitSizes


class ExactDispatcher(token_dispatcher.MoEAlltoAllTokenDispatcher):
    def __init__(self, nimble: Config, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._nimble = nimble
        self._route: Route | None = None

    def token_dispatch(self, *args: Any, **kwargs: Any) -> Any:
        self._route = None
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
        output, self._route = send(rows, received, sent, group, self._nimble)
        return output

    def _back(self, group: Any, rows: Tensor, *splits: SplitSizes, **stream: Any) -> Tensor:
        assert self._route is not None, "token_combine came before token_dispatch"
        return self._route.back(rows)
