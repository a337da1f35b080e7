"""AutoEP, which replaces the MoE blocks of a Hugging Face model. Its own forward pass still runs.

Exact mode stands in for its count exchange and its two all-to-alls. Dedup mode takes the branch
meant for DeepEP, which gets tokens before they are copied for each expert and returns their sums.
"""

from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from deepspeed.module_inject import auto_ep_layer
from deepspeed.module_inject.auto_ep_comm import COMM_BACKEND, DEEPEP_BACKEND
from torch import Tensor

from nimble_kernels.tables import upload
from nimble_moe.alltoall.permuted_tokens import PermutedTokenExchange
from nimble_moe.config import Config
from nimble_moe.deepspeed.support import check_method, moved
from nimble_moe.dispatch.dispatcher import Dispatcher
from nimble_moe.errors import NimbleError
from nimble_moe.transport.custom_ops import graph_break

_STOCK_STEPS = {"compute_split_plan", "_AllToAllV", "DEEPEP_BACKEND", "_deepep_route"}


class AutoEP:
    def __init__(self, layer: Any) -> None:
        if layer.comm_backend != COMM_BACKEND:
            raise NimbleError(
                f'"comm_backend": "{layer.comm_backend}" does its own dispatch. Remove it from '
                '"expert_parallel", or remove "nimble".'
            )
        check_method(layer, auto_ep_layer.AutoEPMoELayer, "_forward", _STOCK_STEPS)
        if "_split_plan_from_expert_counts" not in vars(auto_ep_layer):
            raise moved("AutoEP exchanges its counts in another way")
        self.layer, self.ranks = layer, layer.ep_size
        folding = layer.folding_group_handles
        folded = folding is not None and folding.spec.tp_size > 1
        self.why_not_dedup = "AutoTP folding deals a token's copies to its peers" if folded else ""

    @property
    def group(self) -> Any:
        return self.layer.ep_group

    def observe(self, config: Config, name: str) -> None:
        self._dispatcher = Dispatcher(self.layer.num_experts, self.group, config, name)
        self.layer.router.register_forward_hook(self._count)

    @graph_break
    def _count(self, router: Any, inputs: tuple, outputs: tuple) -> None:
        self._dispatcher.observe(inputs[0], auto_ep_layer.RouterOutput(*outputs).selected_experts)

    def switch_over(self, config: Config, name: str) -> None:
        layer = self.layer
        layer.async_split_plan = False  # our gather replaces the exchange that it would overlap
        if config.mode == "exact":
            self._sorted = PermutedTokenExchange(layer.num_experts, self.group, config, name)
            layer._forward = self._exact
        else:
            self._dispatcher = Dispatcher(layer.num_experts, self.group, config, name)
            layer._deepep_route = self._through_experts
            layer._forward = self._dedup

    def _stock_forward(self, hidden: Tensor) -> Any:
        return type(self.layer)._forward(self.layer, hidden)

    @graph_break
    def _exact(self, hidden: Tensor) -> Any:
        ways = []

        def split(counts: Tensor, *layout: Any) -> Any:
            route, sent, received, _ = self._sorted.count(hidden, counts)
            ways.extend([route.there, route.back])
            by_source = upload(received, counts.device).to(counts.dtype)
            splits = sent.sum(1).tolist(), received.sum(1).tolist()
            return auto_ep_layer.SplitPlan(*splits, by_source)

        all_to_all = SimpleNamespace(apply=lambda group, rows, *splits: ways.pop(0)(rows))
        with patch.multiple(
            auto_ep_layer, _split_plan_from_expert_counts=split, _AllToAllV=all_to_all
        ):
            return self._stock_forward(hidden)

    @graph_break
    def _dedup(self, hidden: Tensor) -> Any:
        self.layer.comm_backend = DEEPEP_BACKEND
        try:
            return self._stock_forward(hidden)
        finally:
            self.layer.comm_backend = COMM_BACKEND

    def _through_experts(self, tokens: Tensor, choices: Any) -> Tensor:
        when = self.layer.score_apply
        routed = self._dispatcher.dispatch(tokens, choices.selected_experts, choices.top_scores)
        rows = auto_ep_layer.apply_scores_before_experts_if_enabled(
            routed.tokens, routed.weights, when
        )
        counts = upload(routed.tokens_per_expert.int().numpy(), rows.device)
        if routed.tokens_per_expert.all():
            rows = self._run_experts(rows, counts, counts)
        else:  # stock's padding gives each expert some rows, which not every GEMM can do without
            padded, places, lengths, count = auto_ep_layer.permute_by_local_expert(rows, counts)
            padded = self._run_experts(padded, lengths, counts)
            rows = auto_ep_layer.unpermute_by_local_expert(padded, places, count)
        return self._dispatcher.combine(rows, routed, weighted=when == "post")

    def _run_experts(self, rows: Tensor, lengths: Tensor, counts: Tensor) -> Tensor:
        if hasattr(self.layer, "_run_experts"):  # from 0.20
            return self.layer._run_experts(rows, lengths, counts)
        return self.layer.experts(rows, lengths)
